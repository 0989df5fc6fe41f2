/* A job of fixed ranks. It needs every one of them, so it can only wait for one that is away.
 *
 * Its steps end when the first rank leaves. Its verdict comes later: it has succeeded once all have
 * left on purpose after the same step. One that is dead or frozen looks like an idle one for up to
 * a lease, and may be the very reason why the others left.
 *
 * A process that dies closes its connection, and is soon given up. Silence may be the fault of the
 * network or of the coordinator, so a silent rank has the job's whole timeout to come back. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "server/coordinator/core/job_parts.h"

/* A closed connection may be the network's doing, or a stall of our own. */
#define RETURN_MS 2000

/* A rank's options obey the job file's ranges, and have its defaults. */
static gw_status set_unless_zero(gw_settings *settings, const char *key, uint64_t value,
                                 const char *unit, gw_error *error) {
    char text[32];
    gw_format(text, sizeof text, "%" PRIu64 "%s", value, unit);
    return value ? gw_settings_set(settings, key, text, "the rank's options", "/", error) : GW_OK;
}

gw_status gw_job_create_fixed(gw_job_terms terms, const Gw__FixedRank *first, gw_moment at,
                              gw_job **out, gw_error *error) {
    gw_settings settings;
    gw_settings_init(&settings);
    GW_TRY(set_unless_zero(&settings, "exchange.bucket", first->bucket_bytes, "", error));
    GW_TRY(set_unless_zero(&settings, "exchange.in_flight", first->in_flight, "", error));
    GW_TRY(set_unless_zero(&settings, "exchange.timeout", first->timeout_ms, "ms", error));
    settings.exchange.codec = (uint64_t)first->codec;
    settings.exchange.ratio = first->ratio != 0 ? first->ratio : settings.exchange.ratio;
    settings.train.seed = first->seed;
    gw_job *job;
    GW_TRY(gw_job_create_bare(terms, &gw_rank_rules, first->job_name, "", &settings, &job, error));
    if (gw_job_set_slots(job, first->world, error) ||
        GW_NEW(job->ranks.informed, first->world, error)) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    gw_job_submitted(job, at);
    *out = job;
    return GW_OK;
}

void gw_job_restore_ranks(gw_job *job, const Gw__JobRecord *record) {
    for (size_t i = 0; record->generation && i < GW_MIN(record->n_workers, job->spec.slots); i++)
        job->ranks.informed[i] = record->workers[i];
    job->ranks.are_leaving = record->leaving != NULL;
    if (!record->leaving)
        return;
    gw_error_from_fault(&job->ranks.reason, record->leaving);
    if (record->leaving->cause == GW__CAUSE__CAUSE_NONE)
        job->ranks.reason.status = GW_OK;
}

static const gw_node *holder_of(const gw_job *job, uint32_t rank) {
    GW_EACH_MEMBER (&job->members, node)
        if (node->member.rank == rank)
            return node;
    return NULL;
}

void gw_job_give_way(gw_job *job, const gw_node *node, const Gw__Join *join, gw_moment at) {
    if (!gw_job_is_fixed(job) || gw_members_find_rejoin(&job->members, node->process_id))
        return;
    for (size_t i = 0; i < job->members.rejoin_count; i++) {
        const gw_pending_rejoin *away = &job->members.rejoins[i];
        if (!away->is_server && (job->replica.generation || away->rank == join->fixed->rank))
            gw_job_conclude(job, at, GW_FAILED, "%s", away->cause);
    }
}

gw_status gw_job_admit_rank(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at,
                            gw_error *error) {
    const Gw__FixedRank *asked = join->fixed;
    if (!gw_job_is_fixed(job) ||
        (job->replica.generation && !gw_members_find_rejoin(&job->members, node->process_id)))
        return gw_fail(error, GW_INVALID, "a job named %s is already running", job->spec.name);
    if (asked->world != job->spec.slots) {
        gw_spec_check_join(&job->spec, join, node->label, error);
        if (asked->rank < job->spec.slots)
            job->ranks.informed[asked->rank] = node->process_id;
        gw_job_end(job, error, at);
        return GW_INVALID;
    }
    const gw_node *holder = holder_of(job, asked->rank);
    if (holder)
        return gw_fail(error, GW_INVALID, "rank %u of job %s is taken, by %s", asked->rank,
                       job->spec.name, holder->label);
    GW_TRY(gw_job_add_member(job, node, asked->rank, at, error));
    job->ranks.informed[asked->rank] = node->process_id;
    gw_job_joined(job, node, join, at);
    gw_reports_set_waiting(node,
                           !join->position || !join->position->job_id); /* for its first plan */
    return GW_OK;
}

/* A rank that comes back may still be owed the last commit. A new rank would otherwise found the
 * job anew, and wait for ranks that have already given up. */
