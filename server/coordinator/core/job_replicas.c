/* Which workers hold the job's replica, and how the others come to. */
#include <inttypes.h>
#include <string.h>

#include "common/base/random.h"
#include "common/wire/digest.h"
#include "server/coordinator/core/job_state.h"

enum {
    SOURCES_FOR_EACH = 3, /* as many as a receiver of an artifact pulls from */
    DEVIATION_LIMIT = 3
};

#define ORDER(KIND) ((Gw__Order){.kind = GW__ORDER_KIND__ORDER_KIND_##KIND})

/* A trainer that does not recover does by itself what it can be ordered to, but for saving. */
void gw_job_order(gw_job *job, gw_node *node, Gw__Order order, gw_moment at) {
    gw_member *member = &node->member;
    if (member->order && member->order_kind == GW__ORDER_KIND__ORDER_KIND_OFFER)
        member->transfer_round = 0; /* this calls the offer off, so it has to be asked for again */
    order.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__order__descriptor);
    order.job_id = job->terms.id;
    order.number = member->order = ++job->last_order;
    member->order_kind = order.kind;
    member->moved_ms = at.now_ms;
    member->held_generation = 0;
    if (order.kind == GW__ORDER_KIND__ORDER_KIND_RESTORE ||
        order.kind == GW__ORDER_KIND__ORDER_KIND_FETCH) {
        member->has_replica = false;
        member->restored_round = 0;
        gw_job_forget_saver(job, node);
    }
    Gw__Collect collect = GW__COLLECT__INIT;
    collect.job_id = job->terms.id;
    if (node->recovers)
        gw_effects_tell(at.effects, node->peer, GW_TO_NODE(ORDER, order, &order));
    else if (order.kind == GW__ORDER_KIND__ORDER_KIND_SAVE)
        gw_effects_tell(at.effects, node->peer, GW_TO_NODE(COLLECT, collect, &collect));
}

bool gw_job_await_orders(gw_job *job, Gw__OrderKind kind) {
    static const char *const tasks[] = {"to say where it stands",
                                        "to load a checkpoint or the start",
                                        "to offer its replica",
                                        "to fetch the replica",
                                        "to validate",
                                        "to upload a checkpoint"};
    GW_EACH_MEMBER (job, node)
        if (node->member.order && node->member.order_kind == kind)
            return gw_job_is_held_up(job, "%s %s", node->label, tasks[kind]);
    return false;
}

/* Only after a restart can a worker be ahead of the job. One from before the last plan, or from
 * before a return to a checkpoint, has no say. */
void gw_job_take_position(gw_job *job, gw_node *node, const Gw__Position *position) {
    gw_member *member = &node->member;
    const Gw__Report *report = position->report;
    member->has_replica = position->has_replica;
    member->step = position->step;
    member->chain = position->chain;
    member->held_generation = report && report->step == position->step + 1 ? report->generation : 0;
    member->held_digest = report ? report->digest : 0;
    if (job->phase == GW_PHASE_REGROUPING && job->generation && position->has_replica &&
        position->generation >= job->generation && position->step > job->step &&
        (job->fixed || position->step <= job->steps)) {
        job->step = position->step;
        job->chain = position->chain;
        job->fingerprint = job->commit.step = job->validation_count = 0;
        job->transfer_round++;
    }
    if (position->commit && position->commit->step == job->step && gw_job_is_held_by(job, node))
        gw_job_keep_commit(job, position->commit);
}

/* Finishes a commit that was only half delivered. */
void gw_job_catch_up(gw_job *job, gw_node *node, gw_moment at) {
    gw_member *member = &node->member;
    if (!member->held_generation || member->step + 1 != job->step ||
        job->commit.step != job->step ||
        gw_random(member->chain, member->held_digest) != job->chain)
        return;
    Gw__Commit commit = job->commit;
    commit.generation = member->held_generation;
    commit.is_checkpoint = false;
    commit.ends_plan = true;
    gw_effects_tell(at.effects, node->peer, GW_TO_NODE(COMMIT, commit, &commit));
    member->step = job->step;
    member->chain = job->chain;
    member->held_generation = 0;
    member->is_waiting = false;
}

