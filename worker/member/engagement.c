#include "worker/member/engagement.h"

gw_engagement gw_engagement_take(gw_station *station) {
    gw_engagement taken = {station, station->number, station->next};
    station->next = NULL;
    return taken;
}

gw_status gw_engagement_check(const gw_engagement *engagement, gw_error *error) {
    gw_station *station = engagement->station;
    gw_monitor_enter(&station->monitor);
    bool has_ended = station->number != engagement->number || station->job_id == 0;
    if (has_ended)
        *error = station->verdict;
    gw_monitor_leave(&station->monitor);
    return has_ended ? gw_error_status(error) : GW_OK;
}

static gw_status look(void *engagement, const gw_artifact_status *status, gw_error *error) {
    return gw_engagement_check(engagement, error);
}

gw_watcher gw_engagement_watcher(const gw_engagement *engagement) {
    return (gw_watcher){look, (void *)engagement};
}

typedef struct letter {
    const gw_engagement *engagement;
    const Gw__NodeMessage *message;
    const gw_error *resignation;
    bool was_engaged;
} letter;

/* Assignments arrive on this thread too, so nothing is sent in the name of the next. */
static void send_letter(void *context) {
    letter *outgoing = context;
    gw_station *station = outgoing->engagement->station;
    uint64_t job_id = outgoing->engagement->assignment->job_id;
    gw_error unused;
    outgoing->was_engaged = gw_engagement_check(outgoing->engagement, &unused) == GW_OK;
    if (outgoing->was_engaged && outgoing->message) {
        gw_session_send(station->session, outgoing->message);
    } else if (outgoing->was_engaged) {
        gw_station_end_job(station, job_id, outgoing->resignation);
        gw_session_send_failure(station->session, job_id, outgoing->resignation);
    }
}

void gw_engagement_send(const gw_engagement *engagement, const Gw__NodeMessage *message) {
    gw_loop_call(engagement->station->loop, send_letter, &(letter){engagement, message});
}

void gw_engagement_report(const gw_engagement *engagement, const Gw__Metrics *metrics) {
    Gw__Progress progress = GW__PROGRESS__INIT;
    progress.job_id = engagement->assignment->job_id;
    progress.metrics = (Gw__Metrics *)metrics;
    gw_engagement_send(engagement, GW_FROM_NODE(PROGRESS, progress, &progress));
}

void gw_engagement_notice(const gw_engagement *engagement, uint64_t unsaved_step,
                          const char *format, ...) {
    gw_error note;
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    Gw__Notice notice = GW__NOTICE__INIT;
    notice.job_id = engagement->assignment->job_id;
    notice.text = note.message;
    notice.unsaved_step = unsaved_step;
    gw_engagement_send(engagement, GW_FROM_NODE(NOTICE, notice, &notice));
}

bool gw_engagement_resign(const gw_engagement *engagement, const gw_error *why) {
    letter last = {engagement, .resignation = why};
    gw_loop_call(engagement->station->loop, send_letter, &last);
    return last.was_engaged;
}
