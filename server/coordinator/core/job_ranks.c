/* A job of fixed ranks. It needs every one of them, so it can only wait for one that is away.
 *
 * Its steps end when the first rank leaves. Its verdict comes later: it has succeeded once all have
 * left on purpose after the same step. One that is dead or frozen looks like an idle one for up to
 * a lease, and may be the very reason why the others left. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "server/coordinator/core/job_state.h"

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
    GW_TRY(gw_job_create_bare(terms, first->job_name, "", &settings, &job, error));
    if (gw_job_fix_slots(job, first->world, error) || GW_NEW(job->hearers, first->world, error)) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    job->fixed = job->is_anchored = true;
    job->phase = GW_PHASE_REGROUPING;
    job->moved_ms = at.now_ms;
    job->submitted_s = at.wall_s;
    *out = job;
    return GW_OK;
}

static const gw_node *holder_of(const gw_job *job, uint32_t rank) {
    GW_EACH_MEMBER (job, node)
        if (node->member.rank == rank)
            return node;
    return NULL;
}

void gw_job_give_way(gw_job *job, const gw_node *node, const Gw__Join *join, gw_moment at) {
    if (!job->fixed || gw_job_find_absentee(job, node->process_id))
        return;
    for (size_t i = 0; i < job->absentee_count; i++) {
        const gw_absentee *away = &job->absentees[i];
        if (!away->is_server && (job->generation || away->rank == join->fixed->rank))
            gw_job_conclude(job, at, GW_FAILED, "%s", away->cause);
    }
}

gw_status gw_job_admit_rank(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at,
                            gw_error *error) {
    const Gw__FixedRank *asked = join->fixed;
    if (!job->fixed || (job->generation && !gw_job_find_absentee(job, node->process_id)))
        return gw_fail(error, GW_INVALID, "a job named %s is already running", job->name);
    if (asked->world != job->slots) {
        gw_job_compare_join(job, join, node->label, error);
        if (asked->rank < job->slots)
            job->hearers[asked->rank] = node->process_id;
        gw_job_end(job, error, at);
        return GW_INVALID;
    }
    const gw_node *holder = holder_of(job, asked->rank);
    if (holder)
        return gw_fail(error, GW_INVALID, "rank %u of job %s is taken, by %s", asked->rank,
                       job->name, holder->label);
    GW_TRY(gw_job_seat(job, node, at, error));
    node->member.rank = asked->rank;
    job->hearers[asked->rank] = node->process_id;
    gw_job_joined(job, node, join, at);
    node->member.is_waiting = !join->position || !join->position->job_id; /* for its first plan */
    return GW_OK;
}

/* One that comes back may still be owed the last commit. One that is new would otherwise found the
 * job anew, and wait for ranks that have already given up. */
const gw_error *gw_job_verdict_for_latecomer(gw_job *job, gw_node *node, const Gw__Join *join,
                                             gw_moment at) {
    const Gw__FixedRank *asked = join->fixed;
    if (!gw_job_has_ended(job))
        return NULL;
    if (join->position && join->position->job_id == job->terms.id) {
        gw_job_take_position(job, node, join->position);
        gw_job_catch_up(job, node, at);
        return &job->verdict;
    }
    if (!job->hearers || asked->world != job->slots)
        return NULL;
    if (job->hearers[asked->rank] == node->process_id) /* it never had a plan, with the job's id */
        return &job->verdict;
    if (job->verdict.status != GW_INVALID || job->hearers[asked->rank] ||
        at.now_ms - job->moved_ms > job->timeout_ms)
        return NULL;
    job->hearers[asked->rank] = node->process_id;
    return &job->verdict;
}

void gw_job_list_ranks(const gw_job *job, uint64_t *process_ids) {
    GW_EACH_MEMBER (job, node)
        process_ids[node->member.rank] = node->process_id;
    for (size_t i = 0; i < job->absentee_count; i++)
        if (!job->absentees[i].is_server && job->absentees[i].rank < job->slots)
            process_ids[job->absentees[i].rank] = job->absentees[i].process_id;
}

static bool is_any_rank_away(const gw_job *job) {
    for (size_t i = 0; i < job->absentee_count; i++)
        if (!job->absentees[i].is_server)
            return true;
    return false;
}

static bool were_all_heard_after(const gw_job *job, int64_t moment_ms) {
    GW_EACH_MEMBER (job, node)
        if (node->heard_ms <= moment_ms)
            return false;
    return !is_any_rank_away(job);
}

static void end_as_it_was_left(gw_job *job, gw_moment at) {
    if (job->is_under_way)
        job->planned_count = job->slots;
    gw_job_end(job, &job->leaving.reason, at);
}

/* A rank's failure may only be the echo of another's death, as in a collective of the program's
 * own. So that verdict waits for a sign of life from the others, unless one of them waits for it.
 */
static void end_if_known(gw_job *job, gw_moment at) {
    gw_leaving *leaving = &job->leaving;
    bool is_step_wanted = gw_job_is_anyone_waiting(job);
    if (is_step_wanted && leaving->reason.status == GW_OK)
        leaving->reason.status = GW_FAILED;
    if (is_any_rank_away(job))
        return;
    if (job->member_count == 0 || is_step_wanted ||
        (leaving->reason.status != GW_OK && were_all_heard_after(job, leaving->since_ms)))
        end_as_it_was_left(job, at);
}

