/* A job's history of recoveries, and where the time of each went. */
#include <inttypes.h>
#include <string.h>

#include "server/coordinator/core/job_state.h"

/* One that cannot be copied is left out: the job matters more. */
void gw_chronicle_add(gw_chronicle *chronicle, const Gw__Event *event) {
    gw_error error;
    Gw__Event *copy = gw_wire_copy(&event->base, &error);
    if (copy && chronicle->count == GW_EVENT_LIMIT) {
        gw_wire_free(chronicle->events[0]);
        memmove(chronicle->events, chronicle->events + 1, --chronicle->count * sizeof(void *));
    }
    if (copy)
        chronicle->events[chronicle->count++] = copy;
}

/* NULL before the first plan: until then there is nothing to recover. */
Gw__Event *gw_job_note_event(gw_job *job, Gw__EventKind kind, gw_moment at, const char *format,
                             ...) {
    gw_chronicle *chronicle = &job->chronicle;
    if (job->generation == 0)
        return NULL;
    char cause[GW_CAUSE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(cause, sizeof cause, format, arguments);
    va_end(arguments);
    Gw__Event event = GW__EVENT__INIT;
    event.number = chronicle->count ? chronicle->events[chronicle->count - 1]->number + 1 : 1;
    event.time = at.wall_s;
    event.kind = kind;
    event.cause = cause;
    event.step = GW_MAX(job->step, job->recorded_step);
    gw_chronicle_add(chronicle, &event);
    at.effects->totals.events[kind]++;
    gw_job_log(job, GW_LOG_INFO, at, "step=%" PRIu64 " %s", event.step, cause);
    gw_effects_publish(at.effects, job->name);
    return chronicle->count ? chronicle->events[chronicle->count - 1] : NULL;
}

void gw_chronicle_halt(gw_chronicle *chronicle, gw_moment at) {
    if (!chronicle->is_halted) {
        chronicle->halted_ms = at.now_ms;
        chronicle->transfer_ms = 0;
    }
    chronicle->is_halted = true;
}

void gw_chronicle_transfer(gw_chronicle *chronicle, bool is_transferring, gw_moment at) {
    if (chronicle->is_transferring)
        chronicle->transfer_ms += at.now_ms - chronicle->looked_ms;
    chronicle->is_transferring = is_transferring;
    chronicle->looked_ms = at.now_ms;
}

bool gw_job_close_events(gw_job *job, gw_moment at) {
    gw_chronicle *chronicle = &job->chronicle;
    if (!chronicle->is_halted)
        return false;
    chronicle->is_halted = false;
    int64_t planned_ms = job->phase == GW_PHASE_STEPPING ? chronicle->planned_ms : at.now_ms;
    double plan_s = (double)(planned_ms - chronicle->halted_ms - chronicle->transfer_ms) / 1e3;
    double transfer_s = (double)chronicle->transfer_ms / 1e3;
    double first_step_s = (double)(at.now_ms - planned_ms) / 1e3;
    size_t open = chronicle->count;
    for (; open > 0 && !chronicle->events[open - 1]->is_over; open--) {
        Gw__Event *event = chronicle->events[open - 1];
        event->is_over = true;
        event->plan_seconds = plan_s;
        event->transfer_seconds = transfer_s;
        event->first_step_seconds = first_step_s;
    }
    if (open == chronicle->count)
        return false;
    if (job->phase == GW_PHASE_STEPPING)
        gw_histogram_add(&at.effects->totals.recoveries, plan_s + transfer_s + first_step_s);
    if (job->phase == GW_PHASE_STEPPING)
        gw_job_log(job, GW_LOG_INFO, at,
                   "step=%" PRIu64 " recovered: plan %.3f s, transfer %.3f s, first step "
                   "%.3f s",
                   job->step, plan_s, transfer_s, first_step_s);
    gw_effects_publish(at.effects, job->name);
    return true;
}
