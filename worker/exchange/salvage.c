#include "worker/exchange/salvage.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/exchange/links.h"

static bool has_work(gw_exchange *exchange) {
    gw_monitor_enter(&exchange->monitor);
    bool has = exchange->verdict.status == GW_OK && gw_plan_state_is_called_off(&exchange->plan) &&
               gw_participant_has_unsalvaged(&exchange->plan.participant);
    gw_monitor_leave(&exchange->monitor);
    return has;
}

/* Returns false once no chunk is left. */
static bool encode_next(gw_exchange *exchange, gw_run *runs) {
    const gw_chunk *chunk;
    gw_monitor_enter(&exchange->monitor);
    exchange->progress++;
    uint8_t *place = gw_participant_take_unkept(&exchange->plan.participant, &chunk, runs);
    gw_monitor_leave(&exchange->monitor);
    gw_staging *staging = exchange->caller.staging;
    if (place)
        staging->encode(staging, chunk->bucket, chunk->coding, runs, chunk->span_count, place);
    return place != NULL;
}

/* After a failure the slots are computed again. A device's fault then shows in that step. */
void gw_exchange_salvage(gw_exchange *exchange) {
    while (has_work(exchange) && !gw_server_links_are_quiet(exchange)) {
        gw_monitor_enter(&exchange->monitor);
        gw_exchange_wait(exchange, gw_now_ms() + 1);
        gw_monitor_leave(&exchange->monitor);
    }
    gw_participant *participant = &exchange->plan.participant;
    gw_error unused;
    gw_run *runs;
    if (!has_work(exchange) || GW_NEW(runs, participant->layout.most_chunk_spans, &unused))
        return;
    while (encode_next(exchange, runs)) {
    }
    free(runs);
    if (exchange->caller.staging->encoded(exchange->caller.staging, &unused) != GW_OK)
        return;
    gw_monitor_enter(&exchange->monitor);
    gw_participant_salvaged(participant);
    gw_monitor_leave(&exchange->monitor);
}
