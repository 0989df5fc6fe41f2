#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/privacy.h"
#include "common/base/random.h"
#include "server/coordinator/service/coordinator_state.h"
#include "server/coordinator/storage/output.h"

enum {
    PROBE_MS = 3000
};

#define REQUEST_LIMIT_BYTES (64 * GW_KIB)

/* The listener bounds the calls that have not spoken, and the roster the sessions. */
static const struct {
    size_t count;
    const char *name;
} call_limits[GW_CALL_SORTS] = {[GW_CALL_REQUEST] = {4096, "requests that wait"},
                                [GW_CALL_WATCH] = {4096, "watchers of jobs and logs"},
                                [GW_CALL_SESSION] = {SIZE_MAX, "sessions"},
                                [GW_CALL_TRANSFER] = {65536, "members of transfers"}};

/* Time stands still while this process does, so that its own stall expires nobody's lease. */
gw_moment gw_coordinator_now(gw_coordinator *coordinator) {
    int64_t clock_ms = gw_now_ms();
    coordinator->running_ms += GW_MIN(clock_ms - coordinator->clock_read_ms, 2L * GW_TICK_MS);
    coordinator->clock_read_ms = clock_ms;
    return (gw_moment){coordinator->running_ms, &coordinator->effects, gw_wall_time_s()};
}

static int compare_peer(const void *peer, const void *item) {
    gw_peer a = *(const gw_peer *)peer, b = (*(gw_caller *const *)item)->peer;
    return (a > b) - (a < b);
}

static gw_caller **find_caller(gw_coordinator *coordinator, gw_peer peer) {
    if (coordinator->caller_count == 0)
        return NULL;
    return bsearch(&peer, coordinator->callers, coordinator->caller_count, sizeof(void *),
                   compare_peer);
}

void gw_caller_hang_up(gw_caller *gone, const gw_error *why) {
    gw_coordinator *coordinator = gone->coordinator;
    gw_caller **place = find_caller(coordinator, gone->peer);
    gw_caller **end = coordinator->callers + --coordinator->caller_count;
    memmove(place, place + 1, (size_t)(end - place) * sizeof(void *));
    coordinator->speakers[gone->purpose->sort] -= gone->has_spoken;
    gw_stream_abort(gone->probe);
    gw_stream_close(gone->stream, why);
    free(gone);
}

static void publish(gw_coordinator *coordinator, const char *name) {
    const Gw__JobStatus *status;
    gw_error error;
    if (gw_cluster_job_status(coordinator->cluster, name, &status, &error) != GW_OK)
        return;
    for (size_t i = coordinator->caller_count; i-- > 0;) {
        if (strcmp(coordinator->callers[i]->watching, name) == 0)
            gw_caller_inform(coordinator->callers[i], status);
    }
}

static gw_status add_to_log(gw_coordinator *coordinator, gw_piece effect, gw_error *error) {
    const char *name = (const char *)effect.bytes;
    size_t name_bytes = strlen(name) + 1;
    Gw__LogLine *line =
        gw__log_line__unpack(NULL, effect.size - name_bytes, effect.bytes + name_bytes);
    if (!line)
        return gw_fail(error, GW_EXHAUSTED, "out of memory");
    gw_logbook_add(&coordinator->logbook, name, line);
    for (size_t i = 0; i < coordinator->caller_count; i++) {
        const gw_caller *caller = coordinator->callers[i];
        if (caller->follows_log && strcmp(caller->watching, name) == 0)
            gw_stream_send(caller->stream, &line->base, NULL);
    }
    gw_wire_free(line);
    return GW_OK;
}

/* Ends a node's session, and answers whoever was waiting for it to drain. */
static void end_session(gw_caller *node, const gw_error *why) {
    gw_coordinator *coordinator = node->coordinator;
    gw_peer peer = node->peer;
    gw_caller_hang_up(node, why);
    for (size_t i = coordinator->caller_count; i-- > 0;)
        if (coordinator->callers[i]->draining == peer)
            gw_caller_report_drain(coordinator->callers[i], why);
}

static gw_status start_probe(gw_caller *server, const char *address, gw_error *error);

