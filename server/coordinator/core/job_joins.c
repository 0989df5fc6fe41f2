/* The stages of regrouping that bring newcomers to the replica, and what followers report. */
#include <inttypes.h>

#include "server/coordinator/core/job_parts.h"

enum {
    ATTEMPT_LIMIT = 3,
    BYTES_FOR_A_VALUE = 12 /* with AdamW's moments */
};

/* Whether the job could not go on with the holders that are staying. */
static bool is_short_of_workers(const gw_job *job) {
    uint32_t staying = 0;
    GW_EACH_MEMBER (&job->members, node)
        staying += gw_job_is_held_by(job, node) && !node->is_draining;
    return staying < gw_spec_least_workers(&job->spec);
}

static bool has_yet_to_begin(const gw_job *job, const gw_node *node) {
    return gw_joins_is_newcomer(&job->joins, node) && !gw_joins_is_on_its_way(&job->joins, node);
}

static void call_follower(gw_job *job, gw_node *node, gw_moment at) {
    gw_replicas_order(&job->replica, node, (Gw__Order){.kind = GW_ORDER(CATCH_UP)}, 0, at);
    gw_joins_note_called(node);
}

/* A follower that has loaded its replica can rebuild the job's, so it may be the last hope. One
 * that has fallen behind still has the steps that it replayed, and one that is fetching may only be
 * loading. The job does not know how far any of them has come until it answers. */
bool gw_job_await_followers(gw_job *job, gw_moment at) {
    if (job->life.phase != GW_PHASE_REGROUPING || gw_replicas_count_holders(&job->replica) > 0)
        return false;
    GW_EACH_MEMBER (&job->members, node)
        if (!node->member.order && gw_joins_may_be_ahead(node))
            call_follower(job, node, at);
    return gw_wait_for_orders(&job->wait, GW_ORDER(CATCH_UP)) ||
           (gw_job_is_in_grace(job, at) && gw_wait_for_orders(&job->wait, GW_ORDER(FETCH)));
}

/* A later stage decides whether the job waits for their answers. */
bool gw_job_call_followers(gw_job *job, gw_moment at) {
    bool is_needed = is_short_of_workers(job);
    GW_EACH_MEMBER (&job->members, node)
        if (!node->member.order && (is_needed || node->member.is_near) &&
            gw_joins_is_newcomer(&job->joins, node) && gw_joins_is_on_its_way(&job->joins, node))
            call_follower(job, node, at);
    return false;
}

static bool is_disowned(const gw_job *job, const gw_node *follower) {
    bool has_witness = false;
    GW_EACH_MEMBER (&job->members, node) {
        if (!gw_job_is_held_by(job, node) || node->member.has_followed)
            continue;
        if (node->member.fingerprint == follower->member.fingerprint)
            return false;
        has_witness = true;
    }
    return has_witness;
}

/* A follower has no vote against the workers that computed the steps. Its replays may differ, as
 * when a program's update depends on what its slots left behind. */
bool gw_job_check_followers(gw_job *job, gw_moment at) {
    if (gw_job_inspect_replicas(job, at))
        return true;
    GW_EACH_MEMBER (&job->members, node) {
        if (!node->member.has_followed || !gw_job_is_held_by(job, node) || !is_disowned(job, node))
            continue;
        gw_event_log_notice(&job->events, at,
                            "%s has other weights than the workers after replaying their steps, so "
                            "the job waits while it fetches theirs",
                            node->label);
        gw_replicas_discard_copy(node);
        gw_joins_forbid_replays(node);
    }
    return false;
}

/* A fetch of an earlier step keeps the senders, unless the job has to wait for a later newcomer. */
static bool can_begin_fetches(gw_job *job, bool is_needed) {
    bool is_wanted = false, is_urgent = is_needed;
    GW_EACH_MEMBER (&job->members, node) {
        is_wanted |= has_yet_to_begin(job, node);
        is_urgent |= has_yet_to_begin(job, node) && !node->member.can_follow;
    }
    if (job->joins.offered_step == job->replica.step &&
        job->joins.offered_chain == job->replica.chain)
        return true;
    if (!is_wanted || (!is_urgent && gw_joins_has_fetcher(&job->joins)))
        return false;
    gw_replicas_restart_transfers(&job->replica);
    return true;
}

