#include "worker/runtime/follower.h"

#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "worker/exchange/dial.h"

typedef struct gw_result_stream {
    gw_follower *follower;
    uint64_t generation;
    uint32_t server;
    gw_stream *stream;
    struct gw_result_stream *next;
} result_stream;

static void forget(result_stream *gone) {
    result_stream **link = &gone->follower->streams;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    free(gone);
}

static uint64_t lock(gw_follower *follower) {
    gw_monitor_enter(&follower->exchange->monitor);
    return follower->backlog->whole_step;
}

static void unlock(gw_follower *follower, uint64_t whole_step_before) {
    const gw_backlog *backlog = follower->backlog;
    bool has_changed = backlog->whole_step != whole_step_before || backlog->fault.status;
    if (has_changed)
        gw_monitor_notify(&follower->exchange->monitor);
    gw_monitor_leave(&follower->exchange->monitor);
    if (has_changed)
        gw_loop_post(follower->exchange->loop, follower->changed);
}

static void give_up(gw_follower *follower, const gw_error *why) {
    uint64_t before = lock(follower);
    gw_backlog_give_up(follower->backlog, why);
    unlock(follower, before);
}

static void received(void *context, gw_message *message) {
    result_stream *from = context;
    gw_error error;
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Result *result =
        gw_unpack(gw_message_reader(message), &gw__result__descriptor, &arena, &payload, &error);
    if (!result) {
        give_up(from->follower, &error);
    } else if (result->generation == from->generation) {
        uint64_t digest = gw_digest(payload, result->chunk), before = lock(from->follower);
        gw_backlog_take_result(from->follower->backlog, from->server, result, payload, digest);
        unlock(from->follower, before);
    }
    gw_arena_clear(&arena);
    gw_message_release(message);
}

static void ended(void *context, const gw_error *why) {
    result_stream *gone = context;
    uint64_t before = lock(gone->follower);
    gw_backlog_stream_ended(gone->follower->backlog, gone->generation, gone->server, why);
    unlock(gone->follower, before);
    forget(gone);
}

static gw_status dial(gw_follower *follower, const Gw__Plan *plan, gw_error *error) {
    static const gw_stream_handler handler = {received, ended};
    GW_TRY(gw_exchange_check_fit(follower->exchange, plan, error));
    for (uint32_t server = 0; server < plan->n_servers; server++) {
        result_stream *added;
        Gw__Contribution greeting;
        GW_TRY(GW_NEW(added, 1, error));
        *added = (result_stream){follower, plan->generation, server, .next = follower->streams};
        if (gw_exchange_dial(follower->exchange, plan, server, &added->stream, &greeting, error)) {
            free(added);
            return gw_error_status(error);
        }
        follower->streams = added;
        gw_stream_handle(added->stream, &handler, added);
        gw_stream_send(added->stream, &greeting.base, NULL);
    }
    return GW_OK;
}

void gw_follower_advance(gw_follower *follower) {
    gw_monitor *monitor = &follower->exchange->monitor;
    gw_error error;
    gw_monitor_enter(monitor);
    Gw__Plan *plan = follower->backlog->fresh;
    follower->backlog->fresh = NULL;
    gw_monitor_leave(monitor);
    if (plan && dial(follower, plan, &error) != GW_OK)
        give_up(follower, &error);
    gw_wire_free(plan);
    for (result_stream *each = follower->streams, *next; each; each = next) {
        next = each->next;
        gw_monitor_enter(monitor);
        bool is_needed = gw_backlog_needs_plan(follower->backlog, each->generation);
        gw_monitor_leave(monitor);
        if (!is_needed) {
            gw_stream_abort(each->stream);
            forget(each);
        }
    }
}
