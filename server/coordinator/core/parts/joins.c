#include "server/coordinator/core/parts/joins.h"

enum {
    SHORT_WAIT_MS = 250,
    CATCH_UP_WAIT_MS = 1000,
    START_WAIT_MS = 10000,
    DOUBLINGS = 6
};

/* What a link of 1 Gbit/s carries in the short wait. */
#define SMALL_STATE_BYTES (30 * GW_MIB)

static bool is_fetching(const gw_node *node) {
    return gw_member_has_order(node, GW_ORDER(FETCH));
}

static bool is_following(const gw_node *node) {
    return node->member.order_kind == GW_ORDER(FETCH) ||
           node->member.order_kind == GW_ORDER(CATCH_UP);
}

/* A fetch is void once its round of transfers is over. A replica that has arrived is not. */
bool gw_joins_is_on_its_way(const gw_joins *joins, const gw_node *node) {
    const gw_member *member = &node->member;
    const gw_replicas *replica = joins->replica;
    return member->fetch_order && member->followed_step == replica->step &&
           member->followed_chain == replica->chain && is_following(node) &&
           (!is_fetching(node) || member->transfer_round == replica->transfer_round) &&
           (member->order || member->has_replica);
}

/* Any other order ends the replays, and its answer says where the member stands. */
bool gw_joins_may_be_ahead(const gw_node *node) {
    return node->member.has_new_commits && node->member.has_replica && is_following(node);
}

bool gw_joins_has_fetcher(const gw_joins *joins) {
    GW_EACH_MEMBER (joins->replica->members, node)
        if (is_fetching(node) && gw_joins_is_on_its_way(joins, node))
            return true;
    return false;
}

/* Senders offer one step at a time, so a later newcomer waits until the earlier ones have theirs.
 */
bool gw_joins_wants_new_plan(const gw_joins *joins, const gw_node *node) {
    if (node->member.is_follower && gw_joins_is_on_its_way(joins, node))
        return node->member.is_near;
    return !gw_joins_has_fetcher(joins);
}

void gw_joins_admit(gw_node *node, const Gw__Join *join) {
    node->member.can_follow = join->can_follow;
}

static bool can_send(const gw_replicas *replica, const gw_node *node, bool may_be_saving) {
    return gw_replicas_is_held_by(replica, node) &&
           (!node->member.order || (may_be_saving && gw_member_has_order(node, GW_ORDER(SAVE))));
}

/* One sender is enough, since newcomers pass the pieces on among themselves. The longest-standing
 * has slot 0 as a rule, and so has the memory for a copy, which it keeps for checkpoints. After a
 * round that came to nothing the next holder has its turn. If all holders are uploading before they
 * leave, one stops for the newcomer, since the upload may not end in time. */
gw_node *gw_joins_choose_sender(gw_joins *joins) {
    const gw_replicas *replica = joins->replica;
    uint32_t idle = 0, idle_or_saving = 0;
    GW_EACH_MEMBER (replica->members, node) {
        if (!gw_replicas_is_held_by(replica, node))
            continue;
        if (node->member.transfer_round == replica->transfer_round &&
            node->member.order_kind != GW_ORDER(FETCH))
            return NULL;
        idle += can_send(replica, node, false);
        idle_or_saving += can_send(replica, node, true);
    }
    uint32_t holders = idle ? idle : idle_or_saving;
    if (holders == 0)
        return NULL;
    joins->sender_turn += joins->is_sender_in_doubt;
    joins->is_sender_in_doubt = true;
    uint32_t place = joins->sender_turn % holders;
    GW_EACH_MEMBER (replica->members, node)
        if (can_send(replica, node, idle == 0) && place-- == 0)
            return node;
    return NULL;
}

void gw_joins_begin(gw_joins *joins, gw_node *node) {
    gw_member *member = &node->member;
    member->fetch_order = member->order;
    member->followed_step = joins->offered_step = joins->replica->step;
    member->followed_chain = joins->offered_chain = joins->replica->chain;
    member->is_follower = member->is_near = member->has_followed = false;
    member->has_new_commits = false;
    member->remaining_ms = 0;
}

void gw_joins_note_called(gw_node *node) {
    node->member.has_new_commits = false;
}

bool gw_joins_take_news(gw_joins *joins, gw_node *node, const Gw__Following *news) {
    gw_member *member = &node->member;
    if (!member->fetch_order || news->order != member->fetch_order)
        return false;
    member->is_near = !news->fault;
    member->remaining_ms = (int64_t)GW_MIN(news->remaining_ms, INT32_MAX);
    if (news->fault) {
        member->fetch_order = 0;
        member->failed_joins++;
        joins->is_sender_in_doubt &= news->fault->cause != GW__CAUSE__CAUSE_TIMEOUT;
    }
    return true;
}

void gw_joins_forbid_replays(gw_node *node) {
    node->member.can_follow = node->member.has_followed = false;
    node->member.fetch_order = 0;
}

/* A job that has just been loaded has no speed to lose, and would start on few workers. */
static int64_t patience_ms(const gw_joins *joins, const gw_node *node, int64_t step_ms,
                           uint64_t state_bytes) {
    const gw_replicas *replica = joins->replica;
    if (!is_fetching(node))
        return (GW_MAX(step_ms, CATCH_UP_WAIT_MS) + 2 * node->member.remaining_ms)
               << GW_MIN(node->member.late_answers, DOUBLINGS);
    if (node->member.has_followed)
        return 0;
    if (replica->commit.step == 0)
        return START_WAIT_MS;
    return state_bytes <= SMALL_STATE_BYTES ? SHORT_WAIT_MS : 0;
}

bool gw_joins_is_worth_waiting(gw_joins *joins, const gw_node *node, int64_t step_ms,
                               uint64_t state_bytes, gw_moment at) {
    if (!joins->waiting_since_ms)
        joins->waiting_since_ms = at.now_ms;
    return at.now_ms - joins->waiting_since_ms < patience_ms(joins, node, step_ms, state_bytes);
}

size_t gw_joins_start_plan(gw_joins *joins, uint64_t *ids) {
    size_t count = 0;
    joins->waiting_since_ms = 0;
    GW_EACH_MEMBER (joins->replica->members, node) {
        gw_member *member = &node->member;
        if (member->slot_count > 0 && member->fetch_order)
            joins->is_sender_in_doubt = false;
        member->is_follower = member->slot_count == 0 && gw_joins_is_on_its_way(joins, node);
        member->has_followed = member->is_follower;
        member->late_answers += member->is_near && gw_member_has_order(node, GW_ORDER(CATCH_UP));
        member->is_near = false;
        member->has_new_commits &= member->slot_count == 0;
        if (member->is_follower)
            ids[count++] = node->process_id;
        else
            member->fetch_order = 0;
        if (member->slot_count > 0)
            member->failed_joins = member->late_answers = 0;
    }
    return count;
}

void gw_joins_committed(const gw_joins *joins) {
    GW_EACH_MEMBER (joins->replica->members, node) {
        if (node->member.is_follower) {
            node->member.has_new_commits = true;
            node->member.followed_step = joins->replica->step;
            node->member.followed_chain = joins->replica->chain;
        }
    }
}
