#include "server/coordinator/core/parts/advice.h"

enum {
    STEPS_BEFORE_ADVICE = 8
};

#define NEW_SHARE 0.125 /* of the latest step, in the running means */
#define NOTABLE_SHARE 0.25

void gw_advice_reset(gw_advice *advice) {
    *advice = (gw_advice){0};
}

/* Once the slowest worker has computed, the rest of a step is the network's and the optimizer's
 * time. A plan's first step, and a step that follows a validation, say nothing about that. */
void gw_advice_measure(gw_advice *advice, const gw_plan *plan, const gw_progress *progress,
                       bool is_first_of_plan, int64_t step_ms) {
    const Gw__Metrics *metrics = &progress->metrics;
    const gw_node *slowest = plan->slot_members[0];
    GW_EACH_MEMBER (plan->members, node)
        if (node->member.slot_count > 0 && node->member.compute_us > slowest->member.compute_us)
            slowest = node;
    if (slowest->process_id != advice->slowest_id)
        gw_format(advice->slowest, sizeof advice->slowest, "%s", slowest->label);
    advice->slowest_id = slowest->process_id;
    advice->slowest_s = (double)slowest->member.compute_us / 1e6;
    uint64_t validated_step = progress->validation.step;
    if (is_first_of_plan || (validated_step && validated_step + 1 == progress->replica->step))
        return;
    double step_s = (double)step_ms / 1e3, share = advice->steps ? NEW_SHARE : 1;
    double local_s = advice->slowest_s + metrics->optimizer_seconds + metrics->checkpoint_seconds;
    advice->step_s += share * (step_s - advice->step_s);
    advice->network_s += share * (step_s - local_s - advice->network_s);
    advice->data_s += share * (metrics->data_seconds - advice->data_s);
    advice->steps++;
}

/* Each server takes in its share of every slot, and each worker sends only its own slots. */
static void advise_on_network(const gw_flow_fit *flow, char *out, size_t size) {
    const gw_plan *plan = flow->plan;
    if (plan->server_count < plan->worker_count)
        gw_format(out, size,
                  "the servers' links are the limit, if they are like the workers': each carries "
                  "%.1f times as much. Add servers, up to %u",
                  (double)plan->worker_count / plan->server_count, plan->worker_count);
    else if (plan->spec->coding.codec < GW_CODEC_INT8)
        gw_format(out, size, "the workers' links are the limit: exchange.codec int8 sends less");
    else if (plan->spec->slots > plan->worker_count)
        gw_format(out, size,
                  "the workers' links are the limit: each slot sends a whole gradient, so add "
                  "workers, up to %u",
                  plan->spec->slots);
    else
        gw_format(out, size,
                  "the workers' links are the limit: a larger %s computes more for each "
                  "gradient that is sent",
                  plan->spec->rules->batch_name);
    if (flow->is_local)
        gw_append(out, size, ". But all run on one machine, whose cores are the likelier limit");
}

void gw_advice_report(gw_advice *advice, const gw_flow_fit *flow, Gw__JobStatus *status) {
    if (advice->steps == 0)
        return;
    advice->hint[0] = '\0';
    double notable_s = NOTABLE_SHARE * advice->step_s;
    if (advice->steps >= STEPS_BEFORE_ADVICE && advice->data_s > notable_s)
        gw_format(advice->hint, sizeof advice->hint,
                  "the workers wait for their data: raise data.prefetch, or use a faster disk");
    else if (advice->steps >= STEPS_BEFORE_ADVICE && advice->network_s > notable_s)
        advise_on_network(flow, advice->hint, sizeof advice->hint);
    status->slowest_worker = advice->slowest;
    status->slowest_seconds = advice->slowest_s;
    status->network_seconds = GW_MAX(advice->network_s, 0);
    status->hint = advice->hint;
}
