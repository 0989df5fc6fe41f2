/* The open calls: accepting them, reading their messages, and carrying out effects on them. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "server/coordinator/service/coordinator_state.h"

enum {
    PROBE_MS = 3000
};

#define REQUEST_LIMIT_BYTES (64 * GW_KIB)

/* The listener bounds the calls that have not spoken, and the registry the sessions. */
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

gw_caller *gw_caller_find(gw_coordinator *coordinator, gw_peer peer) {
    gw_caller **place = find_caller(coordinator, peer);
    return place ? *place : NULL;
}

void gw_caller_hang_up(gw_caller *gone, const gw_error *why) {
    gw_coordinator *coordinator = gone->coordinator;
    gw_caller **place = find_caller(coordinator, gone->peer);
    gw_caller **end = coordinator->callers + --coordinator->caller_count;
    memmove(place, place + 1, (size_t)(end - place) * sizeof(void *));
    coordinator->speakers[gone->purpose->sort] -= gone->has_spoken;
    gw_caller_drop_answer(gone);
    gw_stream_abort(gone->probe);
    gw_stream_close(gone->stream, why);
    free(gone);
}

/* Tells a caller how the session of the node that it drained has ended, and hangs up. */
static void report_drain(gw_caller *caller, const gw_error *ending) {
    Gw__DrainedNode drained = GW__DRAINED_NODE__INIT;
    drained.name = caller->drained_name;
    gw_error why;
    gw_error_set(&why, GW_FAILED, "%s was lost before it had handed its work over: %s",
                 drained.name, ending->message);
    if (ending->status == GW_OK)
        gw_stream_send(caller->stream, &drained.base, NULL);
    gw_caller_hang_up(caller, ending->status == GW_OK ? NULL : &why);
}

/* Ends a node's session, and answers whoever was waiting for it to drain. */
static void end_session(gw_caller *node, const gw_error *why) {
    gw_coordinator *coordinator = node->coordinator;
    gw_peer peer = node->peer;
    gw_caller_hang_up(node, why);
    for (size_t i = coordinator->caller_count; i-- > 0;)
        if (coordinator->callers[i]->draining == peer)
            report_drain(coordinator->callers[i], why);
}

static gw_status start_probe(gw_caller *server, const char *address, gw_error *error);

static gw_status carry_out(gw_coordinator *coordinator, const gw_effect *effect, gw_error *error) {
    gw_piece bytes = {gw_effect_bytes(&coordinator->effects, effect), effect->size};
    const char *text = (const char *)bytes.bytes;
    gw_caller **target = find_caller(coordinator, effect->peer);
    if (effect->kind == GW_EFFECT_PUBLISH) {
        gw_coordinator_publish(coordinator, text);
    } else if (!effect->peer) {
        return gw_disk_queue(coordinator, effect, bytes, error);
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

/* After an effect that could not be carried out, as for lack of memory, none is. */
bool gw_coordinator_carry_out(gw_coordinator *coordinator) {
    gw_effects *effects = &coordinator->effects;
    gw_error error;
    gw_write_barrier_filter(coordinator->barrier, gw_coordinator_now(coordinator));
    for (size_t i = 0; i < effects->count && effects->fault.status == GW_OK; i++)
        if (carry_out(coordinator, &effects->items[i], &error) != GW_OK)
            effects->fault = error;
    gw_effects_clear(effects);
    if (effects->fault.status == GW_OK)
        gw_disk_flush(coordinator);
    if (effects->fault.status == GW_INVALID) /* which would tell a supervisor not to restart it */
        effects->fault.status = GW_FAILED;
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
    gw_write_barrier_peer_lost(coordinator->barrier, gone->peer);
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

gw_caller *gw_caller_accept(gw_coordinator *coordinator, gw_stream *stream,
                            const gw_purpose *asked) {
    static const gw_stream_handler handler = {caller_spoke, caller_ended};
    gw_error error;
    gw_caller *added;
    if (gw_reserve(&coordinator->callers, &coordinator->caller_capacity,
                   coordinator->caller_count + 1, sizeof(void *), &error) ||
        GW_NEW(added, 1, &error)) {
        gw_stream_close(stream, &error);
        return NULL;
    }
    *added = (gw_caller){coordinator, asked, ++coordinator->last_peer, .stream = stream};
    gw_stream_peer(stream, added->host);
    coordinator->callers[coordinator->caller_count++] = added;
    gw_stream_handle(stream, &handler, added);
    return added;
}
