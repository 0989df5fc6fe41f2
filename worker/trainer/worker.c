#include "worker/trainer/worker.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/trainer/trainer.h"

enum {
    STUCK_MS = 30000, /* after it was given up as hung, until this process gives up too */
    STOP_MS = 10000
};

struct gw_worker {
    gw_station station;
    gw_workplace workplace;
    gw_session_listener listener;
    gw_node_events events;
    gw_worker_metrics metrics;
    _Atomic uint64_t data_progress;
    gw_thread thread;
    gw_timer watchdog;
    uint64_t hung_number;    /* the loop's */
    uint64_t running_number; /* of its engagement, or 0; guarded by the station's monitor */
};

/* Returns false once the worker has left the cluster. */
static bool await_assignment(gw_worker *worker, gw_engagement *engagement) {
    gw_station *station = &worker->station;
    gw_monitor_enter(&station->monitor);
    worker->running_number = 0;
    gw_monitor_notify(&station->monitor);
    while (!station->next && !station->is_over)
        gw_monitor_wait(&station->monitor, GW_NEVER);
    *engagement = gw_engagement_take(station);
    worker->running_number = engagement->assignment ? engagement->number : 0;
    gw_monitor_leave(&station->monitor);
    return engagement->assignment != NULL;
}

static void *work(void *context) {
    gw_worker *worker = context;
    for (gw_engagement taken; await_assignment(worker, &taken); gw_wire_free(taken.assignment))
        gw_train(&worker->workplace, &taken);
    return NULL;
}

static uint64_t running_number(gw_worker *worker) {
    gw_monitor_enter(&worker->station.monitor);
    uint64_t number = worker->running_number;
    gw_monitor_leave(&worker->station.monitor);
    return number;
}

/* Only a new process can mend a thread that never returns, as from a hung GPU. */
static void check_for_hang(void *context) {
    gw_worker *worker = context;
    if (running_number(worker) == worker->hung_number)
        worker->events.gave_up(
            worker->events.context,
            &(gw_error){GW_FAILED, "its computation hangs, and does not return"});
}

/* It hears of a release before the station does. */
static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_worker *worker = context;
    if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_RELEASE || !message->release->fault ||
        message->release->fault->cause != GW__CAUSE__CAUSE_TIMEOUT ||
        message->release->job_id != gw_station_job(&worker->station))
        return;
    uint64_t number = running_number(worker);
    if (number == 0 || number == worker->hung_number)
        return;
    worker->hung_number = number;
    gw_loop_schedule(worker->station.loop, &worker->watchdog, STUCK_MS);
}

static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    heartbeat->progress += ((gw_worker *)context)->data_progress;
}

static gw_status start(gw_worker *worker, gw_worker_options *options, gw_error *error) {
    gw_station *station = &worker->station;
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_TRAINER;
    registration.device = worker->workplace.device->kind;
    GW_TRY(gw_station_open(station, &options->node, &options->endpoint, &registration,
                           worker->events, error));
    gw_session_listen(station->session, &worker->listener);
    GW_TRY(gw_thread_start(&worker->thread, "gw-train", work, worker, error));
    return gw_loop_start(station->loop, error);
}

gw_status gw_worker_start(gw_worker_options *options, gw_device *device, gw_node_events events,
                          gw_worker **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_worker *worker = *out;
    worker->workplace = (gw_workplace){device, options->cache, options->roots, &worker->metrics,
                                       &worker->data_progress};
    worker->listener = (gw_session_listener){
        .received = coordinator_said, .fill_heartbeat = fill_heartbeat, .context = worker};
    worker->events = events;
    worker->watchdog = (gw_timer){check_for_hang, worker};
    gw_status status = start(worker, options, error);
    if (status != GW_OK) {
        gw_worker_stop(worker);
        *out = NULL;
    }
    return status;
}

static void describe(void *metrics, gw_page *page) {
    gw_worker_metrics_describe(metrics, page);
}

gw_subject gw_worker_subject(gw_worker *worker) {
    const gw_station *station = &worker->station;
    return (gw_subject){station->loop, gw_hub_listener(station->hub), describe, &worker->metrics};
}

void gw_worker_hand_over(gw_worker *worker) {
    gw_session_drain(worker->station.session);
}

static bool await_trainer(gw_worker *worker) {
    int64_t deadline_ms = gw_now_ms() + STOP_MS;
    gw_monitor_enter(&worker->station.monitor);
    while (worker->running_number && gw_monitor_wait(&worker->station.monitor, deadline_ms)) {
    }
    bool has_returned = worker->running_number == 0;
    gw_monitor_leave(&worker->station.monitor);
    return has_returned;
}

bool gw_worker_stop(gw_worker *worker) {
    if (!worker)
        return true;
    gw_station_leave(&worker->station);
    if (!await_trainer(worker))
        return false;
    gw_thread_join(&worker->thread);
    gw_station_close(&worker->station);
    free(worker);
    return true;
}
