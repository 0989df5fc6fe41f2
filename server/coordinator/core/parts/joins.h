/* Newcomers on their way to the replica. One that does not get it at once becomes a follower: the
 * job trains on, and the follower is sent each step's results and commit to replay. */
#pragma once

#include "server/coordinator/core/parts/replicas.h"

typedef struct gw_joins {
    const gw_replicas *replica;
    uint64_t offered_step, offered_chain; /* in the present round of transfers */
    uint32_t sender_turn;     /* which holder sends, counted from the longest-standing */
    bool is_sender_in_doubt;  /* no newcomer has shown yet whether that one can */
    int64_t waiting_since_ms; /* for newcomers, since the last plan; or 0 */
} gw_joins;

/* A member that has loaded the job, and lacks the replica. */
static inline bool gw_joins_is_newcomer(const gw_joins *joins, const gw_node *node) {
    return node->member.has_joined && !gw_replicas_is_held_by(joins->replica, node);
}

/* Whether it has, or is fetching, a replica and all that was committed since. */
bool gw_joins_is_on_its_way(const gw_joins *joins, const gw_node *node);

/* Whether it may have replayed steps beyond the one that it last told of. */
bool gw_joins_may_be_ahead(const gw_node *node);

/* Whether any member is fetching, so that the senders must keep their offers. */
bool gw_joins_has_fetcher(const gw_joins *joins);

/* Whether a member without slots would gain from the end of the present plan. */
bool gw_joins_wants_new_plan(const gw_joins *joins, const gw_node *node);

void gw_joins_admit(gw_node *node, const Gw__Join *join);

/* The holder that is to offer its replica; or NULL if one already does in this round. */
gw_node *gw_joins_choose_sender(gw_joins *joins);

/* Follows the member's FETCH, which is of the job's present step. */
void gw_joins_begin(gw_joins *joins, gw_node *node);

/* It has been ordered to catch up, and its answer will say how far it has come. */
void gw_joins_note_called(gw_node *node);

/* Returns false for news that is about an earlier attempt. */
bool gw_joins_take_news(gw_joins *joins, gw_node *node, const Gw__Following *news);

/* Its replays gave another state than the holders', so it will fetch while the job waits. */
void gw_joins_forbid_replays(gw_node *node);

/* Whether the job should wait on for newcomers that it could do without. `step_ms` is the time of
 * a long step, and `state_bytes` about the replica's size. */
bool gw_joins_is_worth_waiting(gw_joins *joins, const gw_node *node, int64_t step_ms,
                               uint64_t state_bytes, gw_moment at);

/* Chooses the next plan's followers. Writes their processes to `ids`, and returns their number. */
size_t gw_joins_start_plan(gw_joins *joins, uint64_t *ids);

/* Follows the replica's advance by a commit, which the plan's followers are sent. */
void gw_joins_committed(const gw_joins *joins);
