#include "worker/runtime/assignment.h"

gw_assignment gw_assignment_take(gw_worker_node *node) {
    gw_assignment taken = {node, node->number, node->next};
    node->next = NULL;
    node->is_hung = false;
    return taken;
}

gw_status gw_assignment_check(const gw_assignment *assignment, gw_error *error) {
    gw_worker_node *node = assignment->node;
    gw_monitor_enter(&node->monitor);
    bool has_ended = node->number != assignment->number || node->job_id == 0;
    if (has_ended)
        *error = node->verdict;
    gw_monitor_leave(&node->monitor);
    return has_ended ? gw_error_status(error) : GW_OK;
}

static gw_status look(void *assignment, const gw_artifact_status *status, gw_error *error) {
    return gw_assignment_check(assignment, error);
}

gw_watcher gw_assignment_watcher(const gw_assignment *assignment) {
    return (gw_watcher){look, (void *)assignment};
}

typedef struct send_request {
    const gw_assignment *assignment;
    const Gw__NodeMessage *message;
    const gw_error *resignation;
    bool was_assigned;
} send_request;

/* This runs on the loop's thread, so that the assignment cannot change between check and send. */
static void send_on_loop(void *context) {
    send_request *request = context;
    gw_worker_node *node = request->assignment->node;
    uint64_t job_id = request->assignment->message->job_id;
    gw_error unused;
    request->was_assigned = gw_assignment_check(request->assignment, &unused) == GW_OK;
    if (request->was_assigned && request->message) {
        gw_session_send(node->session, request->message);
    } else if (request->was_assigned) {
        gw_worker_node_end_job(node, job_id, request->resignation);
        gw_session_send_failure(node->session, job_id, request->resignation);
    }
}

void gw_assignment_send(const gw_assignment *assignment, const Gw__NodeMessage *message) {
    gw_loop_call(assignment->node->loop, send_on_loop, &(send_request){assignment, message});
}

void gw_assignment_report(const gw_assignment *assignment, const Gw__Metrics *metrics,
                          const gw_values *values) {
    Gw__Progress progress = GW__PROGRESS__INIT;
    progress.job_id = assignment->message->job_id;
    progress.metrics = (Gw__Metrics *)metrics;
    progress.values = values->items;
    progress.n_values = values->count;
    gw_assignment_send(assignment, GW_FROM_NODE(PROGRESS, progress, &progress));
}

void gw_assignment_notice(const gw_assignment *assignment, uint64_t unsaved_step,
                          const char *format, ...) {
    gw_error note;
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    Gw__Notice notice = GW__NOTICE__INIT;
    notice.job_id = assignment->message->job_id;
    notice.text = note.message;
    notice.unsaved_step = unsaved_step;
    gw_assignment_send(assignment, GW_FROM_NODE(NOTICE, notice, &notice));
}

bool gw_assignment_resign(const gw_assignment *assignment, const gw_error *why) {
    send_request last = {assignment, .resignation = why};
    gw_loop_call(assignment->node->loop, send_on_loop, &last);
    return last.was_assigned;
}
