/* Why a job is no faster than it is. */
#include "server/coordinator/core/job_state.h"

enum {
    STEPS_BEFORE_ADVICE = 8
};

#define NEW_SHARE 0.125 /* of the latest step, in the running means */
#define NOTABLE_SHARE 0.25

/* Once the slowest worker has computed, all that is left of a step is the network's and the
 * optimizer's. A plan's first step, and one behind a validation, say nothing about that. */
void gw_job_weigh_step(gw_job *job, int64_t step_ms) {
    gw_advice *advice = &job->advice;
    const gw_node *slowest = job->slot_members[0];
    GW_EACH_MEMBER (job, node)
        if (node->member.slot_count > 0 && node->member.compute_us > slowest->member.compute_us)
            slowest = node;
    if (slowest->process_id != advice->slowest_id)
        gw_format(advice->slowest, sizeof advice->slowest, "%s", slowest->label);
    advice->slowest_id = slowest->process_id;
    advice->slowest_s = (double)slowest->member.compute_us / 1e6;
    if (job->window_steps == 0 || (job->validation.step && job->validation.step + 1 == job->step))
        return;
    double step_s = (double)step_ms / 1e3, share = advice->steps ? NEW_SHARE : 1;
    double local_s =
        advice->slowest_s + job->metrics.optimizer_seconds + job->metrics.checkpoint_seconds;
    advice->step_s += share * (step_s - advice->step_s);
    advice->network_s += share * (step_s - local_s - advice->network_s);
    advice->data_s += share * (job->metrics.data_seconds - advice->data_s);
    advice->steps++;
}

/* Each server takes in its share of every slot, and each worker sends only its own slots. */
static void advise_on_network(const gw_job *job, char *out, size_t size) {
    if (job->server_count < job->planned_count)
        gw_format(out, size,
                  "the servers' links are the limit, if they are like the workers': each carries "
                  "%.1f times as much. Add servers, up to %u",
                  (double)job->planned_count / job->server_count, job->planned_count);
    else if (job->coding.codec < GW_CODEC_INT8)
        gw_format(out, size, "the workers' links are the limit: exchange.codec int8 sends less");
    else if (job->slots > job->planned_count)
        gw_format(out, size,
                  "the workers' links are the limit: each slot sends a whole gradient, so add "
                  "workers, up to %u",
                  job->slots);
    else
        gw_format(out, size,
                  "the workers' links are the limit: a larger %s computes more for each "
                  "gradient that is sent",
                  job->settings && !job->is_program ? "train.batch" : "batch");
    if (job->flow.is_local)
        gw_append(out, size, ". But all run on one machine, whose cores are the likelier limit");
}

void gw_job_advise(gw_job *job, Gw__JobStatus *status) {
    gw_advice *advice = &job->advice;
    if (job->phase != GW_PHASE_STEPPING || advice->steps == 0)
        return;
    advice->hint[0] = '\0';
    double notable_s = NOTABLE_SHARE * advice->step_s;
    if (advice->steps >= STEPS_BEFORE_ADVICE && advice->data_s > notable_s)
        gw_format(advice->hint, sizeof advice->hint,
                  "the workers wait for their data: raise data.prefetch, or use a faster disk");
    else if (advice->steps >= STEPS_BEFORE_ADVICE && advice->network_s > notable_s)
        advise_on_network(job, advice->hint, sizeof advice->hint);
    status->slowest_worker = advice->slowest;
    status->slowest_seconds = advice->slowest_s;
    status->network_seconds = GW_MAX(advice->network_s, 0);
    status->hint = advice->hint;
}