static void order_fetches(gw_job *job, gw_moment at) {
    char name[GW_ARTIFACT_NAME_BYTES];
    gw_format(name, sizeof name, "replica/%016" PRIx64 "/%" PRIu64 "/%016" PRIx64 "/%" PRIu64,
              job->spec.terms.id, job->replica.step, job->replica.chain,
              job->replica.transfer_round);
    Gw__Order offer = {.kind = GW_ORDER(OFFER)}, fetch = {.kind = GW_ORDER(FETCH)};
    offer.artifact = fetch.artifact = name;
    fetch.step = job->replica.step;
    fetch.chain = job->replica.chain;
    fetch.generation = job->replica.generation;
    GW_EACH_MEMBER (&job->members, node) {
        if (has_yet_to_begin(job, node)) {
            if (node->member.transfer_round == 0 && node->member.deviations == 0)
                gw_event_log_add(&job->events, (Gw__Event){.kind = GW_EVENT(WORKER_JOINED)}, at,
                                 "%s joined", node->label);
            gw_checkpoints_forget_member(&job->checkpoints, node);
            gw_replicas_order(&job->replica, node, fetch, 0, at);
            gw_joins_begin(&job->joins, node);
        }
    }
    gw_node *sender =
        gw_joins_has_fetcher(&job->joins) ? gw_joins_choose_sender(&job->joins) : NULL;
    if (!sender)
        return;
    if (gw_member_has_order(sender, GW_ORDER(SAVE)))
        gw_checkpoints_forget_member(&job->checkpoints, sender);
    gw_replicas_order(&job->replica, sender, offer, 0, at);
}

bool gw_job_await_needed_newcomers(gw_job *job, gw_moment at) {
    if (!is_short_of_workers(job))
        return false;
    if (can_begin_fetches(job, true))
        order_fetches(job, at);
    return gw_wait_for_orders(&job->wait, GW_ORDER(FETCH)) ||
           gw_wait_for_orders(&job->wait, GW_ORDER(CATCH_UP));
}

static uint64_t estimate_state_bytes(const gw_job *job) {
    uint64_t values = 0;
    for (size_t i = 0; i < job->spec.reference->n_manifest; i++)
        values += gw_tensor_values(job->spec.reference->manifest[i]);
    return BYTES_FOR_A_VALUE * values;
}

bool gw_job_await_other_newcomers(gw_job *job, gw_moment at) {
    if (can_begin_fetches(job, false))
        order_fetches(job, at);
    GW_EACH_MEMBER (&job->members, node) {
        if (!node->member.order || !gw_joins_is_on_its_way(&job->joins, node))
            continue;
        bool is_awaited = node->member.is_near || node->member.order_kind == GW_ORDER(FETCH);
        if (!node->member.can_follow ||
            (is_awaited && gw_joins_is_worth_waiting(&job->joins, node, job->pace.longest_step_ms,
                                                     estimate_state_bytes(job), at)))
            return gw_wait_for_order(&job->wait, node);
    }
    return false;
}

/* A worker that is too slow to follow would slow the job down as a member too. Any other fault may
 * pass, as the loss of a server does, so the follower then begins anew. A job without a holder
 * keeps it in any case, for the steps that it has replayed. */
void gw_job_follower_said(gw_job *job, gw_node *node, const Gw__Following *news, gw_moment at) {
    if (!gw_joins_take_news(&job->joins, node, news) || !news->fault ||
        gw_job_is_held_by(job, node))
        return;
    gw_job_fault fault = {GW_EVENT(WORKER_SLOW)};
    gw_error_from_fault(&fault.cause, news->fault);
    gw_error_prefix(&fault.cause, "%s could not catch up", node->label);
    bool is_slow = fault.cause.status == GW_TIMEOUT || fault.cause.status == GW_EXHAUSTED;
    if (gw_replicas_count_holders(&job->replica) == 0)
        gw_job_log(job->spec.name, GW_LOG_INFO, at, "%s", fault.cause.message);
    else if (is_slow || node->member.failed_joins >= ATTEMPT_LIMIT)
        gw_job_evict(job, node, &fault, at);
    else
        gw_job_log(job->spec.name, GW_LOG_INFO, at, "%s; it begins anew", fault.cause.message);
}
