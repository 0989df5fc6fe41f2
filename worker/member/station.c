#include "worker/member/station.h"

uint64_t gw_station_job(gw_station *station) {
    gw_monitor_enter(&station->monitor);
    uint64_t job_id = station->job_id;
    gw_monitor_leave(&station->monitor);
    return job_id;
}

void gw_station_end_job(gw_station *station, uint64_t job_id, const gw_error *why) {
    gw_monitor_enter(&station->monitor);
    if (station->job_id && (job_id == 0 || job_id == station->job_id)) {
        station->job_id = 0;
        station->verdict = *why;
        gw_wire_free(station->next);
        station->next = NULL;
    }
    gw_monitor_leave(&station->monitor);
}

static void take_assignment(gw_station *station, const Gw__Assignment *assignment) {
    gw_error error;
    Gw__Assignment *copy = gw_wire_copy(&assignment->base, &error);
    if (!copy) {
        gw_session_send_failure(station->session, assignment->job_id, &error);
        return;
    }
    gw_monitor_enter(&station->monitor);
    gw_wire_free(station->next);
    station->next = copy;
    station->number++;
    station->job_id = assignment->job_id;
    gw_monitor_notify(&station->monitor);
    gw_monitor_leave(&station->monitor);
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_error verdict = {GW_FAILED, "the job has ended"};
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT)
        take_assignment(context, message->assignment);
    if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        return;
    if (message->release->fault)
        gw_error_from_fault(&verdict, message->release->fault);
    gw_station_end_job(context, message->release->job_id, &verdict);
}

static void fill_registration(void *context, Gw__Register *registration) {
    gw_station *station = context;
    registration->job_id = station->registered_job_id = gw_station_job(station);
}

/* It may have had to resign while the registration was on its way. */
static void welcomed(void *context, const Gw__Welcome *welcome) {
    gw_station *station = context;
    if (station->registered_job_id && !gw_station_job(station))
        gw_session_send_failure(station->session, station->registered_job_id, &station->verdict);
}

/* While a job is stepping, only its steps count: an upload must not hide a hung one. */
static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    if (heartbeat->step == 0)
        heartbeat->progress += gw_hub_progress(((gw_station *)context)->hub);
}

static void session_ended(void *context, const gw_error *why) {
    gw_station *station = context;
    gw_station_end_job(station, 0, why);
    gw_monitor_enter(&station->monitor);
    station->is_over = true;
    gw_monitor_notify(&station->monitor);
    gw_monitor_leave(&station->monitor);
}

gw_status gw_station_open(gw_station *station, const gw_node_options *node, gw_endpoint *endpoint,
                          const Gw__Register *registration, gw_node_events events,
                          gw_error *error) {
    *station = (gw_station){.security = node->security,
                            .listener = {.received = coordinator_said,
                                         .fill_registration = fill_registration,
                                         .welcomed = welcomed,
                                         .fill_heartbeat = fill_heartbeat,
                                         .ended = session_ended,
                                         .context = station}};
    gw_monitor_init(&station->monitor);
    GW_TRY(gw_loop_create(&station->loop, error));
    GW_TRY(gw_hub_create(station->loop, node, &station->hub, error));
    GW_TRY(gw_hub_listen(station->hub, endpoint, error));
    GW_TRY(gw_session_open(station->loop, node, registration, events, &station->session, error));
    gw_session_listen(station->session, &station->listener);
    gw_session_vouch_for(station->session, gw_hub_listener(station->hub));
    return GW_OK;
}

static void leave(void *session) {
    gw_session_leave(session);
}

void gw_station_leave(gw_station *station) {
    if (station->session)
        gw_loop_call(station->loop, leave, station->session);
}

void gw_station_close(gw_station *station) {
    gw_loop_stop(station->loop);
    gw_session_close(station->session);
    gw_hub_stop(station->hub);
    gw_loop_destroy(station->loop);
    gw_hub_destroy(station->hub);
    gw_wire_free(station->next);
    gw_monitor_destroy(&station->monitor);
}
