/* An elastic worker's encoded slots of the step that is under way. If a fault calls that step off,
 * those that it had finished are sent again, and not computed again. It takes no locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct gw_kept_slot {
    uint64_t step, generation; /* under which it was computed; the step is 0 if it is void */
    uint64_t weight;
    uint32_t slot;
    bool is_whole;
    uint8_t *bytes; /* of all chunks, which no other cuts would move */
} gw_kept_slot;

/* Starts as zeros, and then keeps nothing. */
typedef struct gw_kept_slots {
    uint64_t limit_bytes;
    uint64_t slot_us;       /* that computing a slot last took */
    gw_kept_slot **entries; /* their memory stays, since a write to a frozen server may hold it */
    size_t count, capacity;

    /* For a Position. It begins with the slots of `suspended_step` that the caller has in part. */
    uint32_t *listed;
    size_t listed_capacity, suspended_count;
    uint64_t suspended_step;
} gw_kept_slots;

void gw_kept_slots_free(gw_kept_slots *kept);

/* Whether computing a slot again would take long enough to be worth a copy in every step. */
bool gw_kept_slots_pay_off(const gw_kept_slots *kept, uint64_t bytes);

/* Room for a slot that is about to be computed, or NULL if there is none. */
gw_kept_slot *gw_kept_slots_claim(gw_kept_slots *kept, gw_kept_slot wanted, uint64_t bytes);

/* Returns NULL unless that slot is whole. */
gw_kept_slot *gw_kept_slots_find(const gw_kept_slots *kept, uint64_t step, uint32_t slot);

void gw_kept_slots_suspend(gw_kept_slots *kept, uint64_t step, uint32_t slot);

/* Puts a step's suspended and whole slots into `listed`, and returns how many. */
size_t gw_kept_slots_list(gw_kept_slots *kept, uint64_t step);

/* The replica from which they were computed is being replaced, and may have been corrupt. */
void gw_kept_slots_forget(gw_kept_slots *kept);
