/* `gradwire up`: a coordinator and a server under mutual TLS, which machines join by a token. */
#include <stdlib.h>
#include <string.h>

#include "cli/command.h"
#include "cli/process/local_cluster.h"
#include "cli/token.h"
#include "common/base/log.h"
#include "common/base/privacy.h"
#include "common/trust/authority.h"

enum {
    DEFAULT_PORT = 7070
};

/* Each start renews the certificates, so that they do not expire on a cluster that is in use. */
static gw_status prepare_authority(const char *directory, gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&path, directory, GW_CA_KEY_FILE, error));
    gw_authority_options options = {GW_CERTIFICATE_DAYS, gw_path_exists(path.text), true};
    GW_TRY(gw_directory_create_private(directory, error));
    GW_TRY(gw_authority_write(directory, options, error));
    GW_TRY(gw_path_join(&path, directory, "node", error));
    gw_local_forget_other_clusters();
    return setenv("GRADWIRE_TLS", path.text, 1) ? gw_fail(error, GW_EXHAUSTED, "out of memory")
                                                : GW_OK;
}

/* The port after the coordinator's if it is free, so that a firewall can be told of both. */
static gw_address choose_server_address(gw_address listen) {
    gw_error unused;
    gw_address next = listen;
    next.port = listen.port ? (uint16_t)(listen.port + 1) : 0;
    listen.port = gw_address_prepare_listen(&next, &unused) == GW_OK ? next.port : 0;
    return listen;
}

static gw_status announce(const gw_invocation *invocation, const gw_local_options *options,
                          const gw_own_cluster *own, uint64_t ttl_ms, gw_error *error) {
    GW_TRY(gw_own_cluster_write(own, error));
    gw_log(GW_LOG_INFO, "the cluster is up at %s until Ctrl-C, and logs to %s",
           gw_address_format(&own->advertised).text, options->log.text);
    if (gw_address_is_loopback(&own->advertised))
        gw_log(GW_LOG_WARN,
               "no other machine can reach that address: give --listen or --advertise");
    return gw_token_issue(own, ttl_ms, "ready", invocation->json, error);
}

static gw_status serve(const gw_invocation *invocation, gw_local_options options,
                       const char *directory, const char *advertised, uint64_t ttl_ms,
                       gw_error *error) {
    gw_own_cluster own = {.advertised = gw_local_address(&options.listen)};
    if (advertised)
        gw_format(own.advertised.host, sizeof own.advertised.host, "%s", advertised);
    GW_TRY(gw_path_join(&own.authority, directory, "pki", error));
    GW_TRY(gw_path_join(&options.state, directory, "state", error));
    GW_TRY(gw_path_join(&options.log, directory, "cluster.log", error));
    GW_TRY(prepare_authority(own.authority.text, error));
    gw_address server = choose_server_address(options.listen);
    gw_address_text listen = gw_address_format(&server),
                    advertise = gw_address_format(&own.advertised);
    options.coordinator_flags = (const char *[]){"--authority", own.authority.text, NULL};
    options.server_flags =
        (const char *[]){"--listen", listen.text, "--advertise", advertise.text, NULL};
    gw_local_cluster *cluster = NULL;
    gw_status status = gw_local_cluster_start(&options, &cluster, &own.local, error);
    own.advertised.port = own.local.port;
    if (status == GW_OK)
        status = announce(invocation, &options, &own, ttl_ms, error);
    if (status == GW_OK)
        status = gw_local_cluster_supervise(cluster, error);
    gw_local_cluster_destroy(cluster);
    return status;
}

static gw_status check_host(const char *host, gw_error *error) {
    gw_address given = {.port = DEFAULT_PORT}, parsed;
    gw_format(given.host, sizeof given.host, "%s", host);
    bool has_port = strchr(host, ':') && strchr(host, ':') == strrchr(host, ':');
    if (has_port || gw_address_parse(gw_address_format(&given).text, &parsed, error) != GW_OK)
        return gw_fail(error, GW_INVALID,
                       "--advertise: '%.80s' is not a host's name or address, without a port",
                       host);
    return GW_OK;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *state = NULL, *advertised = NULL;
    uint64_t ttl_ms = GW_TTL_MS;
    gw_local_options options = {.servers = 1, .listen = {"0.0.0.0", DEFAULT_PORT}};
    const gw_flag flags[] = {
        {"--listen", "HOST:PORT", GW_FLAG_ADDRESS, &options.listen,
         "the coordinator's address; the server takes the next port (default: 0.0.0.0:7070)"},
        {"--advertise", "HOST", GW_FLAG_TEXT, &advertised,
         "by which other machines reach this one (default: its address on the default route)"},
        {"--state", "DIR", GW_FLAG_TEXT, &state,
         "for jobs, certificates and tokens (default: ~/.local/state/gradwire/cluster)"},
        GW_TTL_FLAG(ttl_ms),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    if (advertised)
        GW_TRY(check_host(advertised, error));
    gw_address checked = options.listen;
    GW_TRY(gw_address_prepare_listen(&checked, error));
    gw_path directory;
    int lock;
    GW_TRY(state ? gw_path_absolute(&directory, ".", state, error)
                 : gw_user_state_path("cluster", &directory, error));
    GW_TRY(gw_directory_claim(directory.text, (const char *[]){"pki", "state", "cluster.log", NULL},
                              error));
    GW_TRY(gw_directory_lock(directory.text, &lock, error));
    gw_status status = serve(invocation, options, directory.text, advertised, ttl_ms, error);
    gw_directory_unlock(directory.text, lock);
    return status;
}

const gw_command gw_up_command = {"up",
                                  "Start a cluster that other machines can join, and print a token",
                                  GW_COMMAND_LOCAL, .run = run};
