#include "server/coordinator/core/parts/step_model.h"

#include <math.h>

/* Of a slot's computing, the forward pass and the first bucket come before anything can be sent. */
#define UNHIDDEN_SHARE 0.4

/* What each slot after the first adds to a worker's step. */
static double slot_seconds(const gw_step_model *model, const gw_worker_times *worker) {
    return fmax(fmax(worker->compute_s, model->sums ? 0 : worker->send_s), 1e-9);
}

static double last_turn_seconds(const gw_worker_times *worker) {
    return fmax(worker->compute_s, worker->send_s);
}

static uint64_t deal_within(gw_step_model *model, double seconds) {
    uint64_t dealt = 0;
    for (gw_worker_times *each = model->workers; each < model->workers + model->worker_count;
         each++) {
        each->slots = (uint32_t)fmax(
            fmin(1 + (seconds - last_turn_seconds(each)) / slot_seconds(model, each), model->slots),
            1);
        dealt += each->slots;
        uint32_t subtrees =
            each->slots == model->slots ? 1 : (uint32_t)__builtin_popcount(each->slots);
        each->gradients = !model->sums ? each->slots : each->gradients ? subtrees : 0;
    }
    return dealt;
}

/* Workers that tie may all get the last slot, which leaves the step's time as it is. */
void gw_step_model_deal(gw_step_model *model) {
    double too_short = 0, enough = INFINITY;
    for (uint32_t i = 0; i < model->worker_count; i++)
        enough = fmin(enough, model->slots * slot_seconds(model, &model->workers[i]) +
                                  last_turn_seconds(&model->workers[i]));
    for (int round = 0; round < 32; round++) {
        double seconds = (too_short + enough) / 2;
        *(deal_within(model, seconds) < model->slots ? &too_short : &enough) = seconds;
    }
    deal_within(model, enough);
}

/* The slots that a worker finishes before the one in which it begins to send. */
static uint32_t silent_slots(const gw_step_model *model, const gw_worker_times *worker) {
    if (!model->sums)
        return 0;
    return (worker->gradients > 1 ? 1U << ilogb(worker->slots) : worker->slots) - 1;
}

/* A result needs every slot, so none leaves a server before the last turn of every worker. */
double gw_step_model_seconds(const gw_step_model *model) {
    double sent_s = 0, first_bytes_s = INFINITY, last_turn_s = 0, results_s = 0;
    double gradients = 0, senders = 0;
    for (const gw_worker_times *each = model->workers; each < model->workers + model->worker_count;
         each++) {
        double lead_s = UNHIDDEN_SHARE * each->compute_s;
        double silent_s = silent_slots(model, each) * each->compute_s;
        double all_s = fmax((each->slots - 1) * each->compute_s + last_turn_seconds(each),
                            silent_s + each->gradients * each->send_s);
        sent_s = fmax(sent_s, all_s + UNHIDDEN_SHARE * fmin(each->compute_s, each->send_s));
        first_bytes_s = fmin(first_bytes_s, silent_s + lead_s);
        last_turn_s = fmax(last_turn_s, all_s - last_turn_seconds(each) + lead_s);
        results_s = fmax(results_s, each->receive_s);
        gradients += each->gradients;
        senders += each->gradients > 0;
    }
    results_s = fmax(results_s, senders * model->server_send_s);
    last_turn_s =
        fmax(last_turn_s, first_bytes_s + (gradients - senders) * model->server_receive_s);
    return fmax(fmax(sent_s, first_bytes_s + gradients * model->server_receive_s),
                last_turn_s + results_s);
}
