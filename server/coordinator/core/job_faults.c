/* What a fault means for the job: which node it does without, and when it gives up. */
#include <inttypes.h>

#include "server/coordinator/core/job_parts.h"
#include "server/coordinator/core/registry.h"

void gw_job_recover_from(gw_job *job, const gw_job_fault *fault, gw_moment at) {
    if (gw_plan_is_pinned(&job->plan)) {
        gw_job_end(job, &fault->cause, at);
        return;
    }
    Gw__Event event = {.kind = fault->kind, .detect_seconds = (double)fault->detect_ms / 1e3};
    gw_event_log_add(&job->events, event, at, "%s", fault->cause.message);
    gw_job_end_plan(job, at);
}

/* A newcomer's loss costs the job nothing. Returns false if the job has ended. */
static bool do_without(gw_job *job, gw_node *worker, const gw_job_fault *fault, bool is_suspect,
                       gw_moment at) {
    gw_error verdict;
    if (job->life.phase == GW_PHASE_CLOSING)
        return true;
    if (is_suspect && job->life.phase == GW_PHASE_STEPPING && worker->member.slot_count > 0 &&
        gw_faults_count_lost_worker(&job->faults, &job->plan, worker, &fault->cause, at, &verdict))
        gw_job_fail_once_saved(job, &verdict);
    if (gw_job_relies_on(job, worker))
        gw_job_recover_from(job, fault, at);
    return !gw_job_has_ended(job);
}

static void send_away(gw_job *job, gw_node *worker, const gw_job_fault *fault, bool is_suspect,
                      gw_moment at) {
    if (job->replica.generation == 0 || !gw_job_relies_on(job, worker))
        gw_event_log_notice(&job->events, at, "going on without a worker: %s",
                            fault->cause.message);
    if (!do_without(job, worker, fault, is_suspect, at))
        return;
    gw_denylist_add(&job->denylist, worker, GW_DENIAL_FAULT, at);
    gw_job_release(job, worker, &fault->cause, at);
}

void gw_job_evict(gw_job *job, gw_node *worker, const gw_job_fault *fault, gw_moment at) {
    send_away(job, worker, fault, true, at);
}

static gw_job_fault loss_of(const gw_job *job, const gw_node *node, Gw__EventKind kind,
                            const char *why, gw_moment at) {
    int64_t silent_ms = at.now_ms - node->heard_ms;
    gw_job_fault fault = {kind, silent_ms >= job->spec.terms.lease_ms ? silent_ms : 0};
    gw_error_set(&fault.cause, GW_FAILED, "%s%s%s after step %" PRIu64 "%s%s", why ? "lost " : "",
                 node->label, why ? "" : " left", job->replica.step, why ? ": " : "",
                 why ? why : "");
    return fault;
}

/* A worker may have reported a broken link first, and so ended the plan. The server's loss explains
 * that link, so the loss is still an event, and the server is welcome again if it returns. */
void gw_job_server_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    gw_plan_server *server = gw_plan_find_server(&job->plan, node->process_id);
    bool is_missed = why && job->life.phase == GW_PHASE_REGROUPING &&
                     gw_plan_had_server(&job->plan, node->process_id) &&
                     !gw_replicas_is_final(&job->replica) && !gw_plan_is_pinned(&job->plan);
    if (why) {
        gw_denylist_remove(&job->denylist, node);
        gw_failed_nodes_note_loss(&job->faults.failed_servers, &job->spec, at);
    }
    if (server)
        gw_plan_remove_server(&job->plan, server);
    if (is_missed || (server && gw_job_has_plan(job))) {
        gw_job_fault fault = loss_of(job, node, GW_EVENT(SERVER_LOST), why, at);
        gw_job_recover_from(job, &fault, at);
    }
}

void gw_job_worker_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    gw_job_fault fault = loss_of(job, node, GW_EVENT(WORKER_LOST), why, at);
    if (why)
        gw_failed_nodes_note_loss(&job->faults.failed_workers, &job->spec, at);
    if (why && (gw_job_is_held_by(job, node) || node->member.held_generation))
        gw_replicas_start_grace(&job->replica, at);
    bool is_done = job->replica.digest[0] &&
                   job->checkpoints.sender != node; /* its final weights were compared */
    if (is_done || do_without(job, node, &fault, why != NULL, at))
        gw_job_remove_member(job, node, at);
}

