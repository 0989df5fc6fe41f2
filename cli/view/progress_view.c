#include "cli/view/progress_view.h"

#include <inttypes.h>
#include <string.h>

#include "cli/view/event_view.h"
#include "cli/view/job_view.h"
#include "common/base/log.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

static void describe_step(char *out, size_t size, const Gw__JobStatus *status) {
    const Gw__Metrics *m = status->metrics;
    gw_format(out, size, "%" PRIu64 "/%" PRIu64 "  loss %.4f", m->step, status->steps, m->loss);
    if (!status->is_program)
        gw_append(out, size, "  norm %.2f", m->gradient_norm);
    gw_append(out, size, "  %s  ETA %s", gw_job_speed(status).text,
              gw_duration_text((double)(status->steps - m->step) * m->seconds_per_step).text);
    for (size_t i = 0; i < status->n_values; i++) {
        const Gw__Value *each = status->values[i];
        if (each->step == m->step && strlen(out) + strlen(each->name) + 16 < size)
            gw_append(out, size, "  %s %.4g", each->name, each->value);
    }
}

static void show_news(gw_progress_view *view, const Gw__JobStatus *status) {
    for (; view->notices_shown < status->n_notices; view->notices_shown++)
        gw_log(GW_LOG_WARN, "job=%s %s", status->name, status->notices[view->notices_shown]);
    if (status->resumed_step && !view->said_resumed)
        gw_log(GW_LOG_INFO, "job=%s %s step %" PRIu64, status->name,
               status->resumed_step < status->steps ? "resumes after" : "is already finished, at",
               status->resumed_step);
    view->said_resumed = status->resumed_step > 0;
}

static void show_pause(gw_progress_view *view, const Gw__JobStatus *status) {
    bool is_paused = status->state == GW__JOB_STATE__JOB_STATE_PAUSED;
    if (is_paused == view->is_paused || gw_job_state_is_final(status->state))
        return;
    view->is_paused = is_paused;
    gw_bar_clear(&view->bar);
    if (is_paused)
        gw_log(GW_LOG_INFO,
               "job=%s is paused after step %" PRIu64 "; waiting for `gradwire resume %s`",
               status->name, status->step, status->name);
    else
        gw_log(GW_LOG_INFO, "job=%s is no longer paused", status->name);
    if (view->json)
        gw_print_json(gw_job_progress_json(status));
}

/* Events that were over before the view began are left for the summary. */
static void show_events(gw_progress_view *view, const Gw__JobStatus *status) {
    uint64_t latest = status->n_events ? status->events[status->n_events - 1]->number : 0;
    view->begun_event = GW_MIN(view->begun_event, latest); /* a restart may forget the last */
    view->ended_event = GW_MIN(view->ended_event, latest);
    for (size_t i = 0; i < status->n_events; i++) {
        const Gw__Event *event = status->events[i];
        bool is_news = view->has_begun || !event->is_over;
        if (is_news && event->number > view->begun_event)
            gw_log(gw_event_is_fault(event) ? GW_LOG_WARN : GW_LOG_INFO,
                   "job=%s event %" PRIu64 ": %s", status->name, event->number,
                   gw_event_cause(event).text);
        view->begun_event = GW_MAX(view->begun_event, event->number);
        if (!event->is_over || event->number <= view->ended_event)
            continue;
        if (is_news)
            gw_log(GW_LOG_INFO, "job=%s event %" PRIu64 " is over, after %s", status->name,
                   event->number, gw_event_cost(event).text);
        view->ended_event = event->number;
    }
    view->has_begun = true;
}

/* Once a job has fallen back, its status may still have the figures of other steps. */
static bool is_current(const gw_progress_view *view, uint64_t step) {
    return step > view->fallen_step && step <= view->step;
}

void gw_progress_show(gw_progress_view *view, const Gw__JobStatus *status) {
    show_news(view, status);
    show_events(view, status);
    show_pause(view, status);
    view->fallen_step = status->step < view->step ? status->step : view->fallen_step;
    view->step = status->step;
    const Gw__Metrics *m = status->metrics;
    m = m && m->bytes_raw && is_current(view, m->step) ? m : NULL;
    bool logged = m && m->logged && m->step != view->logged_step;
    bool validated = status->validation && is_current(view, status->validation->step) &&
                     status->validation->step != view->validated_step;
    bool waits = strcmp(view->waiting_for, status->waiting_for) != 0 && status->waiting_for[0];
    gw_format(view->waiting_for, sizeof view->waiting_for, "%s", status->waiting_for);
    if (view->json && (logged || validated))
        gw_bar_clear(&view->bar);
    char text[320];
    if (m)
        describe_step(text, sizeof text, status);
    if (logged && (view->has_no_bar || !gw_bar_can_be_drawn()))
        gw_log(GW_LOG_INFO, "job=%s step %s", status->name, text);
    if (validated)
        gw_log(GW_LOG_INFO, "job=%s step %" PRIu64 "  validation loss %.4f", status->name,
               status->validation->step, status->validation->loss);
    if (waits && !view->is_paused)
        gw_log(GW_LOG_INFO, "job=%s waiting for %s", status->name, status->waiting_for);
    if (view->json && (logged || validated) && !gw_job_state_is_final(status->state))
        gw_print_json(gw_job_progress_json(status));
    if (m && !view->is_paused && !view->has_no_bar)
        gw_bar_draw(&view->bar, m->step, status->steps, text, logged);
    view->logged_step = logged ? m->step : view->logged_step;
    view->validated_step = validated ? status->validation->step : view->validated_step;
}
