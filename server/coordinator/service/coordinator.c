/* Starts and stops the coordinator, and connects its state machines to its storage. */
#include <string.h>

#include "common/base/memory.h"
#include "common/base/privacy.h"
#include "common/base/random.h"
#include "server/coordinator/service/coordinator_state.h"
#include "server/coordinator/storage/output.h"

static void tick(void *context) {
    gw_coordinator *coordinator = context;
    gw_cluster_tick(coordinator->cluster, gw_coordinator_now(coordinator));
    gw_tracker_tick(coordinator->tracker, gw_coordinator_now(coordinator));
    gw_artifact_store_sweep(coordinator->artifacts);
    if (gw_coordinator_carry_out(coordinator))
        gw_loop_schedule(coordinator->loop, &coordinator->tick, GW_TICK_MS);
}

static gw_status reopen_files(gw_coordinator *coordinator, const Gw__JobRecord *record,
                              gw_history *history, gw_error *error) {
    GW_TRY(gw_output_read_history(record->status->output, history, error));
    for (size_t i = 0; i < record->request->n_inputs; i++)
        GW_TRY(gw_artifact_store_keep_input(coordinator->artifacts, record->request->inputs[i],
                                            error));
    return GW_OK;
}

static gw_status restore_job(void *context, const Gw__JobRecord *record, gw_error *error) {
    gw_coordinator *coordinator = context;
    gw_history history = {0};
    if (record->request && !gw_job_state_is_final(record->status->state) &&
        reopen_files(coordinator, record, &history, error) != GW_OK)
        history.fault = *error;
    gw_status status = gw_cluster_restore_job(coordinator->cluster, record, &history,
                                              gw_coordinator_now(coordinator), error);
    gw_history_free(&history);
    return status;
}

static bool needs_input(void *coordinator, const char *id) {
    return gw_cluster_needs_input(((gw_coordinator *)coordinator)->cluster, id);
}

static void output_stored(void *context, uint64_t job_id, const char *name) {
    gw_coordinator *coordinator = context;
    gw_cluster_output_stored(coordinator->cluster, job_id, name, gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

static void output_done(void *context, uint64_t job_id, gw_output_task task,
                        const gw_history *history, const gw_error *outcome) {
    gw_coordinator *coordinator = context;
    gw_moment now = gw_coordinator_now(coordinator);
    if (task == GW_OUTPUT_SURVEY && outcome->status == GW_OK)
        gw_cluster_surveyed(coordinator->cluster, job_id, history, now);
    else
        gw_cluster_output_done(coordinator->cluster, job_id, task, outcome, now);
    gw_coordinator_carry_out(coordinator);
}

/* The directory itself may be a volume, or hold other things of its user's. So each part is private
 * too, and SQLite gives its other files the database's mode. */
static gw_status make_state_private(const char *directory, gw_error *error) {
    static const char *const parts[] = {"jobs",
                                        "logs",
                                        "inputs",
                                        "coordinator.db",
                                        "coordinator.db-journal",
                                        "coordinator.db-wal",
                                        "coordinator.db-shm",
                                        NULL};
    GW_TRY(gw_directory_claim(directory, parts, error));
    for (const char *const *part = parts; *part; part++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, *part, error));
        if (!strchr(*part, '.'))
            GW_TRY(gw_directory_create_private(path.text, error));
        else if (strcmp(*part, "coordinator.db") == 0)
            GW_TRY(gw_file_create_private(path.text, error));
        else
            gw_path_make_private(path.text);
    }
    return GW_OK;
}

static gw_status start(gw_coordinator *coordinator, gw_coordinator_options *options,
                       gw_error *error) {
    GW_TRY(gw_loop_create(&coordinator->loop, error));
    coordinator->relay.loop = coordinator->loop;
    GW_TRY(gw_listener_open(coordinator->loop, options->security, &options->listen, GW_FLOW_BULK,
                            gw_coordinator_methods, coordinator, &coordinator->listener, error));
    gw_path *jobs = &coordinator->jobs_directory;
    gw_cluster_options cluster = {(int64_t)options->lease_ms, jobs->text,
                                  .id_seed = gw_random_id()};
    GW_TRY(gw_path_absolute(jobs, options->state_directory, "jobs", error));
    GW_TRY(make_state_private(options->state_directory, error));
    GW_TRY(gw_store_open(options->state_directory, &coordinator->store, error));
    GW_TRY(gw_job_logs_open(&coordinator->logs, options->state_directory, error));
    GW_TRY(gw_store_generation(coordinator->store, &cluster.generation, error));
    GW_TRY(gw_cluster_create(&cluster, &coordinator->cluster, error));
    GW_TRY(gw_tracker_create(&coordinator->tracker, error));
    gw_artifact_store_options artifacts = {
        {.limit_bytes = options->cache_bytes}, needs_input, output_stored, coordinator};
    GW_TRY(gw_path_absolute(&artifacts.cache.directory, options->state_directory, "inputs", error));
    GW_TRY(gw_artifact_store_create(coordinator->loop, &artifacts, &coordinator->artifacts, error));
    GW_TRY(gw_output_writer_create(coordinator->loop, coordinator->artifacts, jobs->text,
                                   output_done, coordinator, &coordinator->writer, error));
    coordinator->options = *options;
    GW_TRY(gw_store_each_job(coordinator->store, restore_job, coordinator, error));
    if (!gw_coordinator_carry_out(coordinator))
        return (*error = coordinator->effects.fault).status;
    coordinator->tick = (gw_timer){.run = tick, .context = coordinator};
    gw_loop_schedule(coordinator->loop, &coordinator->tick, GW_TICK_MS);
    return gw_loop_start(coordinator->loop, error);
}

gw_status gw_coordinator_start(gw_coordinator_options *options, gw_coordinator **coordinator,
                               gw_error *error) {
    GW_TRY(GW_NEW(*coordinator, 1, error));
    gw_status status = start(*coordinator, options, error);
    if (status != GW_OK) {
        gw_coordinator_stop(*coordinator);
        *coordinator = NULL;
    }
    return status;
}

void gw_coordinator_stop(gw_coordinator *coordinator) {
    if (!coordinator)
        return;
    gw_loop_stop(coordinator->loop);
    while (coordinator->caller_count > 0)
        gw_caller_hang_up(coordinator->callers[coordinator->caller_count - 1],
                          &(gw_error){GW_UNREACHABLE, "it shut down"});
    gw_relay_stop(&coordinator->relay);
    gw_artifact_store_stop(coordinator->artifacts);
    gw_output_writer_stop(coordinator->writer);
    gw_listener_close(coordinator->listener);
    gw_loop_destroy(coordinator->loop);
    gw_artifact_store_destroy(coordinator->artifacts);
    gw_output_writer_destroy(coordinator->writer);
    gw_tracker_destroy(coordinator->tracker);
    gw_cluster_destroy(coordinator->cluster);
    gw_store_close(coordinator->store);
    gw_effects_free(&coordinator->effects);
    free(coordinator->callers);
    free(coordinator);
}
