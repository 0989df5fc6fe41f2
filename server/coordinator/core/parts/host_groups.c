#include "server/coordinator/core/parts/host_groups.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/manifest/slot_tree.h"
#include "common/wire/digest.h"
#include "server/coordinator/core/parts/kept_slots.h"

/* A summer counts as alive if it is heard this long after a neighbour has lost it. What it had sent
 * before it died may arrive a little later than the neighbour's word. */
#define ALIVE_AFTER_LEASE_SHARE 10

/* Machines behind one router come from one address too, so without a name for the host the
 * workers' own addresses must be the same as well. */
void gw_host_groups_admit(gw_node *node, const Gw__Join *join) {
    gw_address address;
    gw_error unused;
    if (strlen(join->address) >= GW_ADDRESS_BYTES ||
        gw_address_parse(join->address, &address, &unused) != GW_OK || node->keeps_first_plan)
        return;
    gw_format(node->member.address, sizeof node->member.address, "%s", join->address);
    size_t length = node->names_host ? 0 : strlen(address.host);
    node->member.machine = gw_digest_memory(address.host, length, node->host) | 1;
}

/* topk's slots are sparse, and their sum would be larger than they are. A pinned plan could not be
 * changed if its workers failed to reach each other. */
bool gw_host_groups_are_used(const gw_plan *plan) {
    return plan->spec->coding.codec != GW_CODEC_TOPK && !gw_plan_is_pinned(plan);
}

/* A host that has all the servers has no link to spare. */
static bool has_all_servers(const gw_plan *plan, uint64_t host) {
    for (uint32_t i = 0; i < plan->server_count; i++)
        if (plan->servers[i].node->host != host)
            return false;
    return true;
}

/* The longest-standing worker of each machine sums for it. Of fixed ranks, the lowest of each run
 * of neighbours does, since a rank may wait for an average that needs a later run's sum. */
static gw_node *choose_summer(const gw_plan *plan, gw_node *worker, bool are_used) {
    if (!worker->member.machine || !are_used || has_all_servers(plan, worker->host))
        return worker;
    if (gw_spec_is_fixed(plan->spec)) {
        uint32_t rank = worker->member.rank;
        while (rank > 0 && plan->slot_members[rank - 1]->member.machine == worker->member.machine)
            rank--;
        return plan->slot_members[rank];
    }
    GW_EACH_MEMBER (plan->members, node)
        if (node->member.slot_count > 0 && node->member.machine == worker->member.machine)
            return node;
    return worker;
}

/* Each summer gets a subtree for every bit of its number of slots, the largest first so that all
 * are aligned. Its workers keep their order within those, which is the order in which they finish.
 */
static gw_status align_slots(gw_plan *plan, gw_error *error) {
    uint32_t slots = plan->spec->slots, first = 0;
    gw_node **owners;
    GW_TRY(GW_NEW(owners, 2 * (size_t)slots, error));
    gw_node **dealt = memcpy(owners + slots, plan->slot_members, slots * sizeof(void *));
    for (uint32_t size = GW_SLOT_LIMIT; size > 0; size /= 2)
        GW_EACH_MEMBER (plan->members, node)
            for (uint32_t i = 0; i < (node->member.group_slots & size); i++)
                owners[first++] = node;
    for (uint32_t turn = 0; turn < slots; turn++) {
        gw_node *summer = dealt[turn]->member.summer;
        while (owners[summer->member.next_slot] != summer)
            summer->member.next_slot++;
        plan->slot_members[summer->member.next_slot++] = dealt[turn];
    }
    free(owners);
    return GW_OK;
}

gw_status gw_host_groups_form(gw_plan *plan, gw_error *error) {
    uint32_t slots = plan->spec->slots;
    bool are_used = gw_host_groups_are_used(plan);
    GW_EACH_MEMBER (plan->members, node) {
        gw_member *member = &node->member;
        member->summer = member->slot_count > 0 ? choose_summer(plan, node, are_used) : NULL;
        member->group_slots = member->next_slot = member->sent_gradients = 0;
        member->summer_lost_ms = 0;
    }
    for (uint32_t slot = 0; slot < slots; slot++)
        plan->slot_members[slot]->member.summer->member.group_slots++;
    if (are_used && !gw_spec_is_fixed(plan->spec))
        GW_TRY(align_slots(plan, error));
    plan->is_for_one_step = gw_plan_return_kept_slots(plan);
    for (uint32_t slot = 0; slot < slots; slot++)
        plan->slot_summers[slot] = plan->slot_members[slot]->member.summer->process_id;
    plan->sent_gradients = plan->sender_count = 0;
    for (uint32_t slot = 0; slot < slots; plan->sent_gradients++) {
        plan->sender_count += plan->slot_members[slot]->member.summer->member.sent_gradients++ == 0;
        slot += are_used ? gw_subtree_of(plan->slot_summers, slot, slots) : 1;
    }
    return GW_OK;
}

gw_summer_verdict gw_host_groups_link_broke(const gw_plan *plan, gw_node *worker, bool is_silent,
                                            gw_moment at) {
    gw_member *member = &worker->member;
    member->summer_lost_ms = member->summer_lost_ms ? member->summer_lost_ms : at.now_ms;
    gw_node *summer = NULL; /* a rank that has finished leaves while the plan stands */
    GW_EACH_MEMBER (plan->members, node)
        summer = node == member->summer ? node : summer;
    if (!summer || summer->heard_ms < member->summer_lost_ms +
                                          plan->spec->terms.lease_ms / ALIVE_AFTER_LEASE_SHARE)
        return GW_SUMMER_UNDECIDED;
    if (!is_silent && summer->member.broken_sums++ == 0)
        return GW_SUMMER_RETRIED;
    uint64_t machine = member->machine;
    GW_EACH_MEMBER (plan->members, node)
        node->member.machine = node->member.machine == machine ? 0 : node->member.machine;
    return GW_SUMMER_GIVEN_UP;
}
