#include "common/sum/shard.h"

#include <inttypes.h>

#include "common/base/memory.h"
#include "common/manifest/slot_tree.h"
#include "common/sum/packing.h"

typedef struct chunk_order {
    uint64_t step, total_weight;
    uint32_t next_slot;
    gw_contribution *early; /* by rising slot */
} chunk_order;

/* The contribution that begins at a slot. Where none does, this is all zeros. */
typedef struct expectation {
    uint64_t sender;
    uint32_t slot_count, next_slot;
    gw_range sum_slots;
} expectation;

struct gw_shard {
    gw_layout layout;
    uint64_t job_id, generation;
    gw_rounds rounds;
    gw_shard_scope scope;
    gw_shard_size size;
    uint32_t slots, first_slot;
    expectation *expected; /* by slot */
    chunk_order *chunks;
    uint32_t *pending; /* by worker: offered, and not yet added */
    uint64_t pending_bytes, hold_bytes;
};

gw_contribution gw_contribution_of(const Gw__Contribution *header, gw_reader payload,
                                   uint32_t worker) {
    gw_contribution out = {.job_id = header->job_id,
                           .generation = header->generation,
                           .step = header->step,
                           .weight = header->weight,
                           .chunk = header->chunk,
                           .slot = header->slot,
                           .worker = worker,
                           .codec = (gw_codec)header->codec,
                           .payload = payload,
                           .is_weighted = header->is_weighted,
                           .slot_count = GW_MAX(header->slot_count, 1),
                           .is_non_finite = header->slot_count > 1 && header->non_finite};
    if (out.is_non_finite)
        out.origin = gw_non_finite_copy(header->non_finite);
    return out;
}

static bool has_chunk(const gw_shard *shard, uint32_t chunk) {
    return chunk < shard->layout.chunk_count &&
           (shard->scope.summer || shard->layout.chunks[chunk].server == shard->scope.server);
}

/* Each summer's slots fall into the largest subtrees that they fill. */
static void expect_slots(gw_shard *shard, const Gw__Plan *plan) {
    const uint64_t *senders = plan->n_slot_summers ? plan->slot_summers : plan->slot_workers;
    for (uint32_t first = 0, count; first < shard->slots; first += count) {
        count = plan->n_slot_summers ? gw_subtree_of(senders, first, shard->slots) : 1;
        if (!shard->scope.summer)
            shard->expected[first] =
                (expectation){senders[first], count, .sum_slots = {0, shard->slots}};
        else if (senders[first] == shard->scope.summer)
            for (uint32_t slot = first; slot < first + count; slot++)
                shard->expected[slot] =
                    (expectation){plan->slot_workers[slot], 1, .sum_slots = {first, count}};
    }
    shard->first_slot = shard->slots;
    for (uint32_t slot = shard->slots; slot-- > 0;) {
        shard->expected[slot].next_slot = shard->first_slot;
        shard->first_slot = shard->expected[slot].slot_count ? slot : shard->first_slot;
    }
}

static void measure(gw_shard *shard) {
    const gw_layout *layout = &shard->layout;
    gw_shard_size *size = &shard->size;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        size->chunks += has_chunk(shard, i);
        if (has_chunk(shard, i))
            size->most_values = GW_MAX(size->most_values, layout->chunks[i].values);
    }
    size->most_sum_bytes = gw_sum_most_packed_bytes(size->most_values, layout->most_chunk_spans);
    size->most_early_bytes = shard->hold_bytes;
    for (uint32_t slot = shard->first_slot, worker; slot < shard->slots;) {
        const expectation *each = &shard->expected[slot];
        uint32_t added = slot + each->slot_count - each->sum_slots.first;
        size->levels = GW_MAX(size->levels, gw_tree_levels(added, each->sum_slots.count));
        size->workers += gw_shard_find_worker(shard, each->sender, &worker) && worker == slot;
        size->most_early_bytes +=
            each->slot_count > 1 ? size->most_sum_bytes : layout->most_chunk_bytes;
        slot = each->next_slot;
    }
}

gw_status gw_shard_create(const Gw__Plan *plan, gw_shard_scope scope, uint64_t hold_bytes,
                          gw_shard **out, gw_error *error) {
    gw_shard *shard;
    GW_TRY(GW_NEW(shard, 1, error));
    *shard = (gw_shard){.job_id = plan->job_id,
                        .generation = plan->generation,
                        .rounds = gw_plan_rounds(plan),
                        .scope = scope,
                        .slots = (uint32_t)plan->n_slot_workers,
                        .hold_bytes = hold_bytes};
    if (gw_layout_from_plan(&shard->layout, plan, error) ||
        GW_NEW(shard->chunks, shard->layout.chunk_count, error) ||
        GW_NEW(shard->pending, shard->slots, error) ||
        GW_NEW(shard->expected, shard->slots, error)) {
        gw_shard_destroy(shard);
        return gw_error_status(error);
    }
    expect_slots(shard, plan);
    measure(shard);
    for (uint32_t chunk = 0; chunk < shard->layout.chunk_count; chunk++)
        shard->chunks[chunk] = (chunk_order){plan->step, .next_slot = shard->first_slot};
    *out = shard;
    return GW_OK;
}

