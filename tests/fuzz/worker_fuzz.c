/* What a coordinator and the servers say to a worker, into tenure.h. The moves that are the
 * worker's own follow the exchange's driver. */
#include <stdlib.h>

#include "common/base/random.h"
#include "common/wire/digest.h"
#include "tests/fuzz/small_plan.h"
#include "worker/exchange/tenure.h"

enum {
    TENSORS = 3
};

static float first[300], last[700];
static float *const gradients[TENSORS] = {first, NULL, last};

static struct world {
    gw_tenure tenure;
    gw_staging *staging;
    uint64_t generation;
    bool has_failed;
} world;

static gw_participant *const participant = &world.tenure.participant;

/* The driver gives the job up after a plan that it cannot adopt. */
static void adopt_if_due(void) {
    gw_tenure *tenure = &world.tenure;
    if (!tenure->next_plan || tenure->is_stepping || tenure->order)
        return;
    Gw__Plan *plan;
    gw_error error;
    bool is_second = participant->kept;
    world.has_failed = gw_tenure_adopt(tenure, world.staging, &plan, &error) != GW_OK ||
                       plan->n_tensor_values != TENSORS ||
                       memcmp(plan->tensor_values, small_plan(0).tensor_values, TENSORS * 8UL) != 0;
    tenure->is_plan_live &= !world.has_failed;
    REACHED("a step that goes on under another plan",
            is_second && !world.has_failed && participant->stage != GW_STAGE_BETWEEN_STEPS);
    gw_wire_free(plan);
}

static void tell(const Gw__CoordinatorMessage *message) {
    gw_error error;
    if (!message || world.has_failed)
        return;
    if (gw_tenure_told(&world.tenure, message, &error) != GW_OK)
        assert_is_text(error.message);
    adopt_if_due();
}

static void say(uint8_t who, gw_piece changes) {
    tell(decoded(changes, &gw__coordinator_message__descriptor, NULL));
}

static void plan(uint8_t variant, gw_piece changes) {
    Gw__Plan honest = small_plan(world.tenure.is_fixed ? variant | 8 : variant);
    honest.generation = ++world.generation;
    honest.step = world.tenure.step + 1;
    honest.chain = world.tenure.chain;
    Gw__Plan *told = (Gw__Plan *)changed_plan(honest, variant, changes);
    tell(told ? GW_TO_NODE(PLAN, plan, told) : NULL);
}

static void order(uint8_t kind, gw_piece changes) {
    Gw__Order honest = {PROTOBUF_C_MESSAGE_INIT(&gw__order__descriptor), JOB, ++world.generation,
                        (Gw__OrderKind)(kind % 8)};
    Gw__Order *told = changed(&honest, changes);
    tell(told ? GW_TO_NODE(ORDER, order, told) : NULL);
}

static void commit(uint8_t who, gw_piece changes) {
    const Gw__Report held = world.tenure.held;
    Gw__Commit honest = {PROTOBUF_C_MESSAGE_INIT(&gw__commit__descriptor), JOB, held.generation,
                         held.step, gw_random(world.tenure.chain, held.digest)};
    Gw__Commit *told = changed(&honest, changes);
    uint64_t before = world.tenure.step;
    tell(told ? GW_TO_NODE(COMMIT, commit, told) : NULL);
    /* Only a step that it has reported is ever applied. */
    GW_ASSERT(world.tenure.step == before || (held.step && world.tenure.step == held.step));
    REACHED("a rank's second commit", world.tenure.is_fixed && world.tenure.step == 2);
    REACHED("a trainer's second commit", !world.tenure.is_fixed && world.tenure.step == 2);
}

static void cut_off(uint8_t who, gw_piece changes) {
    gw_tenure_cut_off(&world.tenure);
}

/* The caller does its next duty, as far as it can without waiting. */
static void work(uint8_t step, gw_piece changes) {
    gw_tenure *tenure = &world.tenure;
    gw_duty duty = {0};
    gw_error error;
    Gw__Position answer;
    if (world.has_failed || (tenure->is_stepping && !gw_tenure_is_called_off(tenure)))
        return;
    if (tenure->is_fixed && participant->kept && !gw_participant_next(participant, &error))
        duty.step = &participant->step;
    if (!tenure->is_fixed && !gw_tenure_next_duty(tenure, &duty))
        adopt_if_due();
    if (duty.order && gw_tenure_answer(tenure, &(gw_findings){step}, &answer))
        changed(&answer, (gw_piece){0});
    for (uint32_t turn = 0; duty.step && turn < duty.step->slot_count; turn++) {
        GW_ASSERT(gw_participant_begin(participant, duty.step->slots[turn], 8, &error) == GW_OK);
        for (size_t i = TENSORS; i-- > 0;)
            GW_ASSERT(gw_participant_push(participant, i, gradients[i], NULL, &error) == GW_OK);
        GW_ASSERT(gw_participant_flush(participant, NULL, &error) == GW_OK);
    }
    GW_ASSERT(!duty.step || gw_participant_ask_commit(participant, &error) == GW_OK);
}