/* At the end only the weights count, and a replica from final/ has nothing else. */
static void take_fingerprint(gw_member *member, uint64_t fingerprint, const char *digest) {
    gw_format(member->digest, sizeof member->digest, "%s", digest);
    member->fingerprint = digest[0] ? gw_digest_memory(digest, strlen(digest), 0) : fingerprint;
    member->is_inspected = true;
    member->order = 0;
}

void gw_job_answered(gw_job *job, gw_node *node, const Gw__Position *position, gw_moment at) {
    gw_member *member = &node->member;
    if (!member->order || position->order != member->order)
        return;
    gw_job_take_position(job, node, position);
    member->validates = position->validates;
    if (member->order_kind == GW__ORDER_KIND__ORDER_KIND_SAVE)
        gw_job_forget_saver(job, node);
    take_fingerprint(member, position->fingerprint, position->digest);
    job->moved_ms = at.now_ms;
}

void gw_job_finished(gw_job *job, gw_node *node, const Gw__Finished *finished, gw_moment at) {
    gw_member *member = &node->member;
    if (job->phase != GW_PHASE_REGROUPING || job->fixed || node->recovers)
        return;
    if (!member->has_joined && finished->restored_step > 0) {
        member->has_joined = member->has_replica = job->saves = true;
        member->step = job->steps = finished->restored_step;
        member->restored_round = job->survey_round;
    }
    if (member->has_joined && member->step == job->steps && !member->digest[0])
        take_fingerprint(member, 0, finished->digest);
}

/* Whoever holds an older or a deviant replica can then no longer claim to be ahead. */
static void turn_the_page(gw_job *job, gw_moment at) {
    if (job->generation == 0)
        return;
    job->generation = ++*job->terms.generation;
    gw_job_store(job, at);
}

static void go_back_to(gw_job *job, const gw_node *first, gw_moment at) {
    const gw_member *restored = &first->member;
    uint64_t reached = GW_MAX(job->step, job->recorded_step);
    if (reached > restored->step) {
        char place[48] = "the start";
        if (restored->step)
            gw_format(place, sizeof place, "the checkpoint of step %" PRIu64, restored->step);
        Gw__Event *event = gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_ROLLED_BACK, at,
                                             "no sound replica is left: going back to %s", place);
        if (event)
            event->steps_lost = reached - restored->step;
    } else {
        gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_WORKER_JOINED, at,
                          "%s joined, and loaded step %" PRIu64, first->label, restored->step);
    }
    job->resumed_step =
        job->generation ? GW_MIN(job->resumed_step, restored->step) : restored->step;
    job->step = restored->step;
    job->chain = restored->chain;
    job->fingerprint = job->commit.step = 0;
    job->digest[0] = '\0';
    job->is_anchored = true;
    job->survey_round++;
    job->transfer_round++;
    job->validation_count = 0;
    memset(job->validations, 0, job->slots * sizeof *job->validations);
    gw_job_begin_output(job, at);
    turn_the_page(job, at);
}

static bool await_survey(gw_job *job, gw_moment at) {
    if (job->surveyed_round == job->survey_round)
        return false;
    if (job->asked_round == job->surveyed_round) {
        job->asked_round = job->survey_round;
        gw_job_ask_output(job, GW_OUTPUT_SURVEY, at);
    }
    return gw_job_is_held_up(job, "the coordinator's disk to list the checkpoints");
}

bool gw_job_is_mourning(const gw_job *job, gw_moment at) {
    return at.now_ms < job->mourned_until_ms &&
           GW_MAX(job->step, job->recorded_step) > job->saving.durable_step;
}

