#include "server/coordinator/core/parts/advice.h"

enum {
    STEPS_BEFORE_ADVICE = 8,
    ABSENT_MS = 2000 /* a node that the job has not seen for so long is gone, or has another job */
};

#define NEW_SHARE 0.125 /* of the latest step, in the running means */
#define NOTABLE_SHARE 0.25
#define MOST_SHARE 0.5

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
    if (is_first_of_plan || (validated_step && gw_spec_step_after(plan->spec, validated_step) ==
                                                   progress->replica->step))
        return;
    double step_s = (double)step_ms / 1e3, share = advice->steps ? NEW_SHARE : 1;
    double local_s = advice->slowest_s + metrics->optimizer_seconds + metrics->checkpoint_seconds;
    advice->step_s += share * (step_s - advice->step_s);
    advice->network_s += share * (step_s - local_s - advice->network_s);
    advice->data_s += share * (metrics->data_seconds - advice->data_s);
    advice->steps++;
}

gw_error gw_advice_describe_link(const gw_slow_node *slow) {
    gw_error text;
    gw_error_set(&text, GW_OK, "%s has a slow link: %s a second, against %s on others", slow->label,
                 gw_bytes_text(slow->rate).text, gw_bytes_text(slow->others_rate).text);
    const char *remedy = slow->is_left_out                    ? "; it is left out"
                         : slow->is_server && slow->speed > 0 ? "; it gets a smaller shard"
                         : slow->is_server ? "; the other servers have no room for its shard"
                                           : "";
    gw_append(text.message, sizeof text.message, "%s", remedy);
    return text;
}

void gw_advice_name_slow_links(gw_advice *advice, const gw_link_review *review, gw_moment at) {
    const gw_slow_node *limit = NULL;
    advice->slow_link_count = advice->servers_in_use = 0;
    advice->is_probing = review->stage != GW_REVIEW_WATCHING;
    GW_EACH_LINK (&review->rates, link)
        advice->servers_in_use += link->share > 0;
    GW_EACH_SLOW_NODE (&review->slow, slow) {
        if (!slow->has_slow_link || at.now_ms - slow->seen_ms > ABSENT_MS)
            continue;
        if (!slow->is_left_out && (!limit || slow->rate < limit->rate))
            limit = slow;
        if (advice->slow_link_count == GW_SLOW_LIMIT)
            continue;
        char *text = advice->slow_links[advice->slow_link_count];
        advice->slow_link_list[advice->slow_link_count++] = text;
        gw_format(text, sizeof advice->slow_links[0], "%s", gw_advice_describe_link(slow).message);
    }
    advice->link_hint[0] = '\0';
    if (limit)
        gw_format(advice->link_hint, sizeof advice->link_hint,
                  "the link of %s is the limit: repair it, or %s", limit->label,
                  limit->is_server                       ? "add a server"
                  : gw_spec_is_fixed(review->plan->spec) ? "run that rank elsewhere"
                                                         : "add a worker to take its place");
}

/* Each server takes in its share of every slot, and each worker sends only its own slots. */
static void advise_on_network(const gw_flow_fit *flow, uint32_t servers, char *out, size_t size) {
    const gw_plan *plan = flow->plan;
    if (servers < plan->worker_count)
        gw_format(out, size,
                  "the servers' links are the limit, if they are like the workers': each carries "
                  "%.1f times as much. Add servers, up to %u",
                  (double)plan->worker_count / servers, plan->worker_count);
    else if (plan->spec->coding.codec < GW_CODEC_INT8)
        gw_format(out, size, "the workers' links are the limit: exchange.codec int8 sends less");
    else if (gw_spec_has_rounds(plan->spec))
        gw_format(out, size, "the workers' links are the limit: more local steps send less");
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

/* Local steps cost a little loss, so they are only for a job that mostly waits. A round sends up to
 * two gradients' worth, and the number that is named makes that a fifth of its time. */
static void suggest_local_steps(gw_advice *advice, const gw_flow_fit *flow) {
    const gw_spec *spec = flow->plan->spec;
    if (flow->is_local || gw_spec_is_fixed(spec) || gw_spec_has_rounds(spec) ||
        advice->network_s < MOST_SHARE * advice->step_s)
        return;
    double ratio = advice->network_s / GW_MAX(advice->step_s - advice->network_s, 1e-6);
    unsigned steps = ratio <= 2.5 ? 20 : ratio <= 6.25 ? 50 : 100;
    gw_append(advice->hint, sizeof advice->hint, ". Or exchange less often, with %s%u",
              spec->rules->local_steps_name, steps);
}

void gw_advice_report(gw_advice *advice, const gw_flow_fit *flow, Gw__JobStatus *status) {
    status->slow_links = advice->slow_link_list;
    status->n_slow_links = advice->slow_link_count;
    status->hint = advice->link_hint;
    if (advice->steps == 0)
        return;
    advice->hint[0] = '\0';
    double notable_s = NOTABLE_SHARE * advice->step_s;
    if (advice->steps >= STEPS_BEFORE_ADVICE && advice->data_s > notable_s)
        gw_format(advice->hint, sizeof advice->hint,
                  "the workers wait for their data: raise data.prefetch, or use a faster disk");
    else if (advice->link_hint[0] && advice->network_s > notable_s)
        gw_format(advice->hint, sizeof advice->hint, "%s", advice->link_hint);
    else if (advice->steps >= STEPS_BEFORE_ADVICE && advice->network_s > notable_s &&
             !advice->is_probing) {
        advise_on_network(flow, advice->servers_in_use, advice->hint, sizeof advice->hint);
        suggest_local_steps(advice, flow);
    }
    status->slowest_worker = advice->slowest;
    status->slowest_seconds = advice->slowest_s;
    status->network_seconds = GW_MAX(advice->network_s, 0);
    status->hint = advice->hint;
}
