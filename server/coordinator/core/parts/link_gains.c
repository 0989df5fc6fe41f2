#include "server/coordinator/core/parts/link_gains.h"

#include <math.h>
#include <stdlib.h>

#include "server/coordinator/core/parts/host_groups.h"

/* Of two workers that differ by less, none is left out without the other. */
#define TELLING_RATIO 1.1

static void add_link(gw_step_model *model, gw_link *link, double send_s, double receive_s,
                     const gw_plan *plan) {
    const gw_member *member = &link->node->member;
    if (link->is_server) {
        model->server_receive_s = fmax(model->server_receive_s, receive_s / plan->sent_gradients);
        model->server_send_s = fmax(model->server_send_s, send_s / plan->sender_count);
    } else {
        model->workers[model->worker_count++] =
            (gw_worker_times){link->compute_s,
                              send_s / GW_MAX(member->sent_gradients, 1),
                              receive_s,
                              member->slot_count,
                              member->sent_gradients,
                              link};
    }
}

/* A server that has no shard now would get every slot, and send to every worker. */
static double seconds_for_share(const gw_link_gains *gains, const gw_link *link, gw_direction way,
                                double share) {
    const gw_plan *plan = gains->plan;
    if (link->share > 0)
        return gw_link_seconds(link, way) * share / link->share;
    double gradients = way == GW_SENDING ? plan->sender_count : plan->sent_gradients;
    return link->rates[way] > 0 ? gradients * share * gains->slot_bytes / link->rates[way] : 0;
}

/* `shares` and `best` may be NULL, for those of the present. */
static gw_step_model fill_model(const gw_link_gains *gains, const double *shares,
                                double (*best)[GW_DIRECTIONS]) {
    const gw_link_rates *rates = gains->rates;
    gw_step_model model = {gains->workers, .slots = gains->plan->spec->slots,
                           .sums = gw_host_groups_are_used(gains->plan)};
    GW_EACH_LINK (rates, link) {
        double seconds[GW_DIRECTIONS];
        for (gw_direction way = 0; way < GW_DIRECTIONS; way++) {
            seconds[way] = gw_link_seconds(link, way);
            if (best && link->is_slow && best[link->is_server][way] > link->rates[way])
                seconds[way] = link->bytes[way] / best[link->is_server][way];
            if (shares && link->is_server)
                seconds[way] = seconds_for_share(gains, link, way, shares[link - rates->links]);
        }
        add_link(&model, link, seconds[GW_SENDING], seconds[GW_RECEIVING], gains->plan);
    }
    return model;
}

/* What the model does not explain of a step, such as the optimizer, stays under any plan. */
static double unexplained_s(const gw_link_gains *gains) {
    gw_step_model present = fill_model(gains, NULL, NULL);
    return fmax(gains->step_s - gw_step_model_seconds(&present), 1e-6);
}

static double seconds_when_dealt(gw_step_model *model) {
    gw_step_model_deal(model);
    return gw_step_model_seconds(model);
}

double gw_gain_if_mended(const gw_link_gains *gains, double best[2][GW_DIRECTIONS]) {
    double rest_s = unexplained_s(gains);
    gw_step_model mended = fill_model(gains, NULL, best);
    return gains->step_s / (rest_s + gw_step_model_seconds(&mended));
}

double gw_seconds_as_weighed(const gw_link_gains *gains) {
    double shares[GW_SERVER_LIMIT], rest_s = unexplained_s(gains);
    gw_flow_share_out(gains->plan, shares);
    gw_step_model model = fill_model(gains, shares, NULL);
    return rest_s + seconds_when_dealt(&model);
}

static double own_seconds(const gw_worker_times *worker) {
    return fmax(worker->compute_s, fmax(worker->send_s, worker->receive_s));
}

static bool may_go(const gw_worker_times *worker) {
    return worker->link->is_slow ||
           (worker->link->node->member.is_slow && worker->compute_s >= own_seconds(worker));
}

/* Those that may go come last, and the slowest last of all. */
static int compare_workers(const void *left, const void *right) {
    const gw_worker_times *a = left, *b = right;
    if (may_go(a) != may_go(b))
        return may_go(a) ? 1 : -1;
    if (own_seconds(a) != own_seconds(b))
        return own_seconds(a) > own_seconds(b) ? 1 : -1;
    return (a->link > b->link) - (a->link < b->link);
}

double gw_gain_without_slow_workers(const gw_link_gains *gains, uint32_t *kept) {
    double shares[GW_SERVER_LIMIT], rest_s = unexplained_s(gains);
    gw_flow_share_out(gains->plan, shares);
    gw_step_model model = fill_model(gains, shares, NULL);
    qsort(model.workers, model.worker_count, sizeof *model.workers, compare_workers);
    double with_all_s = seconds_when_dealt(&model), best_s = with_all_s;
    uint32_t least = gw_spec_least_workers(gains->plan->spec);
    *kept = model.worker_count;
    while (model.worker_count > least && may_go(&model.workers[model.worker_count - 1])) {
        const gw_worker_times *gone = &model.workers[--model.worker_count], *next = gone - 1;
        if (may_go(next) && own_seconds(gone) < TELLING_RATIO * own_seconds(next))
            continue;
        double seconds = seconds_when_dealt(&model);
        *kept = seconds < best_s ? model.worker_count : *kept;
        best_s = fmin(best_s, seconds);
    }
    return (rest_s + with_all_s) / (rest_s + best_s);
}
