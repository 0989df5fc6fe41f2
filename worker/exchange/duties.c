/* What only an elastic worker calls, on its own thread. */
#include "common/base/clock.h"
#include "worker/exchange/exchange_state.h"

gw_status gw_exchange_await_duty(gw_exchange *exchange, gw_duty *duty, gw_error *error) {
    gw_monitor_enter(&exchange->monitor);
    exchange->is_idle = true;
    exchange->progress++;
    while (exchange->verdict.status == GW_OK && !gw_tenure_next_duty(&exchange->tenure, duty)) {
        if (exchange->tenure.next_plan)
            gw_loop_post(exchange->loop, &exchange->pump);
        gw_exchange_wait(exchange, GW_NEVER);
    }
    exchange->is_idle = false;
    exchange->began_us = gw_now_us();
    exchange->exposed_before_seconds = exchange->meter.totals.exposed_seconds;
    gw_status status = gw_exchange_obstacle(exchange, error);
    gw_monitor_leave(&exchange->monitor);
    return status;
}

gw_status gw_exchange_check(gw_exchange *exchange, gw_error *error) {
    gw_monitor_enter(&exchange->monitor);
    gw_status status = gw_exchange_obstacle(exchange, error);
    gw_monitor_leave(&exchange->monitor);
    return status;
}

bool gw_exchange_was_called_off(gw_exchange *exchange, gw_status failure) {
    gw_monitor_enter(&exchange->monitor);
    bool was = failure == GW_UNREACHABLE && gw_tenure_is_called_off(&exchange->tenure);
    gw_monitor_leave(&exchange->monitor);
    return was;
}

uint64_t gw_exchange_last_step(gw_exchange *exchange) {
    gw_monitor_enter(&exchange->monitor);
    uint64_t step = exchange->tenure.step;
    gw_monitor_leave(&exchange->monitor);
    return step;
}

typedef struct answer {
    gw_exchange *exchange;
    const gw_findings *findings;
} answer;

static void send_answer(void *context) {
    gw_exchange *exchange = ((answer *)context)->exchange;
    Gw__Position position;
    gw_monitor_enter(&exchange->monitor);
    if (gw_tenure_answer(&exchange->tenure, ((answer *)context)->findings, &position))
        gw_session_send(exchange->session, GW_FROM_NODE(POSITION, position, &position));
    gw_monitor_leave(&exchange->monitor);
}

void gw_exchange_answer(gw_exchange *exchange, const gw_findings *findings) {
    gw_loop_call(exchange->loop, send_answer, &(answer){exchange, findings});
}

gw_commit_extras gw_exchange_extras(const gw_exchange *exchange) {
    const gw_participant *participant = &exchange->tenure.participant;
    return (gw_commit_extras){participant->outcome.loss,
                              participant->aux_loss,
                              participant->is_checkpoint,
                              exchange->committed_us,
                              (double)participant->compute_us / 1e6,
                              exchange->waited_seconds};
}