/* What comes after the last step has no slots to count losses by, and may kill just as surely. */
static bool has_fallen_too_often(gw_job *job, const gw_node *first, gw_moment at) {
    if (!gw_job_is_at_last_step(job) || first->member.step >= job->steps ||
        ++job->falls < job->attempts)
        return false;
    const gw_chronicle *chronicle = &job->chronicle;
    gw_job_conclude(job, at, GW_FAILED,
                    "every replica was lost after the last step %u times (workers.attempts); the "
                    "last time: %s",
                    job->falls,
                    chronicle->count ? chronicle->events[chronicle->count - 1]->cause : "");
    return true;
}

/* Programs may each have begun with other weights, so one restores and the others fetch from it. */
static bool needs_restorer(const gw_job *job) {
    GW_EACH_MEMBER (job, node)
        if (node->member.restored_round == job->survey_round)
            return false;
    return true;
}

/* Until a worker has loaded a checkpoint, one that comes back with the replica still saves the
 * steps since. */
bool gw_job_find_replica(gw_job *job, gw_moment at) {
    if (gw_job_count_holders(job) > 0)
        return false;
    if (gw_job_is_mourning(job, at))
        return gw_job_is_held_up(job, "a worker that has the replica to come back");
    if (await_survey(job, at))
        return true;
    Gw__Order restore = ORDER(RESTORE);
    restore.checkpoints = job->history->checkpoints;
    restore.n_checkpoints = job->history->n_checkpoints;
    /* Once the job is under way, every checkpoint in its output is part of its own history. */
    restore.on_change =
        job->generation ? GW__ON_CHANGE__ON_CHANGE_CONTINUE : job->request->on_change;
    const gw_node *best = NULL, *loading = NULL;
    GW_EACH_MEMBER (job, node) {
        gw_member *member = &node->member;
        if (!member->has_joined) {
            loading = loading ? loading : node;
        } else if (member->restored_round != job->survey_round) {
            if (job->is_program && !needs_restorer(job))
                continue;
            gw_job_order(job, node, restore, at);
            member->restored_round = job->survey_round;
        } else if (member->has_replica && (!best || member->step > best->member.step)) {
            best = node;
        }
    }
    if (gw_job_await_orders(job, restore.kind))
        return true;
    if (!best || (loading && job->generation == 0))
        return gw_job_is_held_up(job, "%s to load the model and the data",
                                 loading ? loading->label : "a worker");
    if (has_fallen_too_often(job, best, at))
        return true;
    go_back_to(job, best, at);
    return false;
}

static bool has_vote(const gw_job *job, const gw_node *node) {
    return gw_job_is_held_by(job, node) && node->member.fingerprint;
}

static uint32_t count_votes(const gw_job *job, uint64_t fingerprint) {
    uint32_t votes = 0;
    GW_EACH_MEMBER (job, node)
        votes += has_vote(job, node) && node->member.fingerprint == fingerprint;
    return votes;
}

/* The first with the fingerprint that most have. `*rival` has another that as many have. */
static const gw_node *hold_vote(const gw_job *job, const gw_node **rival) {
    const gw_node *winner = NULL;
    uint32_t most = 0;
    GW_EACH_MEMBER (job, node) {
        if (!has_vote(job, node) ||
            (winner && node->member.fingerprint == winner->member.fingerprint))
            continue;
        uint32_t votes = count_votes(job, node->member.fingerprint);
        if (votes >= most)
            *rival = votes == most ? node : NULL;
        winner = votes > most ? node : winner;
        most = GW_MAX(most, votes);
    }
    return winner;
}

static void break_tie(gw_job *job, const gw_node *one, const gw_node *other, gw_moment at) {
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_REPLICA_DEVIATED};
    gw_error_set(&upset.cause, GW_FAILED,
                 "%s and %s have different weights after step %" PRIu64
                 ": suspect %s of one of them",
                 one->label, other->label, job->step, gw_job_suspect(job));
    if (++job->ties >= job->attempts || job->is_brittle) {
        gw_job_end(job, &upset.cause, at);
        return;
    }
    gw_job_recover_from(job, &upset, at);
    job->chain = gw_random(job->chain, 0); /* which nobody has */
    job->commit.step = 0;
    job->mourned_until_ms = at.now_ms;
    job->survey_round++;
    job->transfer_round++;
    turn_the_page(job, at);
}

