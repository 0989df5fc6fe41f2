/* A server's Plan and Exchange's contributions, into shard.h and chunk_sum.h. */
#include <stdlib.h>

#include "common/sum/chunk_sum.h"
#include "common/sum/packing.h"
#include "tests/fuzz/small_plan.h"

enum {
    CHUNK_LIMIT = 256, /* more than a move has bytes for */
    HOLD_BYTES = 2048
};

typedef struct arrival {
    gw_contribution contribution; /* first, so that the shard's lists lead back here */
    gw_piece payload;
} arrival;

static struct world {
    gw_shard *shard;
    Gw__Plan *plan;
    struct tally {
        gw_chunk_sum sum;
        uint64_t step, weight;
        uint32_t slots;
    } tallies[CHUNK_LIMIT];
} world;

static void drop(gw_contribution *done) {
    free((void *)((arrival *)done)->payload.bytes);
    free(done);
}

static void release(uint8_t who, gw_piece changes) {
    gw_contribution *early = world.shard ? gw_shard_abandon(world.shard) : NULL;
    for (gw_contribution *next; early; early = next) {
        next = early->next;
        drop(early);
    }
    for (size_t i = 0; world.plan && i < world.plan->n_chunk_values; i++) {
        gw_chunk_sum *sum = &world.tallies[i].sum;
        if (sum->output != (uint8_t *)sum->levels[0])
            free(sum->output);
        for (size_t level = 0; level < GW_TREE_LEVEL_LIMIT; level++)
            free(sum->levels[level]);
    }
    gw_shard_destroy(world.shard);
    gw_wire_free(world.plan);
    world = (struct world){0};
}

/* With 128, the first worker sums all slots. */
static void plan(uint8_t variant, gw_piece changes) {
    Gw__Plan honest = small_plan(variant);
    uint64_t summers[] = {honest.slot_workers[0], honest.slot_workers[0], honest.slot_workers[0]};
    honest.slot_summers = summers;
    honest.n_slot_summers = variant & 128 ? GW_MIN(honest.n_slot_workers, GW_COUNT(summers)) : 0;
    const Gw__Plan *told = changed_plan(honest, variant, changes);
    gw_error error = {0};
    release(0, changes);
    if (!told ||
        !is_accepted(gw_shard_create(told, (gw_shard_scope){0}, HOLD_BYTES, &world.shard, &error),
                     &error))
        return;
    world.plan = gw_wire_copy(&told->base, &error);
    GW_ASSERT(world.plan);
    const gw_layout *layout = gw_shard_layout(world.shard);
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        world.tallies[i] = (struct tally){.step = told->step};
        gw_chunk_sum *sum = &world.tallies[i].sum;
        for (uint32_t level = 0; level < gw_shard_measure(world.shard).levels; level++)
            sum->levels[level] = malloc(layout->chunks[i].values * sizeof(float));
        sum->output = layout->codec == GW_CODEC_NONE ? (void *)sum->levels[0]
                                                     : malloc(layout->chunks[i].result_bytes);
    }
}

/* Every slot is added once, in order, and only then does the next step begin. */
static void add(gw_contribution *due) {
    struct tally *tally = &world.tallies[due->chunk];
    tally->weight += due->weight;
    GW_ASSERT(due->step == tally->step && due->slot == tally->slots);
    tally->slots += due->slot_count;
    GW_ASSERT(due->first == (due->slot == 0) && due->total_weight == tally->weight);
    GW_ASSERT(due->last == (tally->slots == world.plan->n_slot_workers));
    gw_chunk_sum_add(&tally->sum, gw_shard_layout(world.shard), world.plan->seed, due, due);
    gw_shard_added(world.shard, due);
    REACHED("a second step's mean", due->last && due->step == 2);
    REACHED("a packed partial sum", due->slot_count > 1 && due->codec == GW_CODEC_INT8);
    REACHED("a sum that is not finite", !tally->sum.is_finite);
    if (due->last)
        *tally = (struct tally){tally->sum, tally->step + 1};
    drop(due);
}

static void offer(const Gw__Contribution *header, gw_reader payload, uint32_t worker) {
    arrival *arrived = malloc(sizeof *arrived);
    uint8_t *bytes = malloc(GW_MAX(payload.remaining, 1));
    arrived->payload = (gw_piece){bytes, payload.remaining};
    gw_reader_take(&payload, bytes, payload.remaining);
    arrived->contribution = gw_contribution_of(header, gw_reader_of(&arrived->payload), worker);
    gw_offer_outcome outcome;
    gw_error error = {0};
    is_accepted(gw_shard_offer(world.shard, &arrived->contribution, &outcome, &error), &error);
    REACHED("a contribution that is early", !outcome.ignored && !outcome.due);
    if (outcome.ignored)
        drop(&arrived->contribution);
    for (gw_contribution *due = outcome.due, *next; due; due = next) {
        next = due->next;
        add(due);
    }
}

static ProtobufCBinaryData pack_sum(const gw_chunk *chunk, uint32_t factor, uint8_t *out) {
    static float values[2048];
    size_t size = 0;
    for (size_t i = 0; i < GW_COUNT(values); i++)
        values[i] = (float)(i * factor);
    for (uint32_t i = 0; i < chunk->span_count && chunk->values <= GW_COUNT(values) && i < 8; i++)
        size += gw_sum_pack(values, chunk->spans[i].count, out + size);
    return (ProtobufCBinaryData){size, out};
}

/* Two bits of `who` each are the slot, the chunk and the values. With 64 it has no payload. */
static void contribute(uint8_t who, gw_piece changes) {
    if (!world.shard)
        return;
    const gw_layout *layout = gw_shard_layout(world.shard);
    Gw__Contribution honest = GW__CONTRIBUTION__INIT;
    honest.job_id = world.plan->job_id;
    honest.generation = world.plan->generation;
    honest.slot = who % 4U % (uint32_t)world.plan->n_slot_workers;
    honest.chunk = who / 4U % 4 % layout->chunk_count;
    honest.step = world.tallies[honest.chunk].step;
    honest.codec = world.plan->codec;
    honest.process_id = world.plan->slot_workers[honest.slot];
    honest.weight = 8;
    honest.payload = some_payload(who / 16, who & 64 ? 0 : layout->chunks[honest.chunk].bytes);
    static uint8_t packed[1 << 16];
    if (world.plan->n_slot_summers) {
        honest.slot_count = (uint32_t)world.plan->n_slot_workers;
        honest.payload = pack_sum(&layout->chunks[honest.chunk], who / 16, packed);
    }
    gw_reader payload;
    uint32_t worker;
    const Gw__Contribution *header =
        decoded(changed_bytes(&honest, changes), &gw__contribution__descriptor, &payload);
    if (header && gw_shard_find_worker(world.shard, header->process_id, &worker) &&
        gw_shard_has_room_for(world.shard, worker))
        offer(header, payload, worker);
}

const move moves[] = {
    {plan, &gw__plan__descriptor}, {contribute, &gw__contribution__descriptor}, {release}};
const size_t move_count = GW_COUNT(moves);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    play_script(bytes, size, NULL);
    release(0, (gw_piece){0});
    return 0;
}
