#include "worker/trainer/worker.h"

#include <unistd.h>

#include "cli/command.h"
#include "common/base/log.h"
#include "common/base/trace.h"
#include "common/daemon/daemon.h"
#include "worker/backend/select.h"

static void hand_over(void *worker) {
    gw_worker_hand_over(worker);
}

/* An orderly exit would wait for the device as well. */
static void abandon(gw_status status, const gw_error *error) {
    gw_log(status ? GW_LOG_ERROR : GW_LOG_WARN, "%s",
           status ? error->message : "exiting in the middle of a pass");
    gw_trace_close();
    fflush(stdout);
    _exit(status != GW_OK);
}

static gw_status serve(gw_daemon *daemon, gw_worker_options *options, const char *device_name,
                       uint32_t threads, gw_error *error) {
    gw_device_choice choice;
    gw_device_survey survey;
    gw_device *device;
    GW_TRY(gw_device_choice_parse(device_name, &choice, error));
    GW_TRY(gw_device_open(choice, threads, &device, &survey, error));
    if (survey.gpus > 0)
        gw_log(GW_LOG_INFO, "computing on cuda:%d (%s), %s", survey.ordinals[0], device->kind,
               survey.reason);
    else
        gw_log(GW_LOG_INFO, "computing on %s, %s", device->kind, survey.reason);

    gw_worker *worker;
    gw_status status = gw_worker_start(options, device, gw_daemon_events(daemon), &worker, error);
    if (status == GW_OK) {
        status = gw_daemon_wait(daemon, gw_worker_metrics_source(worker), hand_over, worker, error);
        if (status == GW_OK)
            status = gw_worker_check_saved(worker, error);
        if (!gw_worker_stop(worker))
            abandon(status, error);
    }
    gw_device_destroy(device);
    return status;
}

static gw_status allow(gw_roots *roots, const gw_texts *directories, const gw_texts *paths,
                       gw_error *error) {
    for (size_t i = 0; i < directories->count; i++)
        if (gw_roots_add_directory(roots, directories->items[i], error) != GW_OK)
            return gw_fail_within(error, "--data-root");
    for (size_t i = 0; i < paths->count; i++)
        if (gw_roots_add_path(roots, paths->items[i], error) != GW_OK)
            return gw_fail_within(error, "--data-path");
    return GW_OK;
}

static gw_status work(gw_invocation *invocation, gw_roots *roots, gw_error *error) {
    gw_texts directories = {0}, paths = {0};
    const char *device_name = "auto", *cache = NULL;
    gw_worker_options options = {.roots = roots};
    uint64_t threads = gw_usable_cores();
    gw_daemon_options process = {"worker", .address = &options.endpoint.advertise,
                                 .grace_ms = GW_GRACE_MS};
    const gw_flag flags[] = {
        {"--device", "DEVICE", GW_FLAG_TEXT, &device_name,
         "auto (the default), cpu, cuda or cuda:N"},
        {"--threads", "N", GW_FLAG_COUNT, &threads, "for computing on the CPU (default: the cores)",
         1, 1024},
        {"--cache", "DIR", GW_FLAG_TEXT, &cache,
         "where jobs' models and data are kept (default: ~/.cache/gradwire/artifacts)"},
        {"--cache-size", "BYTES", GW_FLAG_BYTES, &options.cache.limit_bytes,
         "the most space that the cache may take (default: half of the disk)", 1, 0x1p60},
        {"--data-root", "DIR", GW_FLAG_TEXTS, &directories,
         "jobs may read what is under it without uploading it; may be repeated"},
        {"--data-path", "PATH", GW_FLAG_TEXTS, &paths,
         "jobs may name just this path or glob, wherever its links lead; may be repeated"},
        {"--no-local-checkpoints", NULL, GW_FLAG_SWITCH, &options.has_no_local_checkpoints,
         "do not keep unsaved steps in the cache when it is the last to leave"},
        GW_GRACE_FLAG(process.grace_ms),
        GW_METRICS_FLAG(process.metrics),
        GW_TRACE_FLAG(process.trace),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(allow(roots, &directories, &paths, error));
    GW_TRY(cache ? gw_path_absolute(&options.cache.directory, ".", cache, error)
                 : gw_cache_default_directory(&options.cache.directory, error));
    options.grace_ms = process.grace_ms;
    options.node = invocation->node;
    options.endpoint = invocation->endpoint;
    process.name = invocation->node.name;
    process.prints_json = invocation->json;

    gw_daemon daemon;
    GW_TRY(gw_daemon_open(&daemon, &process, error));
    gw_cache_make_private(&options.cache);
    gw_status status = serve(&daemon, &options, device_name, (uint32_t)threads, error);
    gw_daemon_close(&daemon);
    return status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_roots roots = {0};
    gw_status status = work(invocation, &roots, error);
    gw_roots_free(&roots);
    return status;
}

const gw_command gw_worker_command = {"worker", "Run a worker of the built-in trainer",
                                      GW_COMMAND_NODE, .run = run};
