/* From the end of one plan to the next: the stages, in the order in which each needs the last. */
#include <inttypes.h>

#include "server/coordinator/core/job_state.h"

static const gw_error handed_over = {GW_FAILED, "it has handed its work over"};

static void forget_absentee(gw_job *job, size_t index) {
    job->absentees[index] = job->absentees[--job->absentee_count];
}

static void check_absentees(gw_job *job, const gw_offering *offering, gw_moment at) {
    for (uint32_t i = 0; job->absentee_count > 0 && i < offering->server_count; i++) {
        const gw_absentee *back = gw_job_find_absentee(job, offering->servers[i]->process_id);
        if (back)
            forget_absentee(job, (size_t)(back - job->absentees));
    }
    const gw_absentee *first = NULL; /* of the ranks: the others may have left because of it */
    for (size_t i = 0; job->fixed && i < job->absentee_count; i++) {
        const gw_absentee *away = &job->absentees[i];
        if (!away->is_server && (!first || away->until_ms < first->until_ms))
            first = away;
    }
    if (first && at.now_ms >= first->until_ms)
        gw_job_conclude(job, at, GW_FAILED, "%s", first->cause);
    for (size_t i = job->absentee_count; i-- > 0 && !gw_job_has_ended(job);)
        if (at.now_ms >= job->absentees[i].until_ms)
            forget_absentee(job, i);
}

/* Any of them may have had a commit that the others still wait for. */
static bool await_absent_workers(gw_job *job, gw_moment at) {
    uint32_t away = 0;
    for (size_t i = 0; i < job->absentee_count; i++)
        away += !job->absentees[i].is_server;
    if (away == 0 || job->fixed)
        return false;
    return gw_job_is_held_up(job, "%u of the last plan's workers to come back", away);
}

static void let_go(gw_job *job, gw_node *node, gw_moment at) {
    if (gw_job_is_held_by(job, node))
        gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_NODE_DRAINED, at, "%s was drained",
                          node->label);
    gw_job_release(job, node, &handed_over, at);
}

/* A worker without the replica has nothing to hand over; unless it has yet to say what it has. */
static void let_idlers_go(gw_job *job, gw_moment at) {
    for (uint32_t i = job->member_count; i-- > 0;) {
        gw_node *node = job->members[i];
        if (node->is_draining && !gw_job_is_held_by(job, node) &&
            (node->member.has_joined || gw_job_count_holders(job) > 0 || !job->is_anchored))
            let_go(job, node, at);
    }
}

static bool await_workers(gw_job *job, uint32_t count, gw_moment at) {
    uint32_t least = gw_job_is_at_last_step(job) ? 1 : gw_job_least_workers(job);
    if (count >= least)
        return false;
    gw_job_is_held_up(job, "workers (%u of %u)", count, least);
    gw_job_wait_for(job, job->obstacle, at);
    return true;
}

/* Going back can wait until it is of use, and the replica may turn up meanwhile. */
static bool secure_replica(gw_job *job, gw_moment at) {
    return (gw_job_count_holders(job) == 0 && await_workers(job, job->member_count, at)) ||
           gw_job_find_replica(job, at);
}

static bool close_if_doomed(gw_job *job, gw_moment at) {
    if (job->coming_verdict.status == GW_OK)
        return false;
    if (gw_job_count_holders(job) == 0 ||
        !(gw_job_compare_replicas(job, at) || gw_job_save(job, at)))
        gw_job_end(job, &job->coming_verdict, at);
    return true;
}

/* The model is on disk, so this needs no worker. */
static bool finalize_if_saved(gw_job *job, gw_moment at) {
    if (!job->digest[0] || job->saving.durable_step != job->steps)
        return false;
    gw_job_enter(job, GW_PHASE_CLOSING, at);
    gw_job_ask_output(job, GW_OUTPUT_FINALIZE, at);
    return true;
}

/* Only a model that the replicas agree on is kept. */
static bool finish_if_done(gw_job *job, gw_moment at) {
    if (!gw_job_is_at_last_step(job))
        return false;
    GW_EACH_MEMBER (job, node)
        if (gw_job_is_held_by(job, node))
            gw_format(job->digest, sizeof job->digest, "%s", node->member.digest);
    if (!job->digest[0])
        gw_job_conclude(job, at, GW_FAILED, "its workers gave no digest of the weights");
    else if (!job->saves)
        gw_job_conclude(job, at, GW_OK, "digest %s", job->digest);
    else if (!finalize_if_saved(job, at))
        gw_job_save(job, at);
    return true;
}

static bool hand_over(gw_job *job, gw_moment at) {
    uint32_t staying = 0, leaving = 0;
    GW_EACH_MEMBER (job, node)
        *(node->is_draining ? &leaving : &staying) += gw_job_is_held_by(job, node);
    if (leaving > 0 && staying == 0 && gw_job_save(job, at))
        return true;
    for (uint32_t i = job->member_count; leaving > 0 && i-- > 0;)
        if (job->members[i]->is_draining)
            let_go(job, job->members[i], at);
    return false;
}

static void shed_surplus(gw_job *job, gw_moment at) {
    for (uint32_t holders = gw_job_count_holders(job); holders > job->slots; holders--) {
        gw_node *node = gw_job_slowest(job);
        if (node) {
            gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_WORKER_SLOW, at,
                              "%s was slow, and gave its place to a spare", node->label);
            gw_job_bar(job, node, at);
        }
        for (uint32_t i = job->member_count; !node && i-- > 0;)
            node = gw_job_is_held_by(job, job->members[i]) ? job->members[i] : NULL;
        gw_job_release(job, node, &(gw_error){GW_FAILED, "the job has enough workers"}, at);
    }
}