static gw_status carry_out(gw_coordinator *coordinator, const gw_effect *effect, gw_error *error) {
    gw_piece bytes = {gw_effect_bytes(&coordinator->effects, effect), effect->size};
    const char *text = (const char *)bytes.bytes;
    gw_caller **target = find_caller(coordinator, effect->peer);
    if (effect->kind == GW_EFFECT_STORE)
        return gw_store_put_job(coordinator->store, bytes, error);
    if (effect->kind == GW_EFFECT_OUTPUT)
        return gw_clerk_do(coordinator->clerk, effect, bytes, error);
    if (effect->kind == GW_EFFECT_JOB_LOG)
        return add_to_log(coordinator, bytes, error);
    if (effect->kind == GW_EFFECT_DELETE) {
        gw_logbook_remove(&coordinator->logbook, text);
        return gw_store_delete_job(coordinator->store, text, error);
    }
    if (effect->kind == GW_EFFECT_PUBLISH) {
        publish(coordinator, text);
    } else if (effect->kind == GW_EFFECT_LOG) {
        gw_log((gw_log_level)effect->code, "%s", text);
    } else if (target && effect->kind == GW_EFFECT_SEND) {
        gw_stream_send_packed((*target)->stream, bytes);
    } else if (target && effect->kind == GW_EFFECT_CLOSE) {
        gw_error_set(error, (gw_status)effect->code, "%s", text);
        end_session(*target, error);
    } else if (target && effect->kind == GW_EFFECT_PROBE) {
        return start_probe(*target, text, error);
    }
    return GW_OK;
}

/* After an effect that could not be carried out, such as a write to a full disk, none is. */
bool gw_coordinator_carry_out(gw_coordinator *coordinator) {
    gw_effects *effects = &coordinator->effects;
    gw_error error;
    for (size_t i = 0; i < effects->count && effects->fault.status == GW_OK; i++)
        if (carry_out(coordinator, &effects->items[i], &error) != GW_OK)
            effects->fault = error;
    gw_effects_clear(effects);
    if (effects->fault.status != GW_OK)
        coordinator->options.gave_up(coordinator->options.context, &effects->fault);
    return effects->fault.status == GW_OK;
}