static void set_aside(gw_job *job, gw_node *deviant, gw_moment at) {
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_REPLICA_DEVIATED};
    gw_error_set(&upset.cause, GW_FAILED,
                 "%s has different weights from the others after step %" PRIu64 ": suspect %s",
                 deviant->label, job->step, job->is_program ? gw_job_suspect(job) : "its hardware");
    deviant->member.has_replica = false;
    if (++deviant->member.deviations >= DEVIATION_LIMIT)
        gw_job_evict(job, deviant, &upset, at);
    else
        gw_job_recover_from(job, &upset, at);
}

/* Nothing is passed on or saved before this, so that a corrupt replica stays alone. */
bool gw_job_compare_replicas(gw_job *job, gw_moment at) {
    GW_EACH_MEMBER (job, node)
        if (gw_job_is_held_by(job, node) && !node->member.is_inspected && !node->member.order)
            gw_job_order(job, node, ORDER(INSPECT), at);
    if (gw_job_await_orders(job, GW__ORDER_KIND__ORDER_KIND_INSPECT))
        return true;
    const gw_node *rival = NULL, *winner = job->fingerprint ? NULL : hold_vote(job, &rival);
    if (rival) {
        break_tie(job, winner, rival, at);
        return gw_job_has_ended(job) || gw_job_find_replica(job, at);
    }
    if (winner && count_votes(job, winner->member.fingerprint) > 1)
        job->fingerprint = winner->member.fingerprint;
    bool any = false;
    for (uint32_t i = job->member_count; job->fingerprint && i-- > 0 && !gw_job_has_ended(job);) {
        gw_node *node = job->members[i];
        if (has_vote(job, node) && node->member.fingerprint != job->fingerprint) {
            set_aside(job, node, at);
            any = true;
        }
    }
    if (any && !gw_job_has_ended(job))
        turn_the_page(job, at);
    return gw_job_has_ended(job) || gw_job_count_holders(job) == 0;
}

static bool lacks_replica(const gw_job *job, const gw_node *node) {
    return node->member.has_joined && !gw_job_is_held_by(job, node);
}

bool gw_job_spread_replica(gw_job *job, gw_moment at) {
    char name[GW_ARTIFACT_NAME_BYTES];
    gw_format(name, sizeof name, "replica/%016" PRIx64 "/%" PRIu64 "/%016" PRIx64 "/%" PRIu64,
              job->terms.id, job->step, job->chain, job->transfer_round);
    Gw__Order offer = ORDER(OFFER), fetch = ORDER(FETCH);
    offer.artifact = fetch.artifact = name;
    fetch.step = job->step;
    fetch.chain = job->chain;
    fetch.generation = job->generation;
    uint32_t sources_wanted = 0;
    GW_EACH_MEMBER (job, node) {
        if (!lacks_replica(job, node))
            continue;
        if (job->is_brittle) {
            gw_job_conclude(job, at, GW_FAILED, "%s restored step %" PRIu64 ", and not %" PRIu64,
                            node->label, node->member.step, job->step);
            return true;
        }
        sources_wanted += SOURCES_FOR_EACH;
        bool is_fetching = node->member.order && node->member.order_kind == fetch.kind;
        if (is_fetching && node->member.transfer_round == job->transfer_round)
            continue;
        if (!is_fetching && node->member.deviations == 0)
            gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_WORKER_JOINED, at, "%s joined",
                              node->label);
        gw_job_order(job, node, fetch, at);
        node->member.transfer_round = job->transfer_round;
    }
    GW_EACH_MEMBER (job, node) {
        if (sources_wanted == 0 || !gw_job_is_held_by(job, node))
            continue;
        sources_wanted--;
        if (node->member.transfer_round != job->transfer_round && !node->member.order) {
            gw_job_order(job, node, offer, at);
            node->member.transfer_round = job->transfer_round;
        }
    }
    return gw_job_await_orders(job, fetch.kind);
}
