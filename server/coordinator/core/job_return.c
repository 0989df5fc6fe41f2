/* What a job makes of a worker that registers again, before that worker has joined it. */
#include "server/coordinator/core/job_parts.h"

void gw_job_note_outage(gw_job *job, const gw_node *node) {
    if (job->life.phase == GW_PHASE_QUEUED || job->life.phase >= GW_PHASE_CLOSING)
        return;
    if (node->job == job ? gw_job_is_held_by(job, node) || node->member.held_generation
                         : gw_replicas_count_holders(&job->replica) == 0)
        gw_replicas_expect_return(&job->replica);
}

/* A job that was paused before its first plan has nowhere to save a replica. */
bool gw_job_recognizes(const gw_job *job, const Gw__HeldReplica *held) {
    if (job->replica.generation || job->life.phase >= GW_PHASE_CLOSING || gw_job_is_fixed(job))
        return true;
    if (job->pause.is_paused || job->pause.is_requested)
        return false;
    return job->spec.slots ? !held->slots || held->slots == job->spec.slots
                           : held->slots > 0 && held->slots <= GW_SLOT_LIMIT;
}

static void leave_queue_for(gw_job *job, const Gw__HeldReplica *held, gw_moment at) {
    gw_error error;
    if (!job->plan.slot_members &&
        gw_job_set_slots(job, job->spec.slots ? job->spec.slots : held->slots, &error) != GW_OK) {
        gw_job_end(job, &error, at);
        return;
    }
    gw_job_reopen_pause(job);
    if (job->replica.generation)
        gw_event_log_halted(&job->events, at);
    gw_job_enter(job, GW_PHASE_REGROUPING, at);
    if (!job->pause.is_requested)
        gw_job_store(job, at);
}

/* While a worker is expected, the job neither pauses nor releases the workers that drain. */
void gw_job_expect_replica(gw_job *job, const gw_node *node, const Gw__HeldReplica *held,
                           gw_moment at) {
    if (gw_job_is_fixed(job) || job->life.phase >= GW_PHASE_CLOSING ||
        held->step <= job->checkpoints.durable_step ||
        (held->step <= job->replica.step && gw_replicas_count_holders(&job->replica) > 0))
        return;
    if (job->life.phase == GW_PHASE_QUEUED)
        leave_queue_for(job, held, at);
    if (gw_job_has_ended(job))
        return;
    gw_members_stop_expecting(&job->members, node->process_id);
    gw_members_expect(&job->members,
                      &(gw_pending_rejoin){node->process_id, at.now_ms + job->spec.terms.lease_ms},
                      at);
}

bool gw_job_notice_if_short_of(gw_job *job, const gw_node *worker, const char *notice,
                               gw_moment at) {
    bool is_short = job->life.phase == GW_PHASE_QUEUED ? !job->pause.is_paused
                                                       : job->members.count < job->spec.slots;
    if (job->life.phase >= GW_PHASE_CLOSING || !is_short || !gw_job_may_use(job, worker))
        return false;
    gw_event_log_notice(&job->events, at, "%s", notice);
    return true;
}
