/* Hands each message of a job's nodes, and each node's loss, to the file that deals with it. */
#include "server/coordinator/core/job_parts.h"

#define SHARED_LIMIT_BYTES (16 * GW_KIB)

static void heard(gw_job *job, gw_node *node, const Gw__Heartbeat *heartbeat, gw_moment at) {
    bool is_stepping = job->life.phase == GW_PHASE_STEPPING && node->member.slot_count > 0;
    if (heartbeat->progress != node->member.progress) {
        gw_member_moved(node, heartbeat->progress, at);
        if (is_stepping || (job->life.phase == GW_PHASE_CLOSING && node == job->checkpoints.sender))
            gw_wait_moved(&job->wait, at);
    }
    if (heartbeat->step == gw_replicas_next_step(&job->replica))
        gw_reports_set_waiting(node, heartbeat->waiting);
    if (!is_stepping ||
        (!node->keeps_first_plan && heartbeat->generation != job->replica.generation))
        return;
    if (heartbeat->step == gw_replicas_next_step(&job->replica))
        gw_reports_set_slots_sent(node, heartbeat->slots_sent);
    if (heartbeat->probe_result)
        gw_job_link_probed(job, node, heartbeat->probe_result);
    if (heartbeat->n_broken_links > 0)
        gw_job_links_broke(job, node, heartbeat, at);
}

/* A worker that waits for the next commit, or has answered an order, has nothing more to share. */
static void pass_on(gw_job *job, Gw__SharedResult *result, gw_moment at) {
    GW_EACH_MEMBER (&job->members, node)
        if (node->process_id == result->unless_busy && !node->member.is_waiting &&
            !node->member.is_inspected)
            return;
    if (gw_job_is_program(job) && result->content.len <= SHARED_LIMIT_BYTES)
        gw_members_tell(
            &job->members,
            gw_effects_pack(at.effects, GW_TO_NODE(SHARED_RESULT, shared_result, result)), at);
}

/* Returns whether it is one of the messages that every step has. */
static bool member_said(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    switch (message->kind_case) {
    case GW__NODE_MESSAGE__KIND_HEARTBEAT:
        heard(job, node, message->heartbeat, at);
        return true;
    case GW__NODE_MESSAGE__KIND_REPORT:
        gw_job_reported(job, node, message->report, at);
        return true;
    case GW__NODE_MESSAGE__KIND_EVALUATION:
        gw_progress_take_evaluation(&job->progress, message->evaluation, at);
        return true;
    case GW__NODE_MESSAGE__KIND_PROGRESS:
        gw_progress_take_metrics(&job->progress, message->progress, at);
        return true;
    case GW__NODE_MESSAGE__KIND_SHARED_RESULT:
        pass_on(job, message->shared_result, at);
        return true;
    case GW__NODE_MESSAGE__KIND_STOP:
        if (message->stop->generation == job->replica.generation && node->member.slot_count > 0 &&
            gw_job_is_program(job))
            gw_job_end_plan(job, at);
        return false;
    case GW__NODE_MESSAGE__KIND_JOIN:
        gw_job_joined(job, node, message->join, at);
        gw_handover_take_join(node, message->join);
        return false;
    case GW__NODE_MESSAGE__KIND_POSITION:
        gw_job_answered(job, node, message->position, at);
        return false;
    case GW__NODE_MESSAGE__KIND_FOLLOWING:
        gw_job_follower_said(job, node, message->following, at);
        return false;
    case GW__NODE_MESSAGE__KIND_NOTICE:
        if (!gw_job_absorb_failed_stripe(job, node, message->notice, at))
            gw_job_noticed(job, node, message->notice, at);
        return false;
    case GW__NODE_MESSAGE__KIND_RESTART:
        gw_job_restart(job, node, message->restart, at);
        return false;
    case GW__NODE_MESSAGE__KIND_DRAIN:
        if (message->drain->abandons_step && node->member.slot_count > 0 && !gw_job_is_fixed(job))
            gw_job_end_plan(job, at);
        return false;
    default:
        return false;
    }
}

bool gw_job_received(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    gw_plan_server *server =
        node->job == job ? NULL : gw_plan_find_server(&job->plan, node->process_id);
    gw_phase before = job->life.phase;
    if (node->job != job && !server)
        return false;
    if (gw_job_is_fixed(job) && !server && gw_job_rank_said(job, node, message, at))
        return true;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_FAILURE) {
        gw_job_node_failed(job, node, message->failure, at);
        return true;
    }
    if (!server)
        return !member_said(job, node, message, at) || job->life.phase != before;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_PLAN_ACCEPTED)
        gw_job_plan_accepted(job, server, message->plan_accepted, at);
    return job->life.phase != before;
}

void gw_job_node_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    if (node->role == GW__ROLE__ROLE_SERVER)
        gw_job_server_gone(job, node, why, at);
    else if (node->job == job)
        (gw_job_is_fixed(job) ? gw_job_rank_gone : gw_job_worker_gone)(job, node, why, at);
}
