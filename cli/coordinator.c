#include "server/coordinator/service/coordinator.h"

#include "cli/command.h"
#include "common/base/log.h"
#include "common/daemon/daemon.h"

/* A backup or a shell may hold the database's lock for a while. Each attempt waits for it. Leaves
 * `*coordinator` NULL if a signal ends the wait. */
static gw_status start_once_unlocked(const gw_daemon *daemon, gw_coordinator_options *options,
                                     gw_coordinator **coordinator, gw_error *error) {
    for (bool has_warned = false;; has_warned = true) {
        gw_status status = gw_coordinator_start(options, coordinator, error);
        if (status != GW_TIMEOUT)
            return status;
        if (!has_warned)
            gw_log(GW_LOG_WARN, "waiting for another process to unlock the database: %s",
                   error->message);
        if (sigtimedwait(&daemon->signals, NULL, &(struct timespec){.tv_nsec = 100000000}) > 0)
            return GW_OK;
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_daemon daemon;
    gw_coordinator_options options = {
        .lease_ms = 5000, .gave_up = gw_daemon_give_up, .context = &daemon};
    gw_daemon_options process = {"coordinator", .address = &options.listen};
    const gw_flag flags[] = {
        {"--listen", "HOST:PORT", GW_FLAG_ADDRESS, &options.listen,
         "where to listen; port 0 takes a free one", .required = true},
        {"--state", "DIR", GW_FLAG_TEXT, &options.state_directory,
         "where jobs and their outputs are kept", .required = true},
        {"--lease", "TIME", GW_FLAG_DURATION, &options.lease_ms,
         "silence after which a node is lost (default: 5s)", 1000, 36e5},
        {"--cache-size", "BYTES", GW_FLAG_BYTES, &options.cache_bytes,
         "the most that jobs' inputs may take there (default: half of the disk)", 1, 0x1p60},
        {"--authority", "DIR", GW_FLAG_TEXT, &options.authority,
         "admit the holders of join tokens, with the CA and the tokens there, as `up` does"},
        GW_METRICS_FLAG(process.metrics),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    options.security = invocation->node.security;
    if (options.authority && !options.security.tls)
        return gw_fail(error, GW_INVALID,
                       "--authority needs --tls, or tokens would travel in plain text");
    process.prints_json = invocation->json;

    gw_coordinator *coordinator;
    GW_TRY(gw_daemon_open(&daemon, &process, error));
    gw_status status = start_once_unlocked(&daemon, &options, &coordinator, error);
    if (coordinator) {
        gw_daemon_ready(&daemon, "coordinator");
        status =
            gw_daemon_wait(&daemon, gw_coordinator_metrics_source(coordinator), NULL, NULL, error);
        gw_coordinator_stop(coordinator);
    }
    gw_daemon_close(&daemon);
    return status;
}

const gw_command gw_coordinator_command = {
    "coordinator", "Run the node that plans and commits steps", GW_COMMAND_LISTENER, .run = run};