/* Jobs take turns at the servers' memory. Returns false if no other job is in the way. */
static bool wait_for_room(gw_job *job, const gw_node *server, bool is_busy, const gw_error *cause,
                          gw_moment at) {
    gw_plan_note_lack_of_room(&job->plan, cause->message);
    if (job->life.phase != GW_PHASE_PLANNING ||
        (!is_busy && !gw_denylist_has_busy_server(&job->denylist, &job->plan)))
        return false;
    gw_denylist_add(&job->denylist, server, is_busy ? GW_DENIAL_BUSY : GW_DENIAL_FAULT, at);
    gw_job_end_plan(job, at);
    return true;
}

static gw_failed_nodes *failed_nodes(gw_job *job, bool are_servers) {
    return are_servers ? &job->faults.failed_servers : &job->faults.failed_workers;
}

/* Workers that are busy with other jobs count too. A node that has failed counts while it is being
 * tried again, but not for ever, or two such nodes could take turns. */
static uint32_t count_nodes_left(gw_job *job, bool are_servers, const gw_node *failing) {
    const gw_registry *registry = job->spec.terms.registry;
    uint32_t count = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const gw_node *node = registry->nodes[i];
        if (node == failing || (node->role == GW__ROLE__ROLE_SERVER) != are_servers ||
            node->is_hung || !gw_job_may_use(job, node))
            continue;
        uint32_t failures = gw_failed_nodes_count(failed_nodes(job, are_servers), node);
        count += failures == 0 || (node->job == job && failures < job->spec.attempts);
    }
    return count;
}

/* `failing` has just failed, or is NULL. Returns whether the job has ended. */
static bool fail_if_too_few_are_left(gw_job *job, bool are_servers, const gw_node *failing,
                                     gw_moment at) {
    gw_failed_nodes *failed = failed_nodes(job, are_servers);
    bool is_work_at_stake = job->faults.has_stepped && (gw_job_is_in_grace(job, at) ||
                                                        gw_replicas_count_holders(&job->replica));
    if (failed->count == 0 || is_work_at_stake)
        return false;
    uint32_t left = count_nodes_left(job, are_servers, failing);
    uint32_t needed = are_servers ? 1 : gw_spec_least_workers(&job->spec);
    if (!gw_failed_nodes_exhaust(failed, &job->spec, left, needed, failing != NULL, at))
        return false;
    gw_error verdict = failed->last_cause;
    if (left > 0)
        gw_append(verdict.message, sizeof verdict.message,
                  "; that leaves %u of the %u workers that the job needs (workers.min)", left,
                  needed);
    else if (failed->count > 1)
        gw_append(verdict.message, sizeof verdict.message, "; all %zu %s have failed",
                  failed->count, are_servers ? "servers" : "workers");
    gw_job_end(job, &verdict, at);
    return true;
}

void gw_job_fail_if_no_node_can_run_it(gw_job *job, gw_moment at) {
    if (job->life.phase == GW_PHASE_REGROUPING && !fail_if_too_few_are_left(job, false, NULL, at))
        fail_if_too_few_are_left(job, true, NULL, at);
}

/* Bad input would be as bad for the next worker, unless the others are already at work on it. But
 * until a worker has loaded the job, it cannot tell bad input from a fault of its own machine. */
static bool is_bad_input(const gw_job *job, const gw_node *worker, gw_status status) {
    bool has_loaded = worker->member.has_joined || job->spec.rules->is_founded_by_workers;
    return status == GW_INVALID && has_loaded &&
           (gw_job_is_held_by(job, worker) || gw_replicas_count_holders(&job->replica) == 0);
}

/* Whether every other node may fail in the same way, so that the job must not wait for ever. */
static bool may_be_fault_of_job(const gw_job *job, bool is_server, gw_status status) {
    return job->faults.has_stepped ? !is_server && status == GW_INVALID : status != GW_UNREACHABLE;
}

