#include "worker/trainer/worker.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/trainer/trainer.h"

struct gw_worker {
    gw_workplace workplace;
    gw_session_listener listener;
    gw_orders orders;
    gw_thread thread;

    gw_monitor monitor;   /* guards the rest */
    Gw__Assignment *next; /* or NULL */
    bool stopping;
};

/* NULL once the worker is stopping. */
static Gw__Assignment *await_assignment(gw_worker *worker) {
    gw_monitor_enter(&worker->monitor);
    while (!worker->next && !worker->stopping)
        gw_monitor_wait(&worker->monitor, GW_NEVER);
    Gw__Assignment *taken = worker->stopping ? NULL : worker->next;
    if (taken)
        worker->next = NULL;
    gw_monitor_leave(&worker->monitor);
    return taken;
}

static void *work(void *context) {
    gw_worker *worker = context;
    for (Gw__Assignment *taken; (taken = await_assignment(worker)); gw_wire_free(taken))
        gw_train(&worker->workplace, taken);
    return NULL;
}

static void take_assignment(gw_worker *worker, const Gw__Assignment *assignment) {
    gw_error error;
    Gw__Assignment *copy = gw_wire_copy(&assignment->base, &error);
    if (!copy)
        gw_session_send_failure(worker->workplace.session, assignment->job_id, &error);
    gw_orders_begin(&worker->orders, assignment->job_id);
    gw_monitor_enter(&worker->monitor);
    gw_wire_free(worker->next);
    worker->next = copy;
    gw_monitor_notify(&worker->monitor);
    gw_monitor_leave(&worker->monitor);
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_worker *worker = context;
    gw_error verdict = {GW_FAILED, "the job has ended"};
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT)
        take_assignment(worker, message->assignment);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_COLLECT)
        gw_orders_collect(&worker->orders, message->collect->job_id);
    if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        return;
    if (message->release->fault)
        gw_error_from_fault(&verdict, message->release->fault);
    gw_orders_end(&worker->orders, message->release->job_id, &verdict);
}

/* While a job is stepping, only its steps count: an upload must not hide a hung one. */
static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    if (heartbeat->step == 0)
        heartbeat->progress += gw_hub_progress(((gw_worker *)context)->workplace.hub);
}

static void session_lost(void *context, const gw_error *why) {
    gw_orders_end(&((gw_worker *)context)->orders, 0, why);
}

static gw_status start(gw_worker *worker, gw_worker_options *options, gw_node_events events,
                       gw_error *error) {
    gw_workplace *workplace = &worker->workplace;
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_TRAINER;
    registration.device = workplace->device->kind;
    GW_TRY(gw_loop_create(&workplace->loop, error));
    GW_TRY(gw_hub_create(workplace->loop, &options->node, &workplace->hub, error));
    GW_TRY(gw_hub_listen(workplace->hub, &options->endpoint, error));
    GW_TRY(gw_session_open(workplace->loop, &options->node, &registration, events,
                           &workplace->session, error));
    worker->listener =
        (gw_session_listener){coordinator_said, fill_heartbeat, session_lost, worker};
    gw_session_listen(workplace->session, &worker->listener);
    GW_TRY(gw_thread_start(&worker->thread, "gw-train", work, worker, error));
    return gw_loop_start(workplace->loop, error);
}

gw_status gw_worker_start(gw_worker_options *options, gw_device *device, gw_node_events events,
                          gw_worker **worker, gw_error *error) {
    GW_TRY(GW_NEW(*worker, 1, error));
    (*worker)->workplace = (gw_workplace){.device = device,
                                          .cache = options->cache,
                                          .orders = &(*worker)->orders,
                                          .insecure = options->node.insecure};
    gw_monitor_init(&(*worker)->monitor);
    gw_monitor_init(&(*worker)->orders.monitor);
    gw_status status = start(*worker, options, events, error);
    if (status != GW_OK) {
        gw_worker_stop(*worker);
        *worker = NULL;
    }
    return status;
}

static void leave(void *session) {
    gw_session_leave(session);
}

void gw_worker_stop(gw_worker *worker) {
    if (!worker)
        return;
    gw_workplace *workplace = &worker->workplace;
    gw_monitor_enter(&worker->monitor);
    worker->stopping = true;
    gw_monitor_notify(&worker->monitor);
    gw_monitor_leave(&worker->monitor);
    if (workplace->session)
        gw_loop_call(workplace->loop, leave, workplace->session);
    gw_thread_join(&worker->thread);
    gw_loop_stop(workplace->loop);
    gw_session_close(workplace->session);
    gw_hub_stop(workplace->hub);
    gw_loop_destroy(workplace->loop);
    gw_hub_destroy(workplace->hub);
    gw_wire_free(worker->next);
    gw_monitor_destroy(&worker->orders.monitor);
    gw_monitor_destroy(&worker->monitor);
    free(worker);
}
