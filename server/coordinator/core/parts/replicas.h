/* The job's replica, which is the state after its last commit: which members hold it, and the
 * orders that inspect, load and copy it. */
#pragma once

#include "server/coordinator/core/parts/members.h"

typedef struct gw_replicas {
    const gw_spec *spec;
    const gw_members *members;
    bool exists; /* false until the first worker has loaded a checkpoint or the start */
    uint64_t step, chain;
    uint64_t generation;               /* of the latest plan; 0 before the first */
    uint64_t sound_generation;         /* a replica of an earlier one may be corrupt */
    uint64_t fingerprint;              /* that the holders agreed on at this step, or 0 */
    char digest[GW_SHA256_TEXT_BYTES]; /* of the final weights, once the holders agree */
    Gw__Commit commit;                 /* the last commit; valid if commit.step is not 0 */
    Gw__NonFinite commit_non_finite;
    int64_t grace_until_ms;  /* how long to wait for a lost holder, if no other is left */
    uint64_t transfer_round; /* rises when a transfer has to begin anew */
    uint64_t last_order;

    /* While no member holds the replica. */
    bool is_loss_stored;     /* the job's record has this step */
    bool may_return;         /* a holder may only be cut off, which is worth a longer wait */
    int64_t waited_since_ms; /* with enough workers to go on; valid if `is_waiting` */
    bool is_waiting;
} gw_replicas;

#define GW_ORDER(KIND) GW__ORDER_KIND__ORDER_KIND_##KIND

static inline bool gw_replicas_is_held_by(const gw_replicas *replica, const gw_node *node) {
    const gw_member *member = &node->member;
    return replica->exists && member->has_replica && member->step == replica->step &&
           member->chain == replica->chain;
}

static inline bool gw_replicas_is_final(const gw_replicas *replica) {
    return replica->exists && !gw_spec_is_fixed(replica->spec) &&
           replica->step == replica->spec->steps;
}

static inline uint64_t gw_replicas_next_step(const gw_replicas *replica) {
    return gw_spec_step_after(replica->spec, replica->step);
}

static inline bool gw_member_has_order(const gw_node *node, Gw__OrderKind kind) {
    return node->member.order && node->member.order_kind == kind;
}

uint32_t gw_replicas_count_holders(const gw_replicas *replica);
void gw_replicas_restore(gw_replicas *replica, const Gw__JobRecord *record, bool exists);
void gw_replicas_next_generation(gw_replicas *replica);
void gw_replicas_distrust_older(gw_replicas *replica); /* than the next generation */
void gw_replicas_start_grace(gw_replicas *replica, gw_moment at);
void gw_replicas_remove_member(gw_replicas *replica, const gw_node *node);
void gw_replicas_restart_transfers(gw_replicas *replica);
void gw_replicas_start_plan(gw_replicas *replica);

/* The job has reached this step, but does not know the chain. So no member counts as a holder until
 * the job follows or adopts it. */
void gw_replicas_lose_track(gw_replicas *replica, uint64_t step);

void gw_replicas_note_loss_stored(gw_replicas *replica);
void gw_replicas_expect_return(gw_replicas *replica);

/* The wait for a holder counts only while the job could go on without one. */
void gw_replicas_time_wait(gw_replicas *replica, gw_moment at);

/* For an elastic job: whether a position is sound, and further than any that a member holds. */
bool gw_replicas_is_behind(const gw_replicas *replica, const Gw__Position *position);
void gw_replicas_follow(gw_replicas *replica, const Gw__Position *position);

/* The member with the newest sound replica, provided that it is past `step`; or NULL. */
const gw_node *gw_replicas_find_newest(const gw_replicas *replica, uint64_t step);

/* Moves the job, and every member that has slots, on by a step with these results. */
void gw_replicas_advance(gw_replicas *replica, uint64_t results_digest);
void gw_replicas_keep_commit(gw_replicas *replica, const Gw__Commit *commit);

/* Sends the last commit to a member that holds that step's results but missed the commit. */
bool gw_replicas_resend_commit(const gw_replicas *replica, gw_node *node, gw_moment at);

/* `position` may be NULL. Between plans, a fixed job follows a rank that is ahead of it. */
void gw_replicas_take_position(gw_replicas *replica, gw_node *node, const Gw__Position *position,
                               bool is_between_plans);

/* `survey_round` matters only for RESTORE: it is the survey that listed the order's checkpoints. */
void gw_replicas_order(gw_replicas *replica, gw_node *node, Gw__Order order, uint64_t survey_round,
                       gw_moment at);
void gw_replicas_take_answer(gw_replicas *replica, gw_node *node, const Gw__Position *position,
                             bool is_between_plans);

/* The job goes on from what this member holds. */
void gw_replicas_adopt(gw_replicas *replica, const gw_node *node);

/* Compares the holders' fingerprints. Returns true for a tie, and then gives one of each side. */
bool gw_replicas_vote(gw_replicas *replica, const gw_node **one, const gw_node **other);
bool gw_replicas_deviates(const gw_replicas *replica, const gw_node *node);

/* For a member that deviates: a sound holder, if their devices explain the difference; or NULL. */
const gw_node *gw_replicas_find_unlike_holder(const gw_replicas *replica, const gw_node *deviant);

/* Each makes copies count as lost: one member's, or everyone's. */
void gw_replicas_discard_copy(gw_node *deviant);
void gw_replicas_discard_all(gw_replicas *replica, gw_moment at);

void gw_replicas_take_digest(gw_replicas *replica);

/* A holder whose program wants the replica's step to be the last, or NULL. Once the job's steps
 * have been cut to that, the other holders are inspected again, for the digest of their weights. */
const gw_node *gw_replicas_find_stopper(const gw_replicas *replica);
void gw_replicas_note_stop(gw_replicas *replica);
bool gw_replicas_needs_inspection(const gw_replicas *replica, const gw_node *node);