static bool staff(gw_job *job, gw_moment at) {
    shed_surplus(job, at);
    uint32_t holders = gw_job_count_holders(job);
    GW_EACH_MEMBER (job, node)
        if (!node->member.has_joined && job->member_count >= gw_job_least_workers(job) &&
            (holders < gw_job_least_workers(job) || job->generation == 0))
            return gw_job_is_held_up(job, "%s to load the model and the data", node->label);
    return await_workers(job, holders, at);
}

static uint32_t choose_servers(const gw_job *job, gw_offering *offering, gw_moment at) {
    uint32_t count = gw_job_sift(job, offering->servers, offering->server_count, false, at);
    if (count > 0 || gw_job_has_plan(job))
        return GW_MIN(count, GW_SERVER_LIMIT);
    count = gw_job_sift(job, offering->servers, offering->server_count, true, at);
    if (job->lack_of_room[0] && count < offering->server_count)
        return 0; /* fewer would each need more */
    return GW_MIN(count, GW_SERVER_LIMIT);
}

static void plan_if_served(gw_job *job, gw_offering *offering, gw_moment at) {
    uint32_t count = choose_servers(job, offering, at);
    if (count > 0 && job->absentee_count > 0) {
        gw_job_is_held_up(job, "the last plan's servers to come back");
    } else if (count > 0) {
        gw_job_plan(job, offering->servers, count, at);
    } else if (job->lack_of_room[0] && offering->server_count > 0) {
        gw_job_is_held_up(job, "room on %s", job->lack_of_room);
        gw_job_wait_for(job, job->obstacle, at);
    } else {
        gw_job_is_held_up(job,
                          offering->server_count ? "a server that has not just failed it"
                                                 : "a server that knows the codec %s (0 of 1)",
                          gw_codec_names[job->coding.codec]);
        if (job->generation)
            gw_job_wait_for(job, job->obstacle, at);
    }
}

static bool is_transferring(const gw_job *job) {
    GW_EACH_MEMBER (job, node)
        if (node->member.order && (node->member.order_kind == GW__ORDER_KIND__ORDER_KIND_FETCH ||
                                   node->member.order_kind == GW__ORDER_KIND__ORDER_KIND_RESTORE))
            return true;
    return false;
}

static bool await_offers(gw_job *job, gw_moment at) {
    return gw_job_await_orders(job, GW__ORDER_KIND__ORDER_KIND_OFFER) ||
           gw_job_await_orders(job, GW__ORDER_KIND__ORDER_KIND_SAVE);
}

static void regroup(gw_job *job, gw_offering *offering, gw_moment at) {
    static bool (*const trainer_stages[])(gw_job *, gw_moment) = {finalize_if_saved,
                                                                  close_if_doomed,
                                                                  await_absent_workers,
                                                                  gw_job_pause_if_empty,
                                                                  secure_replica,
                                                                  gw_job_compare_replicas,
                                                                  gw_job_complete_validation,
                                                                  finish_if_done,
                                                                  gw_job_pause_once_saved,
                                                                  gw_job_save_if_wanted,
                                                                  gw_job_spread_replica,
                                                                  hand_over,
                                                                  await_offers,
                                                                  staff};
    bool must_wait = job->fixed && gw_job_await_ranks(job, at);
    for (size_t i = 0; !job->fixed && !must_wait && i < GW_COUNT(trainer_stages); i++)
        must_wait = trainer_stages[i](job, at);
    gw_chronicle_transfer(&job->chronicle, is_transferring(job), at);
    if (!must_wait)
        plan_if_served(job, offering, at);
}

/* A worker that comes back to find its place taken is a spare. */
static void look_for_better_plan(gw_job *job, gw_offering *offering, gw_moment at) {
    bool is_better = job->is_pausing || choose_servers(job, offering, at) > job->server_count;
    uint32_t seats = job->slots + (gw_job_slowest(job) != NULL);
    GW_EACH_MEMBER (job, node) {
        is_better |= node->is_draining;
        seats -= node->member.slot_count > 0 && !node->is_draining;
    }
    for (uint32_t i = job->member_count; i-- > 0;) {
        gw_node *node = job->members[i];
        if (node->member.has_joined && node->member.slot_count == 0 && seats == 0)
            gw_job_release(job, node, &(gw_error){GW_FAILED, "the job has enough workers"}, at);
        else if (node->member.has_joined && node->member.slot_count == 0)
            is_better = true, seats--;
    }
    for (uint32_t i = 0; i < job->server_count; i++)
        is_better |= job->servers[i].node->is_draining;
    if (is_better)
        gw_job_want_new_plan(job, at);
}

void gw_job_advance(gw_job *job, gw_offering *offering, gw_moment at) {
    check_absentees(job, offering, at);
    if (job->phase >= GW_PHASE_CLOSING) {
        gw_job_close_if_saved(job, at);
        return;
    }
    GW_EACH_MEMBER (job, node)
        gw_job_catch_up(job, node, at);
    if (!job->fixed && !await_absent_workers(job, at))
        let_idlers_go(job, at);
    gw_job_recruit(job, offering, at);
    if (gw_job_has_plan(job))
        look_for_better_plan(job, offering, at);
    else if (job->phase == GW_PHASE_REGROUPING)
        regroup(job, offering, at);
}
