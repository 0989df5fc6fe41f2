/* Under a loss scaler such steps are routine, so few are worth a notice: the 1st, 10th, 100th and
 * so on, and a run that is too long to be the scaler's. Once the weights hold a NaN, every worker
 * sends one, so the notice of a run names the worker and the tensor where it began. */
#include "server/coordinator/core/parts/non_finite.h"

#include <inttypes.h>

/* A scaler halves at each such step, and PyTorch's begins at 2^16. */
#define LONG_RUN_STEPS 20

static bool is_power_of_ten(uint64_t count) {
    while (count >= 10 && count % 10 == 0)
        count /= 10;
    return count == 1;
}

bool gw_non_finite_count(gw_non_finite_steps *steps, const gw_reports *reports, uint64_t number,
                         gw_error *text) {
    const gw_plan *plan = reports->plan;
    if (steps->count == 0 || steps->run_last_step + 1 != number) {
        steps->run_first_step = number;
        steps->run_slot = reports->non_finite.slot;
        steps->run_tensor = reports->non_finite.tensor;
    }
    steps->run_last_step = number;
    steps->count++;
    uint64_t run_steps = number - steps->run_first_step + 1;
    if (run_steps != LONG_RUN_STEPS && !is_power_of_ten(steps->count))
        return false;
    if (run_steps == 1)
        gw_error_set(text, GW_OK, "step %" PRIu64 " is not finite, first in ", number);
    else
        gw_error_set(text, GW_OK,
                     "steps %" PRIu64 " to %" PRIu64 " are not finite, and that began in ",
                     steps->run_first_step, number);
    gw_append(text->message, sizeof text->message, "the gradient of %.200s from %s",
              gw_spec_tensor_name(plan->spec, steps->run_tensor),
              steps->run_slot < plan->spec->slots ? plan->slot_members[steps->run_slot]->label
                                                  : "the encoded mean");
    if (run_steps < LONG_RUN_STEPS)
        gw_append(text->message, sizeof text->message,
                  " (%" PRIu64 " so far; under a loss scaler, a few are routine)", steps->count);
    return true;
}