/* One chunk leaves for each server. */
static void send_chunks(uint8_t who, gw_piece changes) {
    const gw_layout *layout = &participant->layout;
    for (uint32_t server = 0; world.tenure.is_plan_live && server < layout->server_count;
         server++) {
        gw_consignment next;
        Gw__Contribution header;
        gw_run runs[TENSORS];
        bool is_encoded;
        if (!gw_participant_take(participant, server, &next, &header, runs))
            continue;
        const gw_chunk *chunk = &layout->chunks[next.chunk];
        uint8_t *kept = gw_participant_place_for(participant, next.chunk, &is_encoded);
        uint8_t *place = kept ? kept : malloc(chunk->bytes);
        if (!is_encoded)
            world.staging->encode(world.staging, chunk->bucket, chunk->coding, runs,
                                  chunk->span_count, place);
        free(kept ? NULL : place);
        gw_participant_sent(participant, header.step, &next);
    }
}

static void store(const Gw__Result *told, gw_reader payload) {
    const gw_chunk *chunk = &participant->layout.chunks[told->chunk];
    gw_run runs[TENSORS];
    for (uint32_t i = 0; i < chunk->span_count; i++)
        runs[i] = gw_span_run(&chunk->spans[i],
                              gradients[chunk->spans[i].tensor] + chunk->spans[i].offset, 0);
    uint64_t digest = gw_digest(payload, told->chunk);
    world.staging->decode(world.staging, chunk->result_coding, &payload, runs, chunk->span_count);
    gw_participant_stored(participant, told, digest);
}

/* Two bits of `who` each are the chunk and the values. With 64 it has no payload. */
static void result(uint8_t who, gw_piece changes) {
    if (!world.tenure.is_plan_live)
        return;
    const gw_layout *layout = &participant->layout;
    const gw_chunk *chunk = &layout->chunks[who % 4U % layout->chunk_count];
    Gw__Result honest = {PROTOBUF_C_MESSAGE_INIT(&gw__result__descriptor),
                         JOB,
                         participant->generation,
                         participant->step.number,
                         (uint32_t)(chunk - layout->chunks),
                         (Gw__Codec)chunk->result_coding.codec,
                         .payload = some_payload(who / 4, who & 64 ? 0 : chunk->result_bytes)};
    gw_reader payload;
    gw_error error = {GW_INVALID, "it is malformed"};
    bool is_wanted = false;
    const Gw__Result *told =
        decoded(changed_bytes(&honest, changes), &gw__result__descriptor, &payload);
    gw_vigil_heard(&world.tenure.vigil, chunk->server);
    if (!told || gw_participant_check_result(participant, chunk->server, told, payload.remaining,
                                             &is_wanted, &error))
        gw_vigil_ended(&world.tenure.vigil, chunk->server, error.message);
    if (is_wanted)
        store(told, payload);
}

static void tick(uint8_t seconds, gw_piece changes) {
    gw_vigil_tick(&world.tenure.vigil, seconds * 1000L, 5000);
    Gw__Heartbeat heartbeat = GW__HEARTBEAT__INIT;
    gw_tenure_fill_heartbeat(&world.tenure, &heartbeat);
    assert_is_all_text(changed(&heartbeat, (gw_piece){0}));
    Gw__Position position = gw_tenure_position(&world.tenure);
    changed(&position, (gw_piece){0});
}

/* An odd one is a fixed rank. */
static void begin(uint8_t who, gw_piece changes) {
    gw_tenure_free(&world.tenure);
    world = (struct world){0};
    world.staging = &gw_host_staging;
    gw_tenure_init(&world.tenure, who % 2 ? 0 : JOB, WORKER);
    memset(first, 0, sizeof first);
    memset(last, 0, sizeof last);
}

const move moves[] = {{begin},
                      {say, &gw__coordinator_message__descriptor},
                      {plan, &gw__plan__descriptor},
                      {order, &gw__order__descriptor},
                      {commit, &gw__commit__descriptor},
                      {result, &gw__result__descriptor},
                      {cut_off},
                      {work},
                      {send_chunks},
                      {tick}};
const size_t move_count = GW_COUNT(moves);

static void report_if_due(void) {
    Gw__Report report;
    if (gw_tenure_take_report(&world.tenure, &report))
        changed(&report, (gw_piece){0});
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    begin(0, (gw_piece){0});
    play_script(bytes, size, report_if_due);
    begin(0, (gw_piece){0});
    return 0;
}