const gw_error *gw_job_verdict_for_latecomer(gw_job *job, gw_node *node, const Gw__Join *join,
                                             gw_moment at) {
    const Gw__FixedRank *asked = join->fixed;
    if (!gw_job_has_ended(job))
        return NULL;
    if (join->position && join->position->job_id == job->spec.terms.id) {
        gw_replicas_take_position(&job->replica, node, join->position, false);
        gw_replicas_resend_commit(&job->replica, node, at);
        return &job->life.verdict;
    }
    if (!job->ranks.informed || asked->world != job->spec.slots)
        return NULL;
    if (job->ranks.informed[asked->rank] ==
        node->process_id) /* it never had a plan, with the job's id */
        return &job->life.verdict;
    if (job->life.verdict.status != GW_INVALID || job->ranks.informed[asked->rank] ||
        at.now_ms - job->wait.moved_ms > job->spec.timeout_ms)
        return NULL;
    job->ranks.informed[asked->rank] = node->process_id;
    return &job->life.verdict;
}

static bool is_any_rank_away(const gw_job *job) {
    return gw_members_workers_away(&job->members) > 0;
}

static bool were_all_heard_after(const gw_job *job, int64_t moment_ms) {
    GW_EACH_MEMBER (&job->members, node)
        if (node->heard_ms <= moment_ms)
            return false;
    return !is_any_rank_away(job);
}

/* A rank's failure may only be the echo of another rank's death, as in the program's own
 * collective. So the verdict waits for a sign of life from the other ranks, unless one of them
 * wants a step. */
static void end_if_known(gw_job *job, gw_moment at) {
    gw_error *reason = &job->ranks.reason;
    bool is_step_wanted = gw_reports_are_awaited(&job->reports);
    if (is_step_wanted && reason->status == GW_OK)
        reason->status = GW_FAILED;
    if (is_any_rank_away(job))
        return;
    if (job->members.count == 0 || is_step_wanted ||
        (reason->status != GW_OK && were_all_heard_after(job, job->ranks.reason_ms)))
        gw_job_end(job, reason, at);
}

static void note_reason(gw_job *job, const gw_error *reason, gw_moment at) {
    if (job->ranks.are_leaving && (job->ranks.reason.status != GW_OK || reason->status == GW_OK))
        return;
    job->ranks.are_leaving = true;
    job->ranks.reason = *reason;
    job->ranks.reason_ms = at.now_ms;
    if (reason->status != GW_OK)
        gw_members_extend_causes(&job->members, reason->message);
}

/* With no `failure`, the rank has left of its own accord. Returns what to tell it. */
static gw_error rank_left(gw_job *job, gw_node *node, const Gw__Failure *failure, gw_moment at) {
    gw_error reason;
    if (failure) {
        gw_error_from_fault(&reason, failure->fault);
        gw_error_prefix(&reason, "%s", node->label);
    } else {
        gw_error_set(&reason, gw_reports_are_awaited(&job->reports) ? GW_FAILED : GW_OK,
                     "%s left after step %" PRIu64, node->label, job->replica.step);
    }
    note_reason(job, &reason, at);
    gw_job_remove_member(job, node, at);
    end_if_known(job, at);
    if (gw_job_has_ended(job))
        return reason;
    gw_job_log(job->spec.name, GW_LOG_INFO, at, "step=%" PRIu64 " %s", job->replica.step,
               reason.message);
    gw_job_store(job, at);
    gw_effects_publish(at.effects, job->spec.name);
    return reason;
}

static bool wants_next_step(const gw_job *job, const Gw__NodeMessage *message) {
    return (message->kind_case == GW__NODE_MESSAGE__KIND_HEARTBEAT &&
            message->heartbeat->step > job->replica.step) ||
           (message->kind_case == GW__NODE_MESSAGE__KIND_REPORT &&
            message->report->step > job->replica.step);
}

bool gw_job_rank_said(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    bool has_failed = message->kind_case == GW__NODE_MESSAGE__KIND_FAILURE;
    if (has_failed || message->kind_case == GW__NODE_MESSAGE__KIND_FINISHED) {
        gw_error reason = rank_left(job, node, has_failed ? message->failure : NULL, at);
        gw_effects_send(at.effects, node->peer,
                        gw_effects_pack_release(at.effects, job->spec.terms.id, &reason));
        return true;
    }
    if (!job->ranks.are_leaving || !wants_next_step(job, message))
        return false;
    gw_reports_set_waiting(node, true);
    end_if_known(job, at);
    return true;
}

