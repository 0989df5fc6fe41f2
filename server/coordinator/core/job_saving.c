/* Keeping a job's steps when its workers are about to go: checkpoints by time, uploads from several
 * workers at once, and local checkpoints on the workers' own disks. */
#include <inttypes.h>

#include "server/coordinator/core/job_parts.h"

bool gw_job_absorb_failed_stripe(gw_job *job, gw_node *node, const Gw__Notice *notice,
                                 gw_moment at) {
    if (!gw_checkpoints_drop_stripe(&job->checkpoints, node, notice->unsaved_step))
        return false;
    gw_job_log(job->spec.name, GW_LOG_INFO, at, "step=%" PRIu64 " saving without %s: %s",
               job->replica.step, node->label, notice->text);
    return true;
}

/* The notice has no figure that varies, so the job keeps it once for each grace period. */
static void warn_of_short_grace(gw_job *job, gw_node *node, gw_moment at) {
    gw_short_text grace = gw_duration_text((double)node->member.grace_ms / 1e3);
    gw_error text;
    gw_event_log_notice(&job->events, at,
                        "a checkpoint takes longer to upload than the workers' grace period of %s: "
                        "if they all leave at once, the steps since the last one may survive only "
                        "on their own disks",
                        grace.text);
    gw_error_set(
        &text, GW_OK,
        "job=%s took %s to upload a checkpoint, and this worker's grace period is %s: give "
        "it more time after SIGTERM (%s), or a cache on a disk that outlasts it",
        job->spec.name, gw_duration_text((double)job->checkpoints.upload_ms / 1e3).text, grace.text,
        gw_job_is_program(job) ? "GRADWIRE_GRACE" : "--grace");
    Gw__Notice warning = GW__NOTICE__INIT;
    warning.job_id = job->spec.terms.id;
    warning.text = text.message;
    gw_effects_tell(at.effects, node->peer, GW_TO_NODE(WARNING, warning, &warning));
}

/* The job is stored, so that it knows the replica again after a restart. If the replica comes back,
 * it is saved at once. */
void gw_job_follow_handover(gw_job *job, gw_moment at) {
    gw_error loss;
    if (!gw_handover_follow(&job->handover, at, &loss))
        return;
    gw_event_log_add(&job->events, (Gw__Event){.kind = GW_EVENT(STEPS_UNSAVED)}, at, "%s",
                     loss.message);
    if (job->handover.is_kept)
        gw_replicas_start_grace(&job->replica, at);
    gw_checkpoints_hasten(&job->checkpoints);
    gw_job_store(job, at);
}

void gw_job_watch_saving(gw_job *job, gw_moment at) {
    gw_checkpoints_keep_time(&job->checkpoints, at);
    gw_job_follow_handover(job, at);
    if (gw_job_has_plan(job) && gw_handover_is_step_overdue(&job->handover, at)) {
        gw_job_log(job->spec.name, GW_LOG_INFO, at,
                   "step=%" PRIu64 " giving up the next step, since all workers are leaving",
                   job->replica.step);
        gw_job_end_plan(job, at);
    }
    GW_EACH_MEMBER (&job->members, node)
        if (gw_handover_claim_warning(&job->handover, node))
            warn_of_short_grace(job, node, at);
}

/* A stage. The kill may come at any time, so this does not wait to see how an upload or a
 * newcomer's fetch goes. It interrupts those, and they are ordered again once the write has begun.
 */
bool gw_job_save_locally(gw_job *job, gw_moment at) {
    gw_node *savers[GW_SAVER_LIMIT];
    gw_job_follow_handover(job, at);
    if (job->handover.step == 0)
        return false;
    uint32_t count = gw_checkpoints_choose_savers(&job->checkpoints, savers);
    for (uint32_t i = 0; i < count; i++) {
        if (!gw_handover_claim_local_save(&job->handover, savers[i]))
            continue;
        if (gw_member_has_order(savers[i], GW_ORDER(SAVE)))
            gw_checkpoints_forget_member(&job->checkpoints, savers[i]);
        gw_replicas_order(&job->replica, savers[i],
                          (Gw__Order){.kind = GW_ORDER(INSPECT), .saves_locally = true}, 0, at);
    }
    return gw_wait_for_orders(&job->wait, GW_ORDER(INSPECT));
}

uint64_t gw_job_safe_step(const gw_job *job) {
    return gw_replicas_count_holders(&job->replica) > 0 ? job->replica.step
                                                        : job->checkpoints.durable_step;
}

/* A job that has failed or was cancelled leaves a later step where it is, for its owner to take. */
uint64_t gw_job_take_local_checkpoint(gw_job *job, gw_node *node, const Gw__LocalCheckpoint *local,
                                      gw_moment at) {
    if (gw_job_has_ended(job))
        return job->life.verdict.status == GW_OK ? UINT64_MAX : job->checkpoints.durable_step;
    if (node->job == job)
        gw_handover_take_local_checkpoint(&job->handover, node, local);
    return job->checkpoints.durable_step;
}