void gw_shard_destroy(gw_shard *shard) {
    if (!shard)
        return;
    gw_layout_free(&shard->layout);
    free(shard->expected);
    free(shard->chunks);
    free(shard->pending);
    free(shard);
}

const gw_layout *gw_shard_layout(const gw_shard *shard) {
    return &shard->layout;
}

gw_shard_size gw_shard_measure(const gw_shard *shard) {
    return shard->size;
}

bool gw_shard_find_worker(const gw_shard *shard, uint64_t process_id, uint32_t *worker) {
    for (*worker = 0; *worker < shard->slots; ++*worker)
        if (shard->expected[*worker].slot_count && shard->expected[*worker].sender == process_id)
            return true;
    return false;
}

static gw_status check_payload(const gw_chunk *chunk, const gw_contribution *offered,
                               gw_error *error) {
    gw_reader payload = offered->payload;
    if (offered->slot_count > 1 && gw_chunk_is_packed(chunk)) {
        bool is_whole = true;
        for (uint32_t i = 0; i < chunk->span_count && is_whole; i++)
            is_whole = gw_sum_skip_packed(&payload, chunk->spans[i].count);
        if (!is_whole || payload.remaining > 0)
            return gw_fail(error, GW_INVALID, "the partial sum of chunk %u is malformed",
                           offered->chunk);
        return GW_OK;
    }
    size_t bytes = offered->slot_count > 1 ? chunk->values * sizeof(float) : chunk->bytes;
    if (payload.remaining != bytes)
        return gw_fail(error, GW_INVALID, "chunk %u has %zu bytes instead of %zu", offered->chunk,
                       payload.remaining, bytes);
    return GW_OK;
}

static gw_status check(const gw_shard *shard, const gw_contribution *offered, gw_error *error) {
    const gw_layout *layout = &shard->layout;
    if (offered->job_id != shard->job_id || offered->generation != shard->generation)
        return gw_fail(error, GW_INVALID, "a new plan needs a new stream");
    if (!has_chunk(shard, offered->chunk))
        return gw_fail(error, GW_INVALID, "chunk %u is not this server's", offered->chunk);
    if (offered->slot >= shard->slots ||
        shard->expected[offered->slot].sender != shard->expected[offered->worker].sender)
        return gw_fail(error, GW_INVALID, "slot %u is not this worker's", offered->slot);
    if (offered->slot_count != shard->expected[offered->slot].slot_count)
        return gw_fail(error, GW_INVALID, "the plan sums %u slots from slot %u on, and not %u",
                       shard->expected[offered->slot].slot_count, offered->slot,
                       offered->slot_count);
    if (offered->codec != layout->chunks[offered->chunk].coding.codec)
        return gw_fail(error, GW_INVALID, "the plan's codec is %s, and chunk %u has another",
                       gw_codec_names[layout->chunks[offered->chunk].coding.codec], offered->chunk);
    GW_TRY(check_payload(&layout->chunks[offered->chunk], offered, error));
    if (offered->weight > GW_WEIGHT_LIMIT * offered->slot_count)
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
        order->next_slot = shard->expected[next->slot].next_slot;
        next->sum_slots = shard->expected[next->slot].sum_slots;
        next->first = next->slot == next->sum_slots.first;
        next->last = next->slot + next->slot_count == next->sum_slots.first + next->sum_slots.count;
        next->total_weight = order->total_weight + next->weight;
        order->total_weight = next->last ? 0 : next->total_weight;
        next->next = NULL;
        *end = next;
        end = &next->next;
    }
    if (order->next_slot == shard->slots)
        *order = (chunk_order){gw_round_after(shard->rounds, order->step),
                               .next_slot = shard->first_slot};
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
    offered->bytes = (uint32_t)offered->payload.remaining;
    shard->pending_bytes += offered->bytes;
    *outcome = (gw_offer_outcome){.due = take_due(shard, order)};
    return GW_OK;
}

bool gw_shard_added(gw_shard *shard, const gw_contribution *contribution) {
    bool was_full = shard->pending_bytes >= shard->hold_bytes;
    shard->pending[contribution->worker]--;
    shard->pending_bytes -= contribution->bytes;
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
