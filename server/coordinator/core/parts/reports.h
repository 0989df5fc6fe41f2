/* The step that is under way: who has reported, and whether the reports agree. */
#pragma once

#include "server/coordinator/core/parts/plan.h"
#include "server/coordinator/core/parts/progress.h"

typedef struct gw_reports {
    const gw_plan *plan;
    uint32_t count;
    const gw_node *reporter; /* whose digest and fingerprint the others must match */
    uint64_t digest, fingerprint;
    bool is_finite;
    Gw__NonFinite non_finite;
    gw_slot_loss *losses; /* [slot] */
} gw_reports;

typedef enum gw_reports_outcome {
    GW_REPORTS_INCOMPLETE,
    GW_REPORTS_AGREED,
    GW_REPORTS_DISPUTED
} gw_reports_outcome;

gw_status gw_reports_allocate(gw_reports *reports, gw_error *error);
void gw_reports_free(gw_reports *reports);

/* Forgets all reports. With `is_answered`, a plan or a commit has ended the workers' wait too. */
void gw_reports_reset(gw_reports *reports, bool is_answered);

/* Gives the `cause` of a dispute. */
gw_reports_outcome gw_reports_add(gw_reports *reports, gw_node *node, const Gw__Report *report,
                                  gw_error *cause);

void gw_reports_set_waiting(gw_node *node, bool is_waiting);
void gw_reports_set_slots_sent(gw_node *node, uint32_t slots_sent);

/* Ranks may do what they like between steps, for as long as none of them is waiting. */
bool gw_reports_are_awaited(const gw_reports *reports);

/* The worker that holds the step up, or NULL. Gives its missing slot, or UINT32_MAX for none. */
gw_node *gw_reports_find_late(const gw_reports *reports, uint32_t *missing_slot);
