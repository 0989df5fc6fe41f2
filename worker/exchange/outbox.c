#include "worker/exchange/outbox.h"

#include <string.h>

#include "common/base/memory.h"

#define ENTRY_LIMIT ((size_t)1 << 26)

gw_status gw_outbox_init(gw_outbox *outbox, const gw_layout *layout, uint32_t turn_count,
                         uint32_t in_flight_limit, gw_error *error) {
    *outbox = (gw_outbox){layout, turn_count, .in_flight_limit = in_flight_limit};
    size_t pushes = (size_t)turn_count * layout->tensor_count;
    size_t buckets = (size_t)turn_count * layout->bucket_count;
    if (pushes + buckets > ENTRY_LIMIT)
        return gw_fail(error, GW_EXHAUSTED,
                       "%u slots of %u buckets are too many for one worker: use larger buckets",
                       turn_count, layout->bucket_count);
    GW_TRY(GW_NEW(outbox->pushes, pushes, error));
    GW_TRY(GW_NEW(outbox->tensors_missing, layout->bucket_count, error));
    GW_TRY(GW_NEW(outbox->buckets_unsent, turn_count, error));
    GW_TRY(GW_NEW(outbox->queue, buckets, error));
    GW_TRY(GW_NEW(outbox->started, buckets, error));
    return GW_NEW(outbox->cursors, layout->server_count, error);
}

void gw_outbox_free(gw_outbox *outbox) {
    free(outbox->pushes);
    free(outbox->tensors_missing);
    free(outbox->buckets_unsent);
    free(outbox->queue);
    free(outbox->started);
    free(outbox->cursors);
    *outbox = (gw_outbox){0};
}

void gw_outbox_reset(gw_outbox *outbox) {
    const gw_layout *layout = outbox->layout;
    size_t turns = outbox->turn_count;
    memset(outbox->pushes, 0, turns * layout->tensor_count * sizeof *outbox->pushes);
    memset(outbox->started, 0, turns * layout->bucket_count * sizeof *outbox->started);
    memset(outbox->cursors, 0, layout->server_count * sizeof *outbox->cursors);
    outbox->turns_begun = outbox->queued_count = outbox->started_count = outbox->in_flight = 0;
    outbox->turn_open = false;
}

gw_status gw_outbox_rewind(gw_outbox *outbox, gw_error *error) {
    const gw_layout *layout = outbox->layout;
    for (uint32_t i = 0; i < outbox->queued_count; i++)
        outbox->queue[i].chunks_unsent = layout->buckets[outbox->queue[i].bucket].chunks.count;
    for (uint32_t turn = 0; turn < outbox->turns_begun; turn++)
        outbox->buckets_unsent[turn] = layout->bucket_count;
    outbox->started_count = outbox->in_flight = 0;
    free(outbox->cursors);
    return GW_NEW(outbox->cursors, layout->server_count, error);
}

void gw_outbox_begin_turn(gw_outbox *outbox) {
    const gw_layout *layout = outbox->layout;
    GW_ASSERT(!outbox->turn_open && outbox->turns_begun < outbox->turn_count);
    for (uint32_t bucket = 0; bucket < layout->bucket_count; bucket++)
        outbox->tensors_missing[bucket] = layout->buckets[bucket].tensor_count;
    outbox->buckets_unsent[outbox->turns_begun++] = layout->bucket_count;
    outbox->turn_open = true;
}

static void complete(gw_outbox *outbox, uint32_t bucket) {
    outbox->tensors_missing[bucket] = 0;
    outbox->queue[outbox->queued_count++] = (gw_queued_bucket){
        outbox->turns_begun - 1, bucket, outbox->layout->buckets[bucket].chunks.count};
}

void gw_outbox_push(gw_outbox *outbox, uint32_t tensor, gw_gradient gradient) {
    gw_push *push = gw_outbox_pushed(outbox, outbox->turns_begun - 1, tensor);
    GW_ASSERT(outbox->turn_open && push->state == GW_PUSH_MISSING);
    *push = (gw_push){gradient, GW_PUSH_GIVEN};
    gw_range buckets = outbox->layout->tensor_buckets[tensor];
    for (uint32_t bucket = buckets.first; bucket < buckets.first + buckets.count; bucket++)
        if (--outbox->tensors_missing[bucket] == 0)
            complete(outbox, bucket);
}

void gw_outbox_flush(gw_outbox *outbox) {
    GW_ASSERT(outbox->turn_open);
    for (uint32_t bucket = 0; bucket < outbox->layout->bucket_count; bucket++)
        if (outbox->tensors_missing[bucket] > 0)
            complete(outbox, bucket);
    outbox->turn_open = false;
}

static bool *started_flag(const gw_outbox *outbox, uint32_t turn, uint32_t bucket) {
    return &outbox->started[(size_t)turn * outbox->layout->bucket_count + bucket];
}

bool gw_outbox_has_started(const gw_outbox *outbox, uint32_t turn, gw_range buckets) {
    for (uint32_t i = 0; i < buckets.count; i++)
        if (*started_flag(outbox, turn, buckets.first + i))
            return true;
    return false;
}

static bool start_next(gw_outbox *outbox) {
    if (outbox->started_count == outbox->queued_count ||
        outbox->in_flight == outbox->in_flight_limit)
        return false;
    const gw_queued_bucket *queued = &outbox->queue[outbox->started_count++];
    *started_flag(outbox, queued->turn, queued->bucket) = true;
    outbox->in_flight++;
    return true;
}

bool gw_outbox_take(gw_outbox *outbox, uint32_t server, gw_outgoing_chunk *next) {
    gw_outbox_cursor *at = &outbox->cursors[server];
    for (; at->queue_index < outbox->started_count || start_next(outbox); at->queue_index++) {
        const gw_queued_bucket *queued = &outbox->queue[at->queue_index];
        gw_range chunks = outbox->layout->buckets[queued->bucket].chunks;
        while (at->chunk < chunks.count) {
            uint32_t chunk = chunks.first + at->chunk++;
            if (outbox->layout->chunks[chunk].server == server) {
                *next = (gw_outgoing_chunk){at->queue_index, queued->turn, chunk};
                return true;
            }
        }
        at->chunk = 0;
    }
    return false;
}

bool gw_outbox_take_any(gw_outbox *outbox, gw_outgoing_chunk *next) {
    outbox->in_flight_limit = UINT32_MAX;
    for (uint32_t server = 0; server < outbox->layout->server_count; server++)
        if (gw_outbox_take(outbox, server, next))
            return true;
    return false;
}

void gw_outbox_sent(gw_outbox *outbox, const gw_outgoing_chunk *sent) {
    if (--outbox->queue[sent->queue_index].chunks_unsent > 0)
        return;
    outbox->in_flight--;
    outbox->buckets_unsent[sent->turn]--;
}

uint32_t gw_outbox_turns_sent(const gw_outbox *outbox) {
    uint32_t turns = 0;
    while (turns < outbox->turns_begun && outbox->buckets_unsent[turns] == 0)
        turns++;
    return turns;
}
