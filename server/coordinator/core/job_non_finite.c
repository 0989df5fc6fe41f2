/* Naming the worker that made a committed step not finite.
 *
 * Under a loss scaler such steps are routine, so few are worth a notice: the 1st, 10th, 100th and
 * so on, and a run that is too long to be the scaler's. Once weights hold a NaN, every worker sends
 * one, so the notice of a run names where it began. */
#include <inttypes.h>

#include "server/coordinator/core/job_state.h"

/* A scaler halves at each such step, and PyTorch's begins at 2^16. */
#define LONG_RUN_STEPS 20

static bool is_power_of_ten(uint64_t count) {
    while (count >= 10 && count % 10 == 0)
        count /= 10;
    return count == 1;
}

static void append_origin(const gw_job *job, uint32_t slot, uint32_t tensor, gw_error *text) {
    const Gw__Join *reference = job->reference;
    gw_append(text->message, sizeof text->message, "the gradient of %.200s from %s",
              tensor < reference->n_manifest ? reference->manifest[tensor]->name : "?",
              slot < job->slots ? job->slot_members[slot]->label : "the encoded mean");
}

static void tell(gw_job *job, gw_error *text, gw_moment at) {
    Gw__Notice notice = GW__NOTICE__INIT;
    notice.job_id = job->terms.id;
    notice.text = text->message;
    gw_job_notice(job, at, "%s", text->message);
    gw_job_tell_members(job, gw_effects_pack(at.effects, GW_TO_NODE(NOTICE, notice, &notice)), at);
}

void gw_job_name_non_finite_step(gw_job *job, gw_moment at) {
    gw_non_finite_steps *steps = &job->non_finite_steps;
    if (steps->count == 0 || steps->run_last_step + 1 != job->step) {
        steps->run_first_step = job->step;
        steps->run_slot = job->non_finite.slot;
        steps->run_tensor = job->non_finite.tensor;
    }
    steps->run_last_step = job->step;
    steps->count++;
    uint64_t run_steps = job->step - steps->run_first_step + 1;
    if (run_steps != LONG_RUN_STEPS && !is_power_of_ten(steps->count))
        return;

    gw_error text;
    if (run_steps == 1)
        gw_error_set(&text, GW_OK, "step %" PRIu64 " is not finite, first in ", job->step);
    else
        gw_error_set(&text, GW_OK,
                     "steps %" PRIu64 " to %" PRIu64 " are not finite, and that began in ",
                     steps->run_first_step, job->step);
    append_origin(job, steps->run_slot, steps->run_tensor, &text);
    if (run_steps < LONG_RUN_STEPS)
        gw_append(text.message, sizeof text.message,
                  " (%" PRIu64 " so far; under a loss scaler, a few are routine)", steps->count);
    tell(job, &text, at);
}
