#include "server/coordinator/core/parts/plan.h"

#include "common/base/memory.h"

/* For a pause, and for a node that has not given its grace period. */
#define UNKNOWN_NOTICE_MS 10000

gw_status gw_plan_allocate(gw_plan *plan, gw_error *error) {
    GW_TRY(GW_NEW(plan->slot_summers, plan->spec->slots, error));
    GW_TRY(GW_NEW(plan->slot_keepers, plan->spec->slots, error));
    return GW_NEW(plan->slot_members, plan->spec->slots, error);
}

void gw_plan_free(gw_plan *plan) {
    GW_DROP(plan->slot_members, free);
    GW_DROP(plan->slot_summers, free);
    GW_DROP(plan->slot_keepers, free);
    GW_DROP(plan->servers, free);
    GW_DROP(plan->server_ids, free);
    GW_DROP(plan->message, gw_wire_free);
}

gw_status gw_plan_restore(gw_plan *plan, const Gw__JobRecord *record, gw_error *error) {
    plan->worker_count = record->status->workers;
    plan->has_started = record->generation != 0;
    plan->server_id_count = gw_job_state_is_final(record->status->state)
                                ? record->status->servers
                                : (uint32_t)record->n_servers;
    plan->server_ids = gw_duplicate(record->servers, record->n_servers, sizeof(uint64_t), error);
    return plan->server_ids ? GW_OK : GW_EXHAUSTED;
}

gw_status gw_plan_assign(gw_plan *plan, gw_pace *pace, gw_node *const *servers, uint32_t count,
                         gw_error *error) {
    GW_DROP(plan->server_ids, free);
    GW_TRY(GW_NEW(plan->server_ids, count, error));
    GW_TRY(GW_NEW(plan->servers, count, error));
    for (uint32_t i = 0; i < count; i++) {
        plan->servers[i].node = servers[i];
        plan->server_ids[i] = servers[i]->process_id;
        servers[i]->plan_count++;
    }
    plan->server_count = plan->server_id_count = count;
    plan->accepted_count = 0;

    plan->worker_count = gw_replicas_count_holders(pace->replica);
    GW_ASSERT(plan->worker_count > 0 && plan->worker_count <= plan->spec->slots);
    if (gw_spec_is_fixed(plan->spec))
        GW_EACH_MEMBER (plan->members, node)
            plan->slot_members[node->member.rank] = node;
    else
        gw_pace_deal_slots(pace, plan->slot_members);
    for (uint32_t slot = 0; slot < plan->spec->slots; slot++)
        plan->slot_members[slot]->member.slot_count++;
    return GW_OK;
}

void gw_plan_propose(gw_plan *plan, Gw__Plan *message, gw_moment at) {
    plan->message = message;
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, message));
    for (uint32_t i = 0; i < plan->server_count; i++)
        gw_effects_send(at.effects, plan->servers[i].node->peer, packed);
}

bool gw_plan_accept(gw_plan *plan, gw_plan_server *server, gw_moment at) {
    plan->accepted_count += !server->has_accepted;
    server->has_accepted = true;
    if (plan->accepted_count < plan->server_count)
        return false;
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, plan->message));
    GW_EACH_MEMBER (plan->members, node)
        if (node->member.slot_count > 0 || node->member.is_follower)
            gw_effects_send(at.effects, node->peer, packed);
    GW_DROP(plan->message, gw_wire_free);
    plan->lack_of_room[0] = '\0';
    plan->has_started = true;
    return true;
}

void gw_plan_note_lack_of_room(gw_plan *plan, const char *why) {
    gw_format(plan->lack_of_room, sizeof plan->lack_of_room, "%s", why);
}

gw_plan_server *gw_plan_find_server(const gw_plan *plan, uint64_t process_id) {
    for (uint32_t i = 0; i < plan->server_count; i++)
        if (plan->servers[i].node->process_id == process_id)
            return &plan->servers[i];
    return NULL;
}

bool gw_plan_had_server(const gw_plan *plan, uint64_t process_id) {
    for (uint32_t i = 0; i < plan->server_id_count; i++)
        if (plan->server_ids[i] == process_id)
            return true;
    return false;
}

void gw_plan_remove_server(gw_plan *plan, gw_plan_server *server) {
    server->node->plan_count--;
    *server = plan->servers[--plan->server_count];
}

bool gw_plan_is_pinned(const gw_plan *plan) {
    GW_EACH_MEMBER (plan->members, node)
        if (node->keeps_first_plan)
            return true;
    return false;
}

void gw_plan_want_change(gw_plan *plan, gw_moment at) {
    if (plan->is_change_wanted || gw_plan_is_pinned(plan))
        return;
    plan->is_change_wanted = true;
    plan->change_wanted_ms = at.now_ms;
}

/* The shortest notice of those who are waiting, or INT64_MAX. */
static int64_t shortest_notice_ms(const gw_plan *plan, bool is_pausing) {
    int64_t shortest = is_pausing ? UNKNOWN_NOTICE_MS : INT64_MAX;
    GW_EACH_MEMBER (plan->members, node) {
        int64_t grace_ms = (int64_t)node->member.grace_ms;
        if (node->is_draining)
            shortest = GW_MIN(shortest, grace_ms ? grace_ms : UNKNOWN_NOTICE_MS);
    }
    for (uint32_t i = 0; i < plan->server_count; i++)
        if (plan->servers[i].node->is_draining)
            shortest = GW_MIN(shortest, UNKNOWN_NOTICE_MS);
    return shortest;
}

/* A round may have half of the notice. One that would need more, going by the last, is given up at
 * once: the workers that stay keep what they have computed. */
bool gw_plan_must_give_up_round(gw_plan *plan, const gw_pace *pace, bool is_pausing, gw_moment at) {
    int64_t notice_ms =
        gw_spec_has_rounds(plan->spec) ? shortest_notice_ms(plan, is_pausing) : INT64_MAX;
    if (!plan->is_hurried)
        plan->hurried_ms = at.now_ms;
    plan->is_hurried = notice_ms != INT64_MAX;
    int64_t end_ms = GW_MAX(pace->step_began_ms + pace->last_step_ms, at.now_ms);
    return plan->is_hurried && end_ms - plan->hurried_ms > notice_ms / 2;
}

void gw_plan_end(gw_plan *plan, gw_moment at) {
    gw_effect release = gw_effects_pack_release(at.effects, plan->spec->terms.id, NULL);
    for (uint32_t i = 0; i < plan->server_count; i++) {
        gw_effects_send(at.effects, plan->servers[i].node->peer, release);
        plan->servers[i].node->plan_count--;
    }
    GW_EACH_MEMBER (plan->members, node)
        node->member.slot_count = 0;
    GW_DROP(plan->servers, free);
    GW_DROP(plan->message, gw_wire_free);
    plan->server_count = 0;
    plan->is_change_wanted = plan->is_hurried = false;
}

void gw_plan_forget(gw_plan *plan) {
    plan->worker_count = plan->server_id_count = 0;
}

void gw_plan_settle(gw_plan *plan) {
    if (gw_spec_is_fixed(plan->spec) && plan->has_started)
        plan->worker_count = plan->spec->slots;
    else if (plan->worker_count == 0)
        plan->worker_count = plan->members->count;
}
