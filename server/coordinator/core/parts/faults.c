#include "server/coordinator/core/parts/faults.h"

#include <inttypes.h>

#include "common/base/memory.h"

#define LOST_LIMIT 4096

typedef struct gw_lost_worker {
    uint64_t process_id, slots[GW_SLOT_LIMIT / 64]; /* a bit for each slot that it had */
} lost_worker;

void gw_faults_free(gw_faults *faults) {
    GW_DROP(faults->lost, free);
    faults->lost_count = faults->lost_capacity = 0;
    gw_failed_nodes_clear(&faults->failed_workers);
    gw_failed_nodes_clear(&faults->failed_servers);
}

void gw_faults_committed(gw_faults *faults) {
    faults->has_stepped = true;
    gw_failed_nodes_clear(&faults->failed_workers);
    gw_failed_nodes_clear(&faults->failed_servers);
    faults->link_timeout_ms = faults->was_link_slow ? faults->link_timeout_ms : 0;
    faults->was_link_slow = false;
}

void gw_faults_checkpoint_stored(gw_faults *faults) {
    faults->ties = 0;
}

static void turn_to_current_step(gw_faults *faults) {
    if (faults->step != gw_replicas_next_step(faults->replica))
        faults->lost_count = faults->broken_links = faults->disputes = 0;
    faults->step = gw_replicas_next_step(faults->replica);
}

/* Many workers may be lost in one step by chance. A slot is to blame only if they all had it. */
bool gw_faults_count_lost_worker(gw_faults *faults, const gw_plan *plan, const gw_node *worker,
                                 const gw_error *cause, gw_moment at, gw_error *verdict) {
    turn_to_current_step(faults);
    if (faults->lost_count == LOST_LIMIT ||
        gw_reserve(&faults->lost, &faults->lost_capacity, faults->lost_count + 1,
                   sizeof(lost_worker), &at.effects->fault) != GW_OK)
        return false;
    lost_worker *added = &faults->lost[faults->lost_count++];
    *added = (lost_worker){worker->process_id};
    for (uint32_t slot = 0; slot < faults->spec->slots; slot++) {
        if (plan->slot_members[slot] != worker)
            continue;
        added->slots[slot / 64] |= (uint64_t)1 << slot % 64;
        uint32_t losses = 0;
        for (size_t i = 0; i < faults->lost_count; i++)
            losses += (faults->lost[i].slots[slot / 64] >> slot % 64 & 1) != 0;
        if (losses >= faults->spec->attempts) {
            gw_error_set(verdict, GW_FAILED,
                         "step %" PRIu64
                         " has cost %u workers that had slot %u (workers.attempts); "
                         "the last time: %s",
                         faults->step, losses, slot, cause->message);
            return true;
        }
    }
    return false;
}

void gw_faults_worker_returned(gw_faults *faults, const gw_node *worker) {
    for (size_t i = faults->lost_count; worker->member.has_replica && i-- > 0;)
        if (faults->lost[i].process_id == worker->process_id)
            faults->lost[i] = faults->lost[--faults->lost_count];
}

bool gw_faults_count_dispute(gw_faults *faults) {
    turn_to_current_step(faults);
    return ++faults->disputes > faults->spec->attempts;
}

bool gw_faults_count_broken_link(gw_faults *faults, gw_moment at) {
    turn_to_current_step(faults);
    if (faults->broken_links++ == 0)
        faults->first_broken_ms = at.now_ms;
    return faults->broken_links > faults->spec->attempts &&
           at.now_ms - faults->first_broken_ms > faults->spec->timeout_ms;
}

bool gw_faults_count_tie(gw_faults *faults) {
    return ++faults->ties >= faults->spec->attempts;
}

bool gw_faults_count_final_loss(gw_faults *faults) {
    return ++faults->final_losses >= faults->spec->attempts;
}

/* A link so slow that a chunk takes a lease looks cut, and would under every plan. So each silence
 * doubles the timeout for the next, until a step passes without one. The timeout stays below the
 * timeout, which would blame a worker. */
bool gw_faults_tolerate_silence(gw_faults *faults, int64_t silent_ms) {
    if (silent_ms == 0)
        return false;
    faults->was_link_slow = true;
    if (silent_ms < faults->link_timeout_ms)
        return true;
    int64_t doubled_ms = 2 * GW_MAX(faults->link_timeout_ms, faults->spec->terms.lease_ms);
    faults->link_timeout_ms = GW_MIN(doubled_ms, faults->spec->timeout_ms * 3 / 4);
    return false;
}
