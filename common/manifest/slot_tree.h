/* The order of a sum over slots: a balanced binary tree, which depends on the number of slots
 * alone.
 *
 * A subtree has the 2^k slots from a multiple of 2^k on, or those of them that the job has. Whoever
 * holds all of a subtree may add it up, and the bits of the whole sum stay the same. */
#pragma once

#include <stdint.h>

/* The partial sums that are open at once, with the most slots that a job may have. */
#define GW_TREE_LEVEL_LIMIT 12

/* The size of the largest subtree that begins at `first`, and whose slots all have one owner. */
static inline uint32_t gw_subtree_of(const uint64_t *owners, uint32_t first, uint32_t job_slots) {
    uint32_t end = first + 1;
    for (uint32_t size = 2; first % size == 0 && end < job_slots; size *= 2) {
        uint32_t wider = first + size < job_slots ? first + size : job_slots;
        for (uint32_t slot = end; slot < wider; slot++)
            if (owners[slot] != owners[first])
                return end - first;
        end = wider;
    }
    return end - first;
}

/* A subtree is added from left to right, on a stack of partial sums. This is the stack's height
 * once `added` of the subtree's `slots` are in it. */
static inline uint32_t gw_tree_levels(uint32_t added, uint32_t slots) {
    return added == slots ? 1 : (uint32_t)__builtin_popcount(added);
}
