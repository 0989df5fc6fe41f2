/* The committed steps that were not finite, and the latest unbroken run of them. */
#pragma once

#include "server/coordinator/core/parts/reports.h"

typedef struct gw_non_finite_steps {
    uint64_t count, run_first_step, run_last_step;
    uint32_t run_slot, run_tensor; /* where the run began */
} gw_non_finite_steps;

/* Counts step `number`. Returns true, with the text, if it deserves a notice. */
bool gw_non_finite_count(gw_non_finite_steps *steps, const gw_reports *reports, uint64_t number,
                         gw_error *text);