void gw_job_node_failed(gw_job *job, gw_node *node, const Gw__Failure *failure, gw_moment at) {
    bool is_server = node->job != job, is_closing = job->life.phase == GW_PHASE_CLOSING;
    gw_job_fault fault = {is_server ? GW_EVENT(SERVER_FAILED) : GW_EVENT(WORKER_FAILED)};
    gw_error_from_fault(&fault.cause, failure->fault);
    gw_error_prefix(&fault.cause, "%s", node->label);
    gw_status status = fault.cause.status;
    if (is_server && status == GW_EXHAUSTED &&
        wait_for_room(job, node, failure->is_busy, &fault.cause, at))
        return;
    if (gw_plan_is_pinned(&job->plan) ||
        (!is_closing && !is_server && is_bad_input(job, node, status))) {
        gw_job_end(job, &fault.cause, at);
        return;
    }
    if (!is_closing && may_be_fault_of_job(job, is_server, status)) {
        gw_failed_nodes_add(failed_nodes(job, is_server), &job->spec, node, &fault.cause, at);
        if (fail_if_too_few_are_left(job, is_server, node, at))
            return;
    }
    if (!is_server) {
        gw_job_evict(job, node, &fault, at);
        return;
    }
    gw_denylist_add(&job->denylist, node, GW_DENIAL_FAULT, at);
    gw_event_log_notice(&job->events, at, "going on without %s", fault.cause.message);
    gw_job_recover_from(job, &fault, at);
}

/* A server is cheaper to lose than a worker, unless the worker reaches no server. A server that is
 * silent to the coordinator too is to blame in any case. */
static bool is_worker_to_blame(const gw_job *job, const gw_node *server, size_t broken,
                               gw_moment at) {
    return broken >= (size_t)job->plan.server_count * job->flow.planned_connections &&
           at.now_ms - server->heard_ms < job->spec.terms.lease_ms / 2 &&
           job->plan.worker_count > gw_spec_least_workers(&job->spec);
}

static void summer_link_broke(gw_job *job, gw_node *worker, const Gw__BrokenLink *link,
                              int64_t silent_ms, gw_moment at) {
    gw_summer_verdict verdict = gw_host_groups_link_broke(&job->plan, worker, silent_ms > 0, at);
    if (verdict == GW_SUMMER_UNDECIDED)
        return;
    gw_job_fault fault = {GW_EVENT(LINK_LOST), silent_ms};
    gw_error_set(&fault.cause, GW_FAILED, "%s lost %s, which sums for its host%s: %s",
                 worker->label, worker->member.summer->label,
                 verdict == GW_SUMMER_GIVEN_UP ? ", so each worker there now sends for itself" : "",
                 link->reason);
    gw_job_recover_from(job, &fault, at);
}

/* A stream that has merely ended is opened once more, by a new plan, before anyone is blamed. */
void gw_job_links_broke(gw_job *job, gw_node *worker, const Gw__Heartbeat *heartbeat,
                        gw_moment at) {
    const Gw__BrokenLink *link = heartbeat->broken_links[0];
    const gw_plan_server *found = gw_plan_find_server(&job->plan, link->server);
    int64_t silent_ms = (int64_t)GW_MIN(link->silent_ms, INT32_MAX);
    if (worker->member.summer != worker) {
        summer_link_broke(job, worker, link, silent_ms, at);
        return;
    }
    if (!found || gw_faults_tolerate_silence(&job->faults, silent_ms))
        return;
    const gw_node *server = found->node;
    gw_job_fault fault = {GW_EVENT(LINK_LOST), silent_ms};
    gw_error_set(&fault.cause, GW_FAILED, "%s lost %s: %s", worker->label, server->label,
                 link->reason);
    bool is_exhausted = gw_faults_count_broken_link(&job->faults, at);
    bool is_blamed = silent_ms > 0 || job->faults.broken_links > 1;
    if (gw_job_is_fixed(job) && is_exhausted) {
        gw_job_end(job, &fault.cause, at);
    } else if (is_blamed && is_worker_to_blame(job, server, heartbeat->n_broken_links, at)) {
        send_away(job, worker, &fault, false, at);
    } else {
        if (is_blamed)
            gw_denylist_add(&job->denylist, server, GW_DENIAL_FAULT, at);
        gw_job_recover_from(job, &fault, at);
    }
}
