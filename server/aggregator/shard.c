#include "server/aggregator/shard.h"

#include <inttypes.h>

#include "common/base/memory.h"

typedef struct chunk_order {
    uint64_t step, total_weight;
    uint32_t next_slot;
    gw_contribution *early; /* by rising slot */
} chunk_order;

struct gw_shard {
    gw_layout layout;
    uint64_t job_id, generation;
    uint32_t server, slots;
    uint64_t *slot_workers;
    chunk_order *chunks;
    uint32_t *pending; /* by worker: offered, and not yet added */
    uint64_t pending_bytes, hold_bytes;
};

gw_status gw_shard_create(const Gw__Plan *plan, uint32_t server, uint64_t hold_bytes,
                          gw_shard **out, gw_error *error) {
    gw_shard *shard;
    GW_TRY(GW_NEW(shard, 1, error));
    *shard = (gw_shard){.job_id = plan->job_id,
                        .generation = plan->generation,
                        .server = server,
                        .slots = (uint32_t)plan->n_slot_workers,
                        .hold_bytes = hold_bytes};
    if (gw_layout_from_plan(&shard->layout, plan, error) ||
        GW_NEW(shard->chunks, shard->layout.chunk_count, error) ||
        GW_NEW(shard->pending, shard->slots, error) ||
        GW_NEW(shard->slot_workers, shard->slots, error)) {
        gw_shard_destroy(shard);
        return gw_error_status(error);
    }
    for (uint32_t slot = 0; slot < shard->slots; slot++)
        shard->slot_workers[slot] = plan->slot_workers[slot];
    for (uint32_t chunk = 0; chunk < shard->layout.chunk_count; chunk++)
        shard->chunks[chunk].step = plan->step;
    *out = shard;
    return GW_OK;
}

void gw_shard_destroy(gw_shard *shard) {
    if (!shard)
        return;
    gw_layout_free(&shard->layout);
    free(shard->slot_workers);
    free(shard->chunks);
    free(shard->pending);
    free(shard);
}

const gw_layout *gw_shard_layout(const gw_shard *shard) {
    return &shard->layout;
}

bool gw_shard_find_worker(const gw_shard *shard, uint64_t process_id, uint32_t *worker) {
    for (*worker = 0; *worker < shard->slots; ++*worker)
        if (shard->slot_workers[*worker] == process_id)
            return true;
    return false;
}

static gw_status check(const gw_shard *shard, const gw_contribution *offered, gw_error *error) {
    const gw_layout *layout = &shard->layout;
    if (offered->job_id != shard->job_id || offered->generation != shard->generation)
        return gw_fail(error, GW_INVALID, "a new plan needs a new stream");
    if (offered->chunk >= layout->chunk_count ||
        layout->chunks[offered->chunk].server != shard->server)
        return gw_fail(error, GW_INVALID, "chunk %u is not this server's", offered->chunk);
    if (offered->slot >= shard->slots ||
        shard->slot_workers[offered->slot] != shard->slot_workers[offered->worker])
        return gw_fail(error, GW_INVALID, "slot %u is not this worker's", offered->slot);
    if (offered->codec != layout->chunks[offered->chunk].coding.codec)
        return gw_fail(error, GW_INVALID, "the plan's codec is %s, and chunk %u has another",
                       gw_codec_names[layout->chunks[offered->chunk].coding.codec], offered->chunk);
    if (offered->payload.remaining != layout->chunks[offered->chunk].bytes)
        return gw_fail(error, GW_INVALID, "chunk %u has %zu bytes instead of %u", offered->chunk,
                       offered->payload.remaining, layout->chunks[offered->chunk].bytes);
    if (offered->weight > GW_WEIGHT_LIMIT)
        return gw_fail(error, GW_INVALID, "the weight %" PRIu64 " is over 2^40", offered->weight);
    if (offered->step > shard->chunks[offered->chunk].step)
        return gw_fail(error, GW_INVALID,
                       "step %" PRIu64 " came before step %" PRIu64 " was summed", offered->step,
                       shard->chunks[offered->chunk].step);
    return GW_OK;
}

/* Detaches the contributions whose turn has come. */
static gw_contribution *take_due(const gw_shard *shard, chunk_order *order) {
    gw_contribution *due = NULL, **end = &due;
    while (order->early && order->early->slot == order->next_slot) {
        gw_contribution *next = order->early;
        order->early = next->next;
        order->total_weight += next->weight;
        next->total_weight = order->total_weight;
        next->first = next->slot == 0;
        next->last = ++order->next_slot == shard->slots;
        next->next = NULL;
        *end = next;
        end = &next->next;
    }
    if (order->next_slot == shard->slots)
        *order = (chunk_order){.step = order->step + 1};
    return due;
}

gw_status gw_shard_offer(gw_shard *shard, gw_contribution *offered, gw_offer_outcome *outcome,
                         gw_error *error) {
    *outcome = (gw_offer_outcome){.ignored = true};
    GW_TRY(check(shard, offered, error));
    chunk_order *order = &shard->chunks[offered->chunk];
    gw_contribution **place = &order->early;
    while (*place && (*place)->slot < offered->slot)
        place = &(*place)->next;
    if (offered->step < order->step || offered->slot < order->next_slot ||
        (*place && (*place)->slot == offered->slot))
        return GW_OK;
    offered->next = *place;
    *place = offered;
    shard->pending[offered->worker]++;
    shard->pending_bytes += offered->payload.remaining;
    *outcome = (gw_offer_outcome){.due = take_due(shard, order)};
    return GW_OK;
}

bool gw_shard_added(gw_shard *shard, const gw_contribution *contribution) {
    bool was_full = shard->pending_bytes >= shard->hold_bytes;
    shard->pending[contribution->worker]--;
    shard->pending_bytes -= contribution->payload.remaining;
    return was_full && shard->pending_bytes < shard->hold_bytes;
}

bool gw_shard_has_room_for(const gw_shard *shard, uint32_t worker) {
    return shard->pending[worker] == 0 || shard->pending_bytes < shard->hold_bytes;
}

gw_contribution *gw_shard_abandon(gw_shard *shard) {
    gw_contribution *all = NULL, **end = &all;
    for (uint32_t chunk = 0; chunk < shard->layout.chunk_count; chunk++) {
        *end = shard->chunks[chunk].early;
        shard->chunks[chunk].early = NULL;
        while (*end)
            end = &(*end)->next;
    }
    return all;
}
