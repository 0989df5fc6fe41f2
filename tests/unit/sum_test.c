/* A sum over slots has the same bits however it is split among workers. */
#include <float.h>

#include "common/base/floats.h"
#include "common/base/random.h"
#include "common/sum/chunk_sum.h"
#include "common/sum/packing.h"
#include "common/sum/packing_kernels.h"
#include "tests/support/check.h"

enum {
    MOST_SLOTS = 19,
    TENSORS = 3,
    VALUES = 2600 + 3 + 256,
    ROOM = sizeof(float) * 2 * VALUES,
    SEED = 5
};

static uint64_t tensor_values[TENSORS] = {256, 3, 2600};

static uint64_t random_key, random_count;

static uint64_t draw(uint64_t below) {
    return gw_random(random_key, random_count++) % below;
}

typedef struct job {
    gw_codec codec;
    uint32_t slots;
    uint64_t weights[MOST_SLOTS];
    uint8_t payloads[MOST_SLOTS][ROOM];
} job;

typedef struct outcome {
    uint8_t bytes[ROOM];
    size_t size;
    bool is_finite;
    Gw__NonFinite origin;
} outcome;

/* One chunk of all tensors. Each slot has a worker of its own. */
static Gw__Plan plan_of(const job *given, uint64_t *summers) {
    static uint64_t workers[MOST_SLOTS];
    static uint32_t values = VALUES, server, bucket = 1;
    for (uint32_t slot = 0; slot < MOST_SLOTS; slot++)
        workers[slot] = 1 + slot;
    Gw__Plan plan = GW__PLAN__INIT;
    plan.step = plan.n_servers = plan.in_flight = 1;
    plan.codec = (Gw__Codec)given->codec;
    plan.slot_workers = workers;
    plan.n_slot_workers = given->slots;
    plan.slot_summers = summers;
    plan.n_slot_summers = summers ? given->slots : 0;
    plan.tensor_values = tensor_values;
    plan.n_tensor_values = TENSORS;
    plan.chunk_values = &values;
    plan.chunk_servers = &server;
    plan.bucket_chunks = &bucket;
    plan.n_chunk_values = plan.n_chunk_servers = plan.n_bucket_chunks = 1;
    return plan;
}

/* The wider the spread, the more the slots' and the blocks' scales differ. */
static void draw_values(float *values, int spread, bool has_extremes) {
    static const float extremes[] = {INFINITY, -INFINITY, NAN, FLT_MAX, -FLT_MAX, FLT_TRUE_MIN};
    float scale = 1;
    for (size_t i = 0; i < VALUES; i++) {
        if (i % 64 == 0 && draw(2))
            scale = draw(6) ? ldexpf(1, (int)draw(2 * (uint64_t)spread + 1) - spread) : 0;
        values[i] = scale * ((float)draw(1 << 24) / (1 << 23) - 1); /* so zeros have both signs */
        if (has_extremes && draw(VALUES) == 0)
            values[i] = extremes[draw(GW_COUNT(extremes))];
    }
}

static gw_run span_run(float *values, uint32_t tensor, uint32_t slot) {
    for (uint32_t later = TENSORS - 1; later > tensor; later--)
        values += tensor_values[later];
    return (gw_run){values, tensor_values[tensor], gw_rounding_key(SEED, 1, slot, tensor)};
}

static size_t encode(gw_codec codec, float *values, uint32_t slot, float weight, uint8_t *out) {
    size_t size = 0;
    for (uint32_t tensor = TENSORS; tensor-- > 0;) {
        gw_run run = span_run(values, tensor, slot);
        run.weight = gw_codec_folds_weight(codec) ? weight : 0;
        gw_codec_encode((gw_coding){codec}, &run, out + size);
        size += gw_codec_bytes((gw_coding){codec}, run.count);
    }
    return size;
}

