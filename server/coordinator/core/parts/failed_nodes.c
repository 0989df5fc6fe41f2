#include "server/coordinator/core/parts/failed_nodes.h"

#include <string.h>

#include "common/base/memory.h"
#include "server/coordinator/core/registry.h"

typedef struct gw_failed_node {
    uint64_t process_id;
    gw_peer peer; /* the session in which it last failed */
    uint32_t failures;
} entry;

static entry *find(const gw_failed_nodes *failed, const gw_node *node) {
    for (size_t i = 0; i < failed->count; i++)
        if (failed->entries[i].process_id == node->process_id)
            return &failed->entries[i];
    return NULL;
}

static void be_patient_until(gw_failed_nodes *failed, int64_t until_ms) {
    failed->patient_until_ms = GW_MAX(failed->patient_until_ms, until_ms);
}

void gw_failed_nodes_add(gw_failed_nodes *failed, const gw_spec *spec, const gw_node *node,
                         const gw_error *cause, gw_moment at) {
    entry *found = find(failed, node);
    /* It may only be the first to be back after an outage, or after the coordinator's restart. */
    if (node->away_ms > 0 && (!found || found->peer != node->peer))
        be_patient_until(failed, at.now_ms + spec->terms.lease_ms);
    failed->last_cause = *cause;
    uint32_t failures = found ? found->failures : 0;
    if (!found && failed->count == GW_NODE_LIMIT)
        memmove(failed->entries, failed->entries + 1, --failed->count * sizeof *found);
    if (!found && gw_reserve(&failed->entries, &failed->capacity, failed->count + 1, sizeof *found,
                             &at.effects->fault) == GW_OK)
        found = &failed->entries[failed->count++];
    if (found)
        *found = (entry){node->process_id, node->peer, failures + 1};
}

void gw_failed_nodes_clear(gw_failed_nodes *failed) {
    GW_DROP(failed->entries, free);
    failed->count = failed->capacity = 0;
    failed->are_too_few_left = false;
}

uint32_t gw_failed_nodes_count(const gw_failed_nodes *failed, const gw_node *node) {
    const entry *found = find(failed, node);
    return found ? found->failures : 0;
}

void gw_failed_nodes_note_loss(gw_failed_nodes *failed, const gw_spec *spec, gw_moment at) {
    be_patient_until(failed, at.now_ms + spec->timeout_ms);
}

bool gw_failed_nodes_exhaust(gw_failed_nodes *failed, const gw_spec *spec, uint32_t left,
                             uint32_t needed, bool has_just_failed, gw_moment at) {
    bool is_new = left < needed && !failed->are_too_few_left;
    if (is_new && (left > 0 || !has_just_failed))
        be_patient_until(failed, at.now_ms + spec->timeout_ms);
    failed->are_too_few_left = left < needed;
    return failed->are_too_few_left && at.now_ms >= failed->patient_until_ms;
}