static void note_reason(gw_job *job, const gw_error *reason, gw_moment at) {
    gw_leaving *leaving = &job->leaving;
    if (leaving->has_begun && (leaving->reason.status != GW_OK || reason->status == GW_OK))
        return;
    *leaving = (gw_leaving){true, *reason, at.now_ms};
    for (size_t i = 0; reason->status != GW_OK && i < job->absentee_count; i++)
        gw_append(job->absentees[i].cause, sizeof job->absentees[i].cause, "; then %s",
                  reason->message);
}

/* With no `failure`, it has left of its own accord. Gives what is to be said of that. */
static gw_error rank_left(gw_job *job, gw_node *node, const Gw__Failure *failure, gw_moment at) {
    gw_error reason;
    if (failure) {
        gw_error_from_fault(&reason, failure->fault);
        gw_error_prefix(&reason, "%s", node->label);
    } else {
        gw_error_set(&reason, gw_job_is_anyone_waiting(job) ? GW_FAILED : GW_OK,
                     "%s left after step %" PRIu64, node->label, job->step);
    }
    note_reason(job, &reason, at);
    gw_job_unseat(job, node, at);
    gw_job_drop_servers(job, at); /* also a brittle job's, or a rank might wait for them for ever */
    end_if_known(job, at);
    if (gw_job_has_ended(job))
        return reason;
    gw_job_log(job, GW_LOG_INFO, at, "step=%" PRIu64 " %s", job->step, reason.message);
    gw_job_store(job, at);
    gw_effects_publish(at.effects, job->name);
    return reason;
}

static bool wants_next_step(const gw_job *job, const Gw__NodeMessage *message) {
    return (message->kind_case == GW__NODE_MESSAGE__KIND_HEARTBEAT &&
            message->heartbeat->step > job->step) ||
           (message->kind_case == GW__NODE_MESSAGE__KIND_REPORT &&
            message->report->step > job->step);
}

bool gw_job_rank_said(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    bool has_failed = message->kind_case == GW__NODE_MESSAGE__KIND_FAILURE;
    if (has_failed || message->kind_case == GW__NODE_MESSAGE__KIND_FINISHED) {
        gw_error reason = rank_left(job, node, has_failed ? message->failure : NULL, at);
        gw_effects_send(at.effects, node->peer,
                        gw_effects_pack_release(at.effects, job->terms.id, &reason));
        return true;
    }
    if (!job->leaving.has_begun || !wants_next_step(job, message))
        return false;
    node->member.is_waiting = true;
    end_if_known(job, at);
    return true;
}

void gw_job_rank_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    if (!why) {
        rank_left(job, node, NULL, at);
        return;
    }
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_LINK_LOST, at.now_ms - node->heard_ms};
    gw_error_set(&upset.cause, GW_FAILED, "lost %s after step %" PRIu64 ": %s", node->label,
                 job->step, why);
    const gw_error *earlier = &job->leaving.reason;
    if (earlier->status != GW_OK && !is_any_rank_away(job)) {
        gw_job_conclude(job, at, earlier->status, "%s; then %s", earlier->message,
                        upset.cause.message);
        return;
    }
    if (job->is_brittle || upset.detect_ms >= job->terms.lease_ms) {
        gw_job_end(job, &upset.cause, at);
        return;
    }
    upset.detect_ms = 0;
    gw_job_recover_from(job, &upset, at);
    gw_job_unseat(job, node, at);
    gw_absentee *away = gw_job_await(job, node->process_id, at.now_ms + RETURN_MS, at);
    if (away) {
        away->rank = node->member.rank;
        gw_format(away->cause, sizeof away->cause, "%s", upset.cause.message);
    }
}

/* Ranks that are still there a lease later have done every step, and are alive. They may be about
 * to ask for the name themselves, and must not keep it for ever. */
bool gw_job_keeps_name_from(gw_job *job, const gw_node *node, int64_t asked_ms, gw_moment at) {
    if (!job->leaving.has_begun || gw_job_has_ended(job) ||
        gw_job_find_absentee(job, node->process_id))
        return false;
    if (at.now_ms - asked_ms >= job->terms.lease_ms && were_all_heard_after(job, asked_ms))
        end_as_it_was_left(job, at);
    return true;
}

static bool fail_if_any_is_behind(gw_job *job, gw_moment at) {
    GW_EACH_MEMBER (job, node) {
        if (!gw_job_is_held_by(job, node)) {
            gw_job_conclude(job, at, GW_FAILED,
                            "%s is at step %" PRIu64 ", and cannot reach the job's step %" PRIu64,
                            node->label, node->member.step, job->step);
            return true;
        }
    }
    return false;
}

/* Only the status says so: to the ranks that are still at work, this wait is no news. */
static void await_leaving(gw_job *job, gw_moment at) {
    if (!is_any_rank_away(job) && fail_if_any_is_behind(job, at))
        return;
    end_if_known(job, at);
    if (gw_job_has_ended(job))
        return;
    if (job->member_count > 0)
        gw_job_is_held_up(job, "%s to leave too", job->members[0]->label);
    else
        gw_job_is_held_up(job, "a rank that is away to come back and leave");
    gw_format(job->waiting_for, sizeof job->waiting_for, "%s", job->obstacle);
}

bool gw_job_await_ranks(gw_job *job, gw_moment at) {
    if (job->leaving.has_begun) {
        await_leaving(job, at);
        return true;
    }
    if (job->member_count < job->slots) {
        uint32_t late = 0;
        while (holder_of(job, late))
            late++;
        return gw_job_is_held_up(job, "rank %u (%u of %u ranks have joined)", late,
                                 job->member_count, job->slots);
    }
    return fail_if_any_is_behind(job, at);
}
