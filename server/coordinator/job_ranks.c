/* A job of fixed ranks. It needs every one of them, so it can only wait for one that is away. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "server/coordinator/job_state.h"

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

/* Leaving between steps is how such a job ends. */
void gw_job_rank_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    if (!why) {
        gw_job_conclude(job, at, gw_job_is_anyone_waiting(job) ? GW_FAILED : GW_OK,
                        "%s left after step %" PRIu64, node->label, job->step);
        return;
    }
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_LINK_LOST, at.now_ms - node->heard_ms};
    gw_error_set(&upset.cause, GW_FAILED, "lost %s after step %" PRIu64 ": %s", node->label,
                 job->step, why);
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

bool gw_job_await_ranks(gw_job *job, gw_moment at) {
    if (job->member_count < job->slots) {
        uint32_t late = 0;
        while (holder_of(job, late))
            late++;
        return gw_job_is_held_up(job, "rank %u (%u of %u ranks have joined)", late,
                                 job->member_count, job->slots);
    }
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