static void probe_ended(void *context, const gw_error *why) {
    gw_caller *server = context;
    gw_coordinator *coordinator = server->coordinator;
    server->probe = NULL;
    gw_cluster_probed(coordinator->cluster, server->peer, 0, why->message,
                      gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

static void probe_answered(void *context, gw_message *message) {
    gw_caller *server = context;
    gw_coordinator *coordinator = server->coordinator;
    gw_error error = {GW_INVALID, "it is not a Gradwire server"};
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Identity *identity =
        gw_unpack(gw_message_reader(message), &gw__identity__descriptor, &arena, NULL, &error);
    gw_cluster_probed(coordinator->cluster, server->peer, identity ? identity->process_id : 0,
                      error.message, gw_coordinator_now(coordinator));
    gw_arena_clear(&arena);
    gw_message_release(message);
    gw_coordinator_carry_out(coordinator);
}

static gw_status start_probe(gw_caller *server, const char *text, gw_error *error) {
    static const gw_stream_handler handler = {probe_answered, probe_ended};
    Gw__IdentifyRequest request = GW__IDENTIFY_REQUEST__INIT;
    gw_address address;
    GW_TRY(gw_address_parse(text, &address, error));
    GW_TRY(gw_stream_open(server->coordinator->loop, server->coordinator->options.security,
                          &address, GW_METHOD_IDENTIFY, gw_now_ms() + PROBE_MS, &server->probe,
                          error));
    gw_stream_handle(server->probe, &handler, server);
    gw_stream_send(server->probe, &request.base, NULL);
    gw_stream_finish_sending(server->probe);
    return GW_OK;
}

static void drop(gw_caller *gone, const gw_error *why) {
    gw_coordinator *coordinator = gone->coordinator;
    gw_cluster_peer_lost(coordinator->cluster, gone->peer, why->message,
                         gw_coordinator_now(coordinator));
    gw_tracker_peer_lost(coordinator->tracker, gone->peer, gw_coordinator_now(coordinator));
    end_session(gone, why);
    gw_coordinator_carry_out(coordinator);
}

static void caller_ended(void *context, const gw_error *why) {
    ((gw_caller *)context)->stream = NULL;
    drop(context, why);
}

static gw_status check_limits(gw_caller *from, size_t bytes, gw_error *error) {
    gw_call_sort sort = from->purpose->sort;
    size_t *speakers = &from->coordinator->speakers[sort];
    if (sort <= GW_CALL_WATCH && from->has_spoken)
        return gw_fail(error, GW_INVALID, "this method takes one request");
    if (sort <= GW_CALL_WATCH && bytes > REQUEST_LIMIT_BYTES)
        return gw_fail(error, GW_EXHAUSTED, "the request has %s, and the limit is %s",
                       gw_bytes_text((double)bytes).text, gw_bytes_text(REQUEST_LIMIT_BYTES).text);
    if (!from->has_spoken && *speakers == call_limits[sort].count)
        return gw_fail(error, GW_EXHAUSTED, "the coordinator already has %zu %s", *speakers,
                       call_limits[sort].name);
    *speakers += !from->has_spoken;
    from->has_spoken = true;
    return GW_OK;
}

static void caller_spoke(void *context, gw_message *raw) {
    gw_caller *from = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    gw_reader bytes = gw_message_reader(raw);
    const void *message = check_limits(from, bytes.remaining, &error) == GW_OK
                              ? gw_unpack(bytes, from->purpose->type, &arena, NULL, &error)
                              : NULL;
    gw_message_release(raw);
    if (message)
        from->purpose->handle(from, message);
    else
        drop(from, &error);
    gw_arena_clear(&arena);
}

void gw_caller_accept(gw_coordinator *coordinator, gw_stream *stream, const gw_purpose *asked) {
    static const gw_stream_handler handler = {caller_spoke, caller_ended};
    gw_error error;
    gw_caller *added;
    if (gw_reserve(&coordinator->callers, &coordinator->caller_capacity,
                   coordinator->caller_count + 1, sizeof(void *), &error) ||
        GW_NEW(added, 1, &error)) {
        gw_stream_close(stream, &error);
        return;
    }
    *added = (gw_caller){coordinator, asked, ++coordinator->last_peer, .stream = stream};
    gw_stream_peer(stream, added->host);
    coordinator->callers[coordinator->caller_count++] = added;
    gw_stream_handle(stream, &handler, added);
}

static void tick(void *context) {
    gw_coordinator *coordinator = context;
    gw_cluster_tick(coordinator->cluster, gw_coordinator_now(coordinator));
    gw_tracker_tick(coordinator->tracker, gw_coordinator_now(coordinator));
    gw_depot_sweep(coordinator->depot);
    if (gw_coordinator_carry_out(coordinator))
        gw_loop_schedule(coordinator->loop, &coordinator->tick, GW_TICK_MS);
}

static gw_status reopen_files(gw_coordinator *coordinator, const Gw__JobRecord *record,
                              gw_history *history, gw_error *error) {
    GW_TRY(gw_output_read_history(record->status->output, history, error));
    for (size_t i = 0; i < record->request->n_inputs; i++)
        GW_TRY(gw_depot_keep_input(coordinator->depot, record->request->inputs[i], error));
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
    GW_TRY(gw_listener_open(coordinator->loop, options->security, &options->listen, GW_FLOW_BULK,
                            gw_coordinator_methods, coordinator, &coordinator->listener, error));
    gw_path *jobs = &coordinator->jobs_directory;
    gw_cluster_options cluster = {(int64_t)options->lease_ms, jobs->text,
                                  .id_seed = gw_random_id()};
    GW_TRY(gw_path_absolute(jobs, options->state_directory, "jobs", error));
    GW_TRY(make_state_private(options->state_directory, error));
    GW_TRY(gw_store_open(options->state_directory, &coordinator->store, error));
    GW_TRY(gw_logbook_open(&coordinator->logbook, options->state_directory, error));
    GW_TRY(gw_store_generation(coordinator->store, &cluster.generation, error));
    GW_TRY(gw_cluster_create(&cluster, &coordinator->cluster, error));
    GW_TRY(gw_tracker_create(&coordinator->tracker, error));
    gw_depot_options depot = {
        {.limit_bytes = options->cache_bytes}, needs_input, output_stored, coordinator};
    GW_TRY(gw_path_absolute(&depot.cache.directory, options->state_directory, "inputs", error));
    GW_TRY(gw_depot_create(coordinator->loop, &depot, &coordinator->depot, error));
    GW_TRY(gw_clerk_create(coordinator->loop, coordinator->depot, jobs->text, output_done,
                           coordinator, &coordinator->clerk, error));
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
    gw_depot_stop(coordinator->depot);
    gw_clerk_stop(coordinator->clerk);
    gw_listener_close(coordinator->listener);
    gw_loop_destroy(coordinator->loop);
    gw_depot_destroy(coordinator->depot);
    gw_clerk_destroy(coordinator->clerk);
    gw_tracker_destroy(coordinator->tracker);
    gw_cluster_destroy(coordinator->cluster);
    gw_store_close(coordinator->store);
    gw_effects_free(&coordinator->effects);
    free(coordinator->callers);
    free(coordinator);
}
