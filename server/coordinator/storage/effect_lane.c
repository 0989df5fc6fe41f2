#include "server/coordinator/storage/effect_lane.h"

#include "common/base/memory.h"
#include "common/base/numbers.h"

#define QUEUE_LIMIT_BYTES (16 * GW_MIB)

typedef struct batch {
    gw_effects effects;
    gw_lane_request *first, *last;
} batch;

struct gw_effect_lane {
    gw_loop *loop;
    gw_effect_lane_handler handler;
    gw_lane *thread; /* NULL once it has stopped */
    batch queued, running;
    bool is_running;
    gw_task run, report;
};

static gw_piece bytes_of(const gw_effects *effects, const gw_effect *effect) {
    return (gw_piece){gw_effect_bytes(effects, effect), effect->size};
}

static void perform(const gw_effect_lane *lane, gw_effects *effects, size_t index) {
    const gw_effect *effect = &effects->items[index];
    gw_error error;
    if (lane->handler.perform(lane->handler.context, effect, bytes_of(effects, effect), &error))
        effects->fault = error;
}

static void run_batch(void *context) {
    gw_effect_lane *lane = context;
    gw_effects *effects = &lane->running.effects;
    const gw_lane_request *request = lane->running.first;
    for (size_t i = 0; i <= effects->count; i++) {
        for (; request && request->position == i; request = request->next)
            if (request->work)
                request->work(request->context);
        if (i < effects->count)
            perform(lane, effects, i);
    }
    gw_loop_post(lane->loop, &lane->report);
}

static void finish_requests(batch *done, size_t position, bool is_cancelled) {
    while (done->first && done->first->position <= position) {
        gw_lane_request *request = done->first;
        done->first = request->next;
        request->finish(request->context, is_cancelled);
    }
}

static void report_batch(void *context) {
    gw_effect_lane *lane = context;
    const gw_effect_lane_handler *handler = &lane->handler;
    gw_effects *effects = &lane->running.effects;
    if (!lane->thread)
        return;
    for (size_t i = 0; i <= effects->count; i++) {
        finish_requests(&lane->running, i, false);
        if (i < effects->count && handler->performed)
            handler->performed(handler->context, &effects->items[i],
                               bytes_of(effects, &effects->items[i]));
    }
    if (handler->batch_done)
        handler->batch_done(handler->context, &effects->fault);
    gw_effects_clear(effects);
    effects->fault.status = GW_OK;
    lane->is_running = false;
    gw_effect_lane_flush(lane);
}

gw_status gw_effect_lane_create(gw_loop *loop, const char *name, gw_effect_lane_handler handler,
                                gw_effect_lane **lane, gw_error *error) {
    GW_TRY(GW_NEW(*lane, 1, error));
    **lane =
        (gw_effect_lane){loop, handler, .run = {run_batch, *lane}, .report = {report_batch, *lane}};
    return gw_lane_create(name, &(*lane)->thread, error);
}

void gw_effect_lane_stop(gw_effect_lane *lane) {
    if (!lane)
        return;
    gw_lane_destroy(lane->thread);
    lane->thread = NULL;
    for (size_t i = 0; i < lane->queued.effects.count; i++)
        perform(lane, &lane->queued.effects, i);
}

void gw_effect_lane_destroy(gw_effect_lane *lane) {
    if (!lane)
        return;
    finish_requests(&lane->running, SIZE_MAX, true);
    finish_requests(&lane->queued, SIZE_MAX, true);
    gw_effects_free(&lane->running.effects);
    gw_effects_free(&lane->queued.effects);
    free(lane);
}

bool gw_effect_lane_is_full(const gw_effect_lane *lane) {
    return lane->queued.effects.bytes_used >= QUEUE_LIMIT_BYTES;
}

gw_effects *gw_effect_lane_queue(gw_effect_lane *lane) {
    return &lane->queued.effects;
}

void gw_effect_lane_flush(gw_effect_lane *lane) {
    batch *queued = &lane->queued;
    bool is_empty =
        queued->effects.count == 0 && !queued->first && queued->effects.fault.status == GW_OK;
    if (is_empty || lane->is_running || !lane->thread)
        return;
    batch spare = lane->running;
    lane->running = *queued;
    *queued = spare;
    lane->is_running = true;
    gw_lane_post(lane->thread, &lane->run);
}

void gw_effect_lane_request(gw_effect_lane *lane, gw_lane_request *request) {
    batch *queued = &lane->queued;
    request->position = queued->effects.count;
    request->next = NULL;
    *(queued->first ? &queued->last->next : &queued->first) = request;
    queued->last = request;
    gw_effect_lane_flush(lane);
}
