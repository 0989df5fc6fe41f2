#include "worker/trainer/worker.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/trainer/trainer.h"

enum {
    STUCK_MS = 30000, /* after it was given up as hung, until this process gives up too */
    STOP_MS = 10000
};

struct gw_worker {
    gw_workplace workplace;
    gw_session_listener listener;
    gw_node_events events;
    gw_engagement engagement;
    gw_worker_metrics metrics;
    gw_thread thread;
    gw_timer watchdog;
    uint64_t hung_number, registered_job_id; /* the loop's */

    gw_monitor monitor;                   /* guards the rest */
    Gw__Assignment *next;                 /* or NULL */
    uint64_t next_number, running_number; /* of engagements; the latter is 0 between them */
    bool stopping;
};

/* NULL once the worker is stopping. */
static Gw__Assignment *await_assignment(gw_worker *worker, uint64_t *number) {
    gw_monitor_enter(&worker->monitor);
    worker->running_number = 0;
    gw_monitor_notify(&worker->monitor);
    while (!worker->next && !worker->stopping)
        gw_monitor_wait(&worker->monitor, GW_NEVER);
    Gw__Assignment *taken = worker->stopping ? NULL : worker->next;
    if (taken) {
        worker->next = NULL;
        worker->running_number = *number = worker->next_number;
    }
    gw_monitor_leave(&worker->monitor);
    return taken;
}

static void *work(void *context) {
    gw_worker *worker = context;
    uint64_t number;
    for (Gw__Assignment *taken; (taken = await_assignment(worker, &number)); gw_wire_free(taken))
        gw_train(&worker->workplace, taken, number);
    return NULL;
}

static void take_assignment(gw_worker *worker, const Gw__Assignment *assignment) {
    gw_error error;
    Gw__Assignment *copy = gw_wire_copy(&assignment->base, &error);
    if (!copy) {
        gw_session_send_failure(worker->workplace.session, assignment->job_id, &error);
        return;
    }
    gw_monitor_enter(&worker->monitor);
    gw_wire_free(worker->next);
    worker->next = copy;
    worker->next_number = gw_engagement_begin(&worker->engagement, assignment->job_id);
    gw_monitor_notify(&worker->monitor);
    gw_monitor_leave(&worker->monitor);
}

static uint64_t running_number(gw_worker *worker) {
    gw_monitor_enter(&worker->monitor);
    uint64_t number = worker->running_number;
    gw_monitor_leave(&worker->monitor);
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

static void take_release(gw_worker *worker, const Gw__Release *release) {
    gw_error verdict = {GW_FAILED, "the job has ended"};
    if (release->fault)
        gw_error_from_fault(&verdict, release->fault);
    uint64_t number = running_number(worker);
    if (!gw_engagement_end(&worker->engagement, release->job_id, &verdict) ||
        verdict.status != GW_TIMEOUT || number == 0 || number == worker->hung_number)
        return;
    worker->hung_number = number;
    gw_loop_schedule(worker->workplace.loop, &worker->watchdog, STUCK_MS);
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT)
        take_assignment(context, message->assignment);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        take_release(context, message->release);
}

static void fill_registration(void *context, Gw__Register *registration) {
    gw_worker *worker = context;
    registration->job_id = worker->registered_job_id = gw_engagement_job(&worker->engagement);
}

/* It may have had to resign while the registration was on its way. */
static void welcomed(void *context) {
    gw_worker *worker = context;
    if (worker->registered_job_id && !gw_engagement_job(&worker->engagement))
        gw_session_send_failure(worker->workplace.session, worker->registered_job_id,
                                &worker->engagement.verdict);
}

/* While a job is stepping, only its steps count: an upload must not hide a hung one. */
static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    if (heartbeat->step == 0)
        heartbeat->progress += gw_hub_progress(((gw_worker *)context)->workplace.hub);
}

static void session_ended(void *context, const gw_error *why) {
    gw_engagement_end(&((gw_worker *)context)->engagement, 0, why);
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
    worker->listener = (gw_session_listener){.received = coordinator_said,
                                             .fill_registration = fill_registration,
                                             .welcomed = welcomed,
                                             .fill_heartbeat = fill_heartbeat,
                                             .ended = session_ended,
                                             .context = worker};
    worker->events = events;
    worker->watchdog = (gw_timer){check_for_hang, worker};
    gw_session_listen(workplace->session, &worker->listener);
    gw_session_vouch_for(workplace->session, gw_hub_listener(workplace->hub));
    GW_TRY(gw_thread_start(&worker->thread, "gw-train", work, worker, error));
    return gw_loop_start(workplace->loop, error);
}

gw_status gw_worker_start(gw_worker_options *options, gw_device *device, gw_node_events events,
                          gw_worker **worker, gw_error *error) {
    GW_TRY(GW_NEW(*worker, 1, error));
    (*worker)->workplace = (gw_workplace){.device = device,
                                          .cache = options->cache,
                                          .roots = options->roots,
                                          .engagement = &(*worker)->engagement,
                                          .metrics = &(*worker)->metrics,
                                          .security = options->node.security};
    gw_monitor_init(&(*worker)->monitor);
    gw_monitor_init(&(*worker)->engagement.monitor);
    gw_status status = start(*worker, options, events, error);
    if (status != GW_OK) {
        gw_worker_stop(*worker);
        *worker = NULL;
    }
    return status;
}

static void describe(void *metrics, gw_page *page) {
    gw_worker_metrics_describe(metrics, page);
}

gw_subject gw_worker_subject(gw_worker *worker) {
    const gw_workplace *workplace = &worker->workplace;
    return (gw_subject){workplace->loop, gw_hub_listener(workplace->hub), describe,
                        &worker->metrics};
}

static void leave(void *session) {
    gw_session_leave(session);
}

void gw_worker_hand_over(gw_worker *worker) {
    gw_session_drain(worker->workplace.session);
}

static bool await_trainer(gw_worker *worker) {
    int64_t deadline_ms = gw_now_ms() + STOP_MS;
    gw_monitor_enter(&worker->monitor);
    while (worker->running_number && gw_monitor_wait(&worker->monitor, deadline_ms)) {
    }
    bool has_returned = worker->running_number == 0;
    gw_monitor_leave(&worker->monitor);
    return has_returned;
}

bool gw_worker_stop(gw_worker *worker) {
    if (!worker)
        return true;
    gw_workplace *workplace = &worker->workplace;
    gw_monitor_enter(&worker->monitor);
    worker->stopping = true;
    gw_monitor_notify(&worker->monitor);
    gw_monitor_leave(&worker->monitor);
    if (workplace->session)
        gw_loop_call(workplace->loop, leave, workplace->session);
    if (!await_trainer(worker))
        return false;
    gw_thread_join(&worker->thread);
    gw_loop_stop(workplace->loop);
    gw_session_close(workplace->session);
    gw_hub_stop(workplace->hub);
    gw_loop_destroy(workplace->loop);
    gw_hub_destroy(workplace->hub);
    gw_wire_free(worker->next);
    gw_monitor_destroy(&worker->engagement.monitor);
    gw_monitor_destroy(&worker->monitor);
    free(worker);
    return true;
}
