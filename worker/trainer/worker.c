#include "worker/trainer/worker.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/settings/setting_list.h"
#include "worker/trainer/trainer.h"

struct gw_worker {
    gw_workplace workplace;
    gw_session_listener listener;
    gw_thread thread;
    gw_assignment current; /* the thread's */

    gw_monitor monitor; /* guards the rest */
    gw_assignment next; /* none if its id is 0 */
    bool stopping;
};

static bool await_assignment(gw_worker *worker) {
    gw_monitor_enter(&worker->monitor);
    while (!worker->next.job_id && !worker->stopping)
        gw_monitor_wait(&worker->monitor, GW_NEVER);
    bool assigned = !worker->stopping;
    worker->current = worker->next;
    worker->next.job_id = 0;
    gw_monitor_leave(&worker->monitor);
    return assigned;
}

static void *work(void *context) {
    gw_worker *worker = context;
    while (await_assignment(worker)) {
        const char *name = worker->current.settings.name;
        gw_error error;
        gw_log(GW_LOG_INFO, "job=%s began", name);
        if (gw_train(&worker->workplace, &worker->current, &error) == GW_OK)
            gw_log(GW_LOG_INFO, "job=%s finished", name);
        else
            gw_log(GW_LOG_WARN, "job=%s failed: %s", name, error.message);
    }
    return NULL;
}

static gw_status read_assignment(const Gw__Assignment *message, gw_assignment *out,
                                 gw_error *error) {
    GW_TRY(gw_settings_from_list(&out->settings, message->settings, message->n_settings, error));
    GW_TRY(gw_path_absolute(&out->output, "/", message->output, error));
    if (out->settings.train.slots == 0)
        return gw_fail(error, GW_INVALID, "the assignment leaves train.slots open");
    out->job_id = message->job_id;
    return GW_OK;
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_worker *worker = context;
    gw_error error;
    if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT)
        return;
    gw_monitor_enter(&worker->monitor);
    worker->next.job_id = 0;
    gw_status status = read_assignment(message->assignment, &worker->next, &error);
    gw_monitor_notify(&worker->monitor);
    gw_monitor_leave(&worker->monitor);
    if (status != GW_OK)
        gw_session_send_failure(worker->workplace.session, message->assignment->job_id, &error);
}

static gw_status start(gw_worker *worker, const gw_node_options *options, gw_node_events events,
                       gw_error *error) {
    gw_workplace *workplace = &worker->workplace;
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_TRAINER;
    registration.device = workplace->device->kind;
    GW_TRY(gw_loop_create(&workplace->loop, error));
    GW_TRY(gw_session_open(workplace->loop, options, &registration, events, &workplace->session,
                           error));
    worker->listener = (gw_session_listener){.received = coordinator_said, .context = worker};
    gw_session_listen(workplace->session, &worker->listener);
    GW_TRY(gw_thread_start(&worker->thread, "gw-train", work, worker, error));
    return gw_loop_start(workplace->loop, error);
}

gw_status gw_worker_start(const gw_node_options *options, gw_device *device, gw_node_events events,
                          gw_worker **worker, gw_error *error) {
    GW_TRY(GW_NEW(*worker, 1, error));
    (*worker)->workplace = (gw_workplace){.device = device, .insecure = options->insecure};
    gw_monitor_init(&(*worker)->monitor);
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
    gw_loop_destroy(workplace->loop);
    gw_monitor_destroy(&worker->monitor);
    free(worker);
}
