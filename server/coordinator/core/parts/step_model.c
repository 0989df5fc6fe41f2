#include "server/coordinator/core/parts/step_model.h"

#include <math.h>

/* Of a slot's computing, the forward pass and the first bucket come before anything can be sent. */
#define UNHIDDEN_SHARE 0.4

static double slot_seconds(const gw_worker_times *worker) {
    return fmax(fmax(worker->compute_s, worker->send_s), 1e-9);
}

static uint64_t deal_within(gw_step_model *model, double seconds) {
    uint64_t dealt = 0;
    for (gw_worker_times *each = model->workers; each < model->workers + model->worker_count;
         each++) {
        each->slots = (uint32_t)fmax(fmin(seconds / slot_seconds(each), model->slots), 1);
        dealt += each->slots;
    }
    return dealt;
}

/* Workers that tie may all get the last slot, which leaves the step's time as it is. */
void gw_step_model_deal(gw_step_model *model) {
    double too_short = 0, enough = INFINITY;
    for (uint32_t i = 0; i < model->worker_count; i++)
        enough = fmin(enough, (model->slots + 1) * slot_seconds(&model->workers[i]));
    for (int round = 0; round < 32; round++) {
        double seconds = (too_short + enough) / 2;
        *(deal_within(model, seconds) < model->slots ? &too_short : &enough) = seconds;
    }
    deal_within(model, enough);
}

/* A result needs every slot, so none leaves a server before the last turn of every worker. */
double gw_step_model_seconds(const gw_step_model *model) {
    double sent_s = 0, first_bytes_s = INFINITY, last_turn_s = 0;
    double results_s = model->server_send_s * model->worker_count;
    for (const gw_worker_times *each = model->workers; each < model->workers + model->worker_count;
         each++) {
        double all_s = each->slots * slot_seconds(each), lead_s = UNHIDDEN_SHARE * each->compute_s;
        sent_s = fmax(sent_s, all_s + UNHIDDEN_SHARE * fmin(each->compute_s, each->send_s));
        first_bytes_s = fmin(first_bytes_s, lead_s);
        last_turn_s = fmax(last_turn_s, all_s - slot_seconds(each) + lead_s);
        results_s = fmax(results_s, each->receive_s);
    }
    double earlier_share = fmax(1 - (double)model->worker_count / model->slots, 0);
    last_turn_s = fmax(last_turn_s, first_bytes_s + earlier_share * model->server_receive_s);
    return fmax(fmax(sent_s, first_bytes_s + model->server_receive_s), last_turn_s + results_s);
}
