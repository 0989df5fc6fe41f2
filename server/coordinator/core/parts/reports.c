#include "server/coordinator/core/parts/reports.h"

#include <inttypes.h>

#include "common/base/memory.h"

gw_status gw_reports_allocate(gw_reports *reports, gw_error *error) {
    return GW_NEW(reports->losses, reports->plan->spec->slots, error);
}

void gw_reports_free(gw_reports *reports) {
    GW_DROP(reports->losses, free);
}

void gw_reports_reset(gw_reports *reports, bool is_answered) {
    reports->count = 0;
    GW_EACH_MEMBER (reports->plan->members, node) {
        node->member.has_reported = false;
        node->member.slots_sent = 0;
        if (is_answered && node->member.slot_count > 0)
            node->member.is_waiting = false;
    }
}

/* A gradient from corrupt weights is in everyone's results, so such a step is disputed too. */
gw_reports_outcome gw_reports_add(gw_reports *reports, gw_node *node, const Gw__Report *report,
                                  gw_error *cause) {
    const gw_plan *plan = reports->plan;
    node->member.has_reported = true;
    for (size_t i = 0; i < report->n_losses; i++) {
        const Gw__SlotLoss *loss = report->losses[i];
        if (loss->slot < plan->spec->slots && plan->slot_members[loss->slot] == node)
            reports->losses[loss->slot] =
                (gw_slot_loss){report->step, loss->weight, loss->loss, loss->aux_loss};
    }
    if (reports->count++ == 0) {
        reports->reporter = node;
        reports->digest = report->digest;
        reports->fingerprint = 0;
        reports->is_finite = !report->non_finite;
        if (report->non_finite)
            reports->non_finite = gw_non_finite_copy(report->non_finite);
    }
    bool has_other_weights =
        report->fingerprint && reports->fingerprint && report->fingerprint != reports->fingerprint;
    if (report->digest != reports->digest || has_other_weights) {
        gw_error_set(
            cause, GW_FAILED, "%s and %s %s step %" PRIu64 ": suspect %s of one of them",
            node->label, reports->reporter->label,
            has_other_weights ? "had different weights in" : "received different results for",
            report->step,
            has_other_weights ? plan->spec->rules->drift_suspect : "the memory or the network");
        return GW_REPORTS_DISPUTED;
    }
    if (report->fingerprint && !reports->fingerprint) {
        reports->reporter = node;
        reports->fingerprint = report->fingerprint;
    }
    return reports->count < plan->worker_count ? GW_REPORTS_INCOMPLETE : GW_REPORTS_AGREED;
}

void gw_reports_set_waiting(gw_node *node, bool is_waiting) {
    node->member.is_waiting = is_waiting;
}

void gw_reports_set_slots_sent(gw_node *node, uint32_t slots_sent) {
    node->member.slots_sent = slots_sent;
}

bool gw_reports_are_awaited(const gw_reports *reports) {
    if (!gw_spec_is_fixed(reports->plan->spec) || !reports->plan->has_started)
        return true;
    GW_EACH_MEMBER (reports->plan->members, node)
        if (node->member.is_waiting || node->member.has_reported)
            return true;
    return false;
}

/* The lowest missing slot is to blame, because the servers add the later ones after it. */
gw_node *gw_reports_find_late(const gw_reports *reports, uint32_t *missing_slot) {
    gw_node *late = NULL;
    GW_EACH_MEMBER (reports->plan->members, node)
        node->member.slots_seen = 0;
    for (*missing_slot = 0; *missing_slot < reports->plan->spec->slots; ++*missing_slot) {
        gw_node *node = reports->plan->slot_members[*missing_slot];
        if (node->member.has_reported)
            continue;
        if (node->member.slots_seen++ >= node->member.slots_sent)
            return node;
        if (!late || late->member.is_waiting)
            late = node;
    }
    *missing_slot = UINT32_MAX;
    return late;
}
