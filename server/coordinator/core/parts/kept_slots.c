#include "server/coordinator/core/parts/kept_slots.h"

void gw_plan_note_kept_slots(gw_plan *plan, const gw_node *node, const Gw__Position *position) {
    for (size_t i = 0; plan->slot_keepers && i < position->n_kept_slots; i++)
        if (position->kept_slots[i] < plan->spec->slots)
            plan->slot_keepers[position->kept_slots[i]] = node->process_id;
}

/* A slot that the keeper was dealt but has not kept, or the number of slots. */
static uint32_t find_slot_to_give_up(const gw_plan *plan, uint64_t keeper) {
    uint32_t slot = 0;
    while (slot < plan->spec->slots &&
           (plan->slot_members[slot]->process_id != keeper || plan->slot_keepers[slot] == keeper))
        slot++;
    return slot;
}

bool gw_plan_return_kept_slots(gw_plan *plan) {
    bool is_changed = false;
    for (uint32_t slot = 0; slot < plan->spec->slots; slot++) {
        gw_node *dealt = plan->slot_members[slot];
        uint64_t keeper = plan->slot_keepers[slot];
        if (keeper == 0 || keeper == dealt->process_id)
            continue;
        uint32_t other = find_slot_to_give_up(plan, keeper);
        if (other == plan->spec->slots)
            continue;
        plan->slot_members[slot] = plan->slot_members[other];
        plan->slot_members[other] = dealt;
        is_changed = true;
    }
    for (uint32_t slot = 0; slot < plan->spec->slots; slot++)
        plan->slot_keepers[slot] = 0;
    return is_changed;
}