static void draw_job(job *out, gw_codec codec) {
    static const int spreads[] = {0, 2, 12, 120};
    out->codec = codec;
    out->slots = 1 + (uint32_t)draw(MOST_SLOTS);
    int spread = spreads[draw(GW_COUNT(spreads))];
    bool has_extremes = draw(3) == 0;
    for (uint32_t slot = 0; slot < out->slots; slot++) {
        float values[VALUES];
        draw_values(values, spread, has_extremes);
        out->weights[slot] = draw(8) ? 1 + draw(draw(4) ? 3000 : GW_WEIGHT_LIMIT) : 0;
        encode(codec, values, slot, (float)out->weights[slot], out->payloads[slot]);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): this is the tree's definition. */
static float subtree_sum(float (*leaves)[VALUES], uint32_t count, size_t at) {
    uint32_t left = 1;
    while (2 * left < count)
        left *= 2;
    return count == 1
               ? leaves[0][at]
               : subtree_sum(leaves, left, at) + subtree_sum(leaves + left, count - left, at);
}

/* The mean as docs/protocol.md defines it, a value at a time. */
static size_t defined_mean(const job *given, uint8_t *out) {
    static float leaves[MOST_SLOTS][VALUES];
    float mean[VALUES];
    uint64_t total = 0;
    for (uint32_t slot = 0; slot < given->slots; slot++) {
        gw_piece piece = {given->payloads[slot], ROOM};
        gw_reader reader = gw_reader_of(&piece);
        for (uint32_t tensor = TENSORS; tensor-- > 0;) {
            gw_run run = span_run(leaves[slot], tensor, slot);
            gw_codec_decode((gw_coding){given->codec}, &reader, &run);
        }
        float factor = gw_codec_folds_weight(given->codec) ? 1 : (float)given->weights[slot];
        for (size_t i = 0; i < VALUES; i++)
            leaves[slot][i] = given->weights[slot] ? 0 + factor * leaves[slot][i] : 0;
        total += given->weights[slot];
    }
    for (size_t i = 0; i < VALUES; i++) {
        mean[i] = subtree_sum(leaves, given->slots, i) / (float)GW_MAX(total, 1);
        mean[i] = isnan(mean[i]) ? gw_bits_float(GW_F32_NAN) : mean[i];
    }
    return encode(given->codec, mean, GW_RESULT_SLOT, 0, out);
}

/* One place that adds: a server, or a summing worker. */
typedef struct adder {
    gw_shard *shard;
    gw_chunk_sum sum;
    float levels[GW_TREE_LEVEL_LIMIT][VALUES];
    uint8_t output[ROOM];
    gw_contribution deferred[MOST_SLOTS];
    gw_piece pieces[MOST_SLOTS][2];
    uint8_t payloads[MOST_SLOTS][ROOM];
    size_t deferred_count;
} adder;

static void open_adder(adder *place, const Gw__Plan *plan, uint64_t summer) {
    assert_ok(gw_shard_create(plan, (gw_shard_scope){.summer = summer}, 0, &place->shard, &error));
    bool is_in_place = plan->codec == GW__CODEC__CODEC_NONE;
    place->sum = (gw_chunk_sum){.output = is_in_place ? (uint8_t *)place->levels[0] : place->output,
                                .is_partial = summer != 0};
    for (uint32_t level = 0; level < gw_shard_measure(place->shard).levels; level++)
        place->sum.levels[level] = place->levels[level];
}

/* The payload arrives in two pieces, as from a network. It may be deferred to a later pass. */
static gw_contribution add(adder *place, uint64_t sender, const Gw__Contribution *header,
                           gw_piece payload) {
    size_t index = place->deferred_count++, cut = draw(payload.size);
    const uint8_t *bytes = memcpy(place->payloads[index], payload.bytes, payload.size);
    place->pieces[index][0] = (gw_piece){bytes, cut};
    place->pieces[index][1] = (gw_piece){bytes + cut, payload.size - cut};
    uint32_t worker;
    assert_true(gw_shard_find_worker(place->shard, sender, &worker));
    gw_contribution *given = &place->deferred[index];
    *given = gw_contribution_of(header, (gw_reader){place->pieces[index], 0, payload.size}, worker);
    gw_offer_outcome offered;
    assert_ok(gw_shard_offer(place->shard, given, &offered, &error));
    assert_ptr_equal(offered.due, given);
    gw_shard_added(place->shard, given);
    if (index > 0)
        given[-1].next = given;
    if (given->last || draw(3) == 0) {
        gw_chunk_sum_add(&place->sum, gw_shard_layout(place->shard), SEED, place->deferred, given);
        place->deferred_count = 0;
    }
    return *given;
}

/* Without `summers`, every slot goes to the server alone. Returns the bytes that reach it. */
static size_t run(const job *given, uint64_t *summers, outcome *out) {
    static adder server, hosts[MOST_SLOTS + 1];
    Gw__Plan plan = plan_of(given, summers);
    size_t sent_bytes = 0;
    open_adder(&server, &plan, 0);
    for (uint32_t slot = 0; slot < given->slots; slot++) {
        Gw__Contribution header = GW__CONTRIBUTION__INIT;
        header.step = 1;
        header.slot = slot;
        header.codec = plan.codec;
        header.weight = given->weights[slot];
        header.is_weighted = gw_codec_folds_weight(given->codec);
        gw_piece payload = {given->payloads[slot], gw_shard_layout(server.shard)->chunks[0].bytes};
        uint64_t sender = summers ? summers[slot] : plan.slot_workers[slot];
        if (summers) {
            adder *host = &hosts[sender];
            if (!host->shard)
                open_adder(host, &plan, sender);
            gw_contribution added = add(host, plan.slot_workers[slot], &header, payload);
            if (!added.last)
                continue;
            header.slot = added.sum_slots.first;
            header.slot_count = added.sum_slots.count;
            header.weight = added.total_weight;
            header.non_finite = host->sum.is_finite ? NULL : &host->sum.origin;
            payload = (gw_piece){host->sum.output, host->sum.output_bytes};
        }
        add(&server, sender, &header, payload);
        sent_bytes += payload.size;
    }
    *out = (outcome){{0}, server.sum.output_bytes, server.sum.is_finite, server.sum.origin};
    memcpy(out->bytes, server.sum.output, out->size);
    gw_shard_destroy(server.shard);
    for (size_t i = 0; i < GW_COUNT(hosts); i++) {
        gw_shard_destroy(hosts[i].shard);
        hosts[i].shard = NULL;
    }
    return sent_bytes;
}

static void check_splits(const job *given, const outcome *apart) {
    for (int split = 0; split < 6; split++) {
        uint64_t summers[MOST_SLOTS], hosts = 1 + draw(4), stickiness = 1 + draw(8);
        for (uint32_t slot = 0; slot < given->slots; slot++)
            summers[slot] = slot > 0 && draw(stickiness) ? summers[slot - 1] : 1 + draw(hosts);
        outcome grouped;
        run(given, summers, &grouped);
        assert_memory_equal(grouped.bytes, apart->bytes, apart->size);
        assert_int_equal(grouped.is_finite, apart->is_finite);
        if (!apart->is_finite) {
            assert_int_equal(grouped.origin.slot, apart->origin.slot);
            assert_int_equal(grouped.origin.tensor, apart->origin.tensor);
        }
    }
}

TEST(any_split_of_the_tree_gives_the_defined_bits) {
    static job given;
    uint32_t non_finite = 0, seeds = 600;
    for (random_key = 1; random_key <= seeds; random_key++) {
        random_count = 0;
        draw_job(&given, (gw_codec)(random_key % GW_CODEC_TOPK));
        uint8_t expected[ROOM];
        outcome apart;
        run(&given, NULL, &apart);
        assert_int_equal(apart.size, defined_mean(&given, expected));
        if (memcmp(apart.bytes, expected, apart.size) != 0)
            FAIL("the mean of seed %u is not the defined one", (unsigned)random_key);
        check_splits(&given, &apart);
        non_finite += !apart.is_finite;
    }
    assert_in_range(non_finite, seeds / 10, seeds * 2 / 3);
}

TEST(a_sum_of_eight_like_slots_is_not_much_larger_than_one) {
    static job given = {GW_CODEC_INT8, 8};
    uint64_t summers[8];
    size_t slot_bytes = 0;
    for (uint32_t slot = 0; slot < given.slots; slot++) {
        float values[VALUES];
        draw_values(values, 0, false);
        given.weights[slot] = 768;
        slot_bytes = encode(given.codec, values, slot, 768, given.payloads[slot]);
        summers[slot] = 1;
    }
    outcome mean;
    assert_in_range(run(&given, summers, &mean), slot_bytes, slot_bytes * 3 / 2);
}

/* The integers 1, -2, 3 and so on times 2^-3 need 5 bits. A lane has every eighth of them. */
TEST(a_packed_sum_has_the_documented_bytes) {
    float values[10];
    for (int i = 0; i < 10; i++)
        values[i] = (float)(i % 2 ? -i - 1 : i + 1) / 8;
    uint32_t lanes[8] = {1 | 9 << 5, 30 | 22 << 5, 3, 28, 5, 26, 7, 24};
    uint8_t packed[ROOM], header[] = {5, 127 - 3, 127, 127, 127};
    assert_int_equal(gw_sum_pack(values, 10, packed), sizeof header + sizeof lanes);
    assert_memory_equal(packed, header, sizeof header);
    assert_memory_equal(packed + sizeof header, lanes, sizeof lanes);
}

TEST(every_instruction_set_packs_and_adds_every_width_without_loss) {
    for (random_key = 0; random_key < 300; random_key++) {
        float values[GW_BLOCK_VALUES], sum[GW_BLOCK_VALUES];
        uint8_t body[sizeof values], first_body[sizeof values];
        int64_t limit = (int64_t)1 << random_key % 28;
        int exponent = (int)draw(260) - 150;
        for (size_t i = 0; i < GW_BLOCK_VALUES; i++)
            values[i] =
                0 + ldexpf((float)((int64_t)draw(2 * (uint64_t)limit - 1) - limit + 1), exponent);
        for (gw_isa isa = GW_ISA_PORTABLE; isa <= gw_isa_best(); isa++) {
            const gw_packing_kernels *kernels = GW_ISA_SELECT(gw_packing_kernels, isa);
            gw_packed_header header = kernels->pack(values, 32, body);
            size_t bytes = gw_packed_body_bytes(header.width, 32);
            assert_memory_equal(isa ? first_body : memcpy(first_body, body, bytes), body, bytes);
            kernels->add(header, body, 32, sum, &(gw_term){1, 1, true});
            assert_memory_equal(sum, values, sizeof values);
        }
    }
}

TEST(a_malformed_partial_sum_is_refused) {
    static job given = {GW_CODEC_INT8, 2};
    Gw__Plan plan = plan_of(&given, (uint64_t[]){1, 1});
    gw_shard *shard;
    assert_ok(gw_shard_create(&plan, (gw_shard_scope){0}, 0, &shard, &error));
    uint8_t blocks[13 * 5 + 1] = {0}; /* 13 blocks of zeros, which have only their headers */
    const struct {
        size_t size;
        uint32_t slots, width;
        const char *reason;
    } cases[] = {{64, 2, 0, "malformed"},
                 {66, 2, 0, "malformed"},
                 {65, 2, 1, "malformed"},
                 {65, 2, 200, "malformed"},
                 {65, 1, 0, "sums 2 slots"},
                 {65, 3, 0, "sums 2 slots"},
                 {65, 2, 0}};
    for (size_t i = 0; i < GW_COUNT(cases); i++) {
        blocks[0] = (uint8_t)cases[i].width;
        gw_piece piece = {blocks, cases[i].size};
        gw_contribution offered = {.step = 1,
                                   .codec = GW_CODEC_INT8,
                                   .payload = gw_reader_of(&piece),
                                   .slot_count = cases[i].slots};
        gw_offer_outcome outcome;
        if (cases[i].reason)
            assert_fails(gw_shard_offer(shard, &offered, &outcome, &error), GW_INVALID,
                         cases[i].reason);
        else
            assert_ok(gw_shard_offer(shard, &offered, &outcome, &error));
    }
    gw_shard_destroy(shard);
}