void gw_job_rank_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    if (!why) {
        rank_left(job, node, NULL, at);
        return;
    }
    gw_job_fault fault = {GW_EVENT(LINK_LOST), at.now_ms - node->heard_ms};
    gw_error_set(&fault.cause, GW_FAILED, "lost %s after step %" PRIu64 ": %s", node->label,
                 job->replica.step, why);
    const gw_error *earlier = &job->ranks.reason;
    if (earlier->status != GW_OK && !is_any_rank_away(job)) {
        gw_job_conclude(job, at, earlier->status, "%s; then %s", earlier->message,
                        fault.cause.message);
        return;
    }
    if (gw_plan_is_pinned(&job->plan)) {
        gw_job_end(job, &fault.cause, at);
        return;
    }
    /* A rank that hears nothing for a lease closes its connection too, to make a new one. */
    bool has_hung_up = fault.detect_ms < job->spec.terms.lease_ms / 2;
    if (has_hung_up)
        fault.detect_ms = 0;
    gw_job_recover_from(job, &fault, at);
    gw_job_remove_member(job, node, at);
    gw_pending_rejoin away = {node->process_id, at.now_ms + RETURN_MS, .rank = node->member.rank,
                              .has_hung_up = has_hung_up};
    if (!has_hung_up)
        away.until_ms = node->heard_ms + job->spec.terms.lease_ms;
    gw_format(away.cause, sizeof away.cause, "%s", fault.cause.message);
    gw_members_expect(&job->members, &away, at);
}

/* A silent rank's `until_ms` is the end of its lease. Waiting longer is of no use to a job that is
 * going to fail anyway. */
static int64_t return_deadline_ms(const gw_job *job, const gw_pending_rejoin *away) {
    if (away->has_hung_up || job->ranks.reason.status != GW_OK)
        return away->until_ms;
    return away->until_ms + GW_MAX(job->spec.timeout_ms - job->spec.terms.lease_ms, 0);
}

/* NULL if no rank is away. */
static const gw_pending_rejoin *first_to_go(const gw_job *job) {
    const gw_pending_rejoin *first = NULL;
    for (size_t i = 0; i < job->members.rejoin_count; i++) {
        const gw_pending_rejoin *away = &job->members.rejoins[i];
        if (!away->is_server && (!first || away->until_ms < first->until_ms))
            first = away;
    }
    return first;
}

/* The rank that went first is always named, since the others may have gone because of it. */
void gw_job_fail_if_a_rank_stays_away(gw_job *job, gw_moment at) {
    const gw_pending_rejoin *first = gw_job_is_fixed(job) ? first_to_go(job) : NULL;
    if (first && at.now_ms >= return_deadline_ms(job, first)) {
        gw_job_conclude(job, at, GW_FAILED, "%s", first->cause);
        return;
    }
    for (size_t i = 0; first && i < job->members.rejoin_count; i++) {
        const gw_pending_rejoin *away = &job->members.rejoins[i];
        if (!away->is_server && at.now_ms >= return_deadline_ms(job, away))
            gw_job_conclude(job, at, GW_FAILED, "%s; then %s", first->cause, away->cause);
    }
}

/* Ranks that are still there a lease later have done every step, and are alive. They may be about
 * to ask for the name themselves, and must not keep it for ever. Nor must a rank that is silent. */
bool gw_job_keeps_name_from(gw_job *job, const gw_node *node, int64_t asked_ms, gw_moment at) {
    if (!job->ranks.are_leaving || gw_job_has_ended(job) ||
        gw_members_find_rejoin(&job->members, node->process_id))
        return false;
    if (at.now_ms - asked_ms < job->spec.terms.lease_ms)
        return true;
    const gw_pending_rejoin *away = first_to_go(job);
    if (away && at.now_ms >= away->until_ms)
        gw_job_conclude(job, at, GW_FAILED, "%s", away->cause);
    else if (were_all_heard_after(job, asked_ms))
        gw_job_end(job, &job->ranks.reason, at);
    return true;
}

static bool fail_if_any_is_behind(gw_job *job, gw_moment at) {
    GW_EACH_MEMBER (&job->members, node) {
        if (!gw_job_is_held_by(job, node)) {
            gw_job_conclude(job, at, GW_FAILED,
                            "%s is at step %" PRIu64 ", and cannot reach the job's step %" PRIu64,
                            node->label, node->member.step, job->replica.step);
            return true;
        }
    }
    return false;
}

/* Only the status shows this wait, since it does not hold up the ranks that are still at work. */
static void await_leaving(gw_job *job, gw_moment at) {
    if (!is_any_rank_away(job) && fail_if_any_is_behind(job, at))
        return;
    end_if_known(job, at);
    if (gw_job_has_ended(job))
        return;
    if (job->members.count > 0)
        gw_wait_for(&job->wait, "%s to leave too", job->members.nodes[0]->label);
    else
        gw_wait_for(&job->wait, "a rank that is away to come back and leave");
    gw_wait_show_in_status(&job->wait);
}

bool gw_job_await_ranks(gw_job *job, gw_moment at) {
    if (job->ranks.are_leaving) {
        await_leaving(job, at);
        return true;
    }
    const gw_pending_rejoin *away = first_to_go(job);
    if (away)
        return gw_wait_for(&job->wait, "rank %u to come back", away->rank);
    if (job->members.count < job->spec.slots) {
        uint32_t late = 0;
        while (holder_of(job, late))
            late++;
        return gw_wait_for(&job->wait, "rank %u (%u of %u ranks have joined)", late,
                           job->members.count, job->spec.slots);
    }
    return fail_if_any_is_behind(job, at);
}
