/* What the coordinator does for each of its methods. */
#include <string.h>

#include "common/identity/identity.h"
#include "server/coordinator/service/coordinator_state.h"
#include "server/coordinator/storage/output.h"

static void node_spoke(gw_caller *from, const void *message) {
    gw_coordinator *coordinator = from->coordinator;
    gw_cluster_received(coordinator->cluster, from->peer, from->host, message,
                        gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

/* What the settings show is refused at once, and the earlier job keeps its status. The workers
 * compare the model and the data. */
static gw_status check_rerun(const gw_submission *submission, gw_error *error) {
    if (submission->history.count == 0)
        return GW_OK;
    const gw_settings *settings = &submission->settings;
    const char *metadata = submission->history.checkpoints[0]->metadata;
    gw_checkpoint newest;
    gw_change change = {0};
    gw_status status =
        gw_checkpoint_parse(&newest, (gw_piece){(uint8_t *)metadata, strlen(metadata)}, error);
    if (status == GW_OK)
        gw_identity_compare_settings(&change, &newest, settings);
    gw_rerun rerun = {settings->name, false, submission->request->on_change,
                      settings->train.steps && newest.step >= settings->train.steps};
    gw_checkpoint_free(&newest);
    bool restarts;
    return status == GW_OK ? gw_change_decide(&change, rerun, &restarts, error) : status;
}

static gw_status submit(gw_coordinator *coordinator, const Gw__SubmitJobRequest *request,
                        gw_submission *submission, const Gw__JobStatus **status, gw_error *error) {
    GW_TRY(gw_cluster_check_request(coordinator->cluster, request, submission, error));
    for (size_t i = 0; i < request->n_inputs; i++)
        GW_TRY(gw_artifact_store_keep_input(coordinator->artifacts, request->inputs[i], error));
    GW_TRY(gw_output_read_history(submission->output.text, &submission->history, error));
    GW_TRY(check_rerun(submission, error));
    return gw_cluster_submit(coordinator->cluster, submission, gw_coordinator_now(coordinator),
                             status, error);
}

static void submit_job(gw_caller *from, const void *request) {
    gw_coordinator *coordinator = from->coordinator;
    const Gw__JobStatus *status = NULL;
    gw_submission submission = {0};
    gw_error error;
    submit(coordinator, request, &submission, &status, &error);
    gw_history_free(&submission.history);
    if (gw_coordinator_carry_out(coordinator))
        gw_caller_answer(from, status, &error);
    else
        gw_caller_answer(from, NULL, &coordinator->effects.fault);
}

static const Gw__JobStatus *look_up(gw_caller *from, const Gw__JobRequest *request,
                                    gw_error *error) {
    const Gw__JobStatus *status = NULL;
    gw_cluster_look_up(from->coordinator->cluster, request, &status, error);
    return status;
}

static void get_job(gw_caller *from, const void *request) {
    gw_error error;
    gw_caller_answer(from, look_up(from, request, &error), &error);
}

static void watch_job(gw_caller *from, const void *request) {
    gw_error error;
    const Gw__JobStatus *status = look_up(from, request, &error);
    if (status && !gw_job_state_is_final(status->state)) {
        gw_format(from->watching, sizeof from->watching, "%s", status->name);
        gw_stream_send(from->stream, &status->base, NULL);
    } else {
        gw_caller_answer(from, status, &error);
    }
}

static void checkpoint_job(gw_caller *from, const void *request) {
    const char *name = ((const Gw__JobRequest *)request)->name;
    gw_error error;
    const Gw__JobStatus *status = look_up(from, request, &error);
    if (status && gw_cluster_request_checkpoint(from->coordinator->cluster, name,
                                                &from->awaited_step, &error) == GW_OK) {
        gw_format(from->watching, sizeof from->watching, "%s", name);
        gw_caller_inform(from, status);
    } else {
        gw_caller_hang_up(from, &error);
    }
}

/* Gives the status afterwards, or NULL having answered. */
static const Gw__JobStatus *control(gw_caller *from, const Gw__JobRequest *request,
                                    gw_control asked) {
    gw_coordinator *coordinator = from->coordinator;
    gw_error error;
    gw_status status = gw_cluster_control(coordinator->cluster, request, asked,
                                          gw_coordinator_now(coordinator), &error);
    if (!gw_coordinator_carry_out(coordinator))
        status = (error = coordinator->effects.fault).status;
    const Gw__JobStatus *job = status == GW_OK ? look_up(from, request, &error) : NULL;
    if (!job)
        gw_caller_hang_up(from, &error);
    return job;
}

static void pause_job(gw_caller *from, const void *request) {
    const Gw__JobStatus *status = control(from, request, GW_CONTROL_PAUSE);
    if (!status)
        return;
    from->awaits_pause = true;
    gw_format(from->watching, sizeof from->watching, "%s", status->name);
    gw_caller_inform(from, status);
}

static void resume_job(gw_caller *from, const void *request) {
    const Gw__JobStatus *status = control(from, request, GW_CONTROL_RESUME);
    if (status)
        gw_caller_answer(from, status, NULL);
}

static void cancel_job(gw_caller *from, const void *request) {
    const Gw__JobStatus *status = control(from, request, GW_CONTROL_CANCEL);
    if (status)
        gw_caller_answer(from, status, NULL);
}

/* The output goes first, so that a crash leaves a job to delete again and no stray files. */
static gw_status discard_output(gw_coordinator *coordinator, const Gw__JobStatus *job,
                                gw_error *error) {
    gw_path output;
    GW_TRY(gw_path_join(&output, coordinator->jobs_directory.text, job->name, error));
    return gw_job_state_is_final(job->state)
               ? gw_output_writer_discard(coordinator->writer, output.text, error)
               : GW_OK;
}

static void delete_job(gw_caller *from, const void *request) {
    gw_coordinator *coordinator = from->coordinator;
    gw_error error;
    const Gw__JobStatus *job = look_up(from, request, &error);
    Gw__JobStatus *last = job ? gw_wire_copy(&job->base, &error) : NULL;
    bool is_deleted = last && discard_output(coordinator, last, &error) == GW_OK &&
                      gw_cluster_delete(coordinator->cluster, request,
                                        gw_coordinator_now(coordinator), &error) == GW_OK;
    if (gw_coordinator_carry_out(coordinator))
        gw_caller_answer(from, is_deleted ? last : NULL, &error);
    else
        gw_caller_answer(from, NULL, &coordinator->effects.fault);
    gw_wire_free(last);
}

static void send_brief(void *to, const Gw__JobStatus *job) {
    Gw__JobStatus brief = *job;
    brief.n_events = brief.n_notices = 0;
    gw_stream_send(((gw_caller *)to)->stream, &brief.base, NULL);
}

static void list_jobs(gw_caller *from, const void *request) {
    gw_cluster_each_job(from->coordinator->cluster, send_brief, from);
    gw_caller_hang_up(from, NULL);
}

typedef struct node_listing {
    gw_stream *stream;
    const char *job;
} node_listing;

static void send_node(void *context, const Gw__NodeStatus *node) {
    const node_listing *listing = context;
    bool is_wanted = !listing->job[0];
    for (size_t i = 0; i < node->n_jobs; i++)
        is_wanted |= strcmp(node->jobs[i], listing->job) == 0;
    if (is_wanted)
        gw_stream_send(listing->stream, &node->base, NULL);
}

static void list_nodes(gw_caller *from, const void *request) {
    gw_coordinator *coordinator = from->coordinator;
    node_listing listing = {from->stream, ((const Gw__ListNodesRequest *)request)->job};
    gw_cluster_each_node(coordinator->cluster, gw_coordinator_now(coordinator), send_node,
                         &listing);
    gw_caller_hang_up(from, NULL);
}

static void send_line(void *to, const Gw__LogLine *line) {
    gw_stream_send(((gw_caller *)to)->stream, &line->base, NULL);
}

static void read_log(gw_caller *from, const void *message) {
    const Gw__LogRequest *request = message;
    gw_coordinator *coordinator = from->coordinator;
    const Gw__JobStatus *job;
    gw_error error;
    if (gw_cluster_job_status(coordinator->cluster, request->name, &job, &error) ||
        gw_job_logs_read(&coordinator->logs, job->name, request->after, send_line, from, &error)) {
        gw_caller_hang_up(from, &error);
    } else if (!request->follow || gw_job_state_is_final(job->state)) {
        gw_caller_hang_up(from, NULL);
    } else {
        from->follows_log = true;
        gw_format(from->watching, sizeof from->watching, "%s", job->name);
    }
}

static void drain_node(gw_caller *from, const void *request) {
    gw_coordinator *coordinator = from->coordinator;
    const char *name = ((const Gw__NodeRequest *)request)->name;
    gw_error error;
    gw_format(from->drained_name, sizeof from->drained_name, "%s", name);
    if (gw_cluster_drain(coordinator->cluster, name, gw_coordinator_now(coordinator),
                         &from->draining, &error) != GW_OK)
        gw_caller_hang_up(from, &error);
    gw_coordinator_carry_out(coordinator);
}

static void member_spoke(gw_caller *from, const void *standing) {
    gw_coordinator *coordinator = from->coordinator;
    gw_tracker_received(coordinator->tracker, from->peer, standing,
                        gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

/* The call goes on as an artifact's. */
static gw_stream *hand_over(gw_caller *from) {
    gw_stream *stream = from->stream;
    from->stream = NULL;
    gw_caller_hang_up(from, NULL);
    return stream;
}

static void upload(gw_caller *from, const void *first) {
    gw_coordinator *coordinator = from->coordinator;
    const Gw__UploadLabel *label = ((const Gw__Delivery *)first)->label;
    const char *output = NULL;
    gw_error error = {GW_INVALID, "an upload must begin with its label"};
    if (label && label->is_for_relay) {
        gw_relay_add_source(&coordinator->relay, label->name, hand_over(from));
        return;
    }
    /* A job's output comes from its workers, and its inputs from whoever may submit it. */
    if (!label ||
        gw_stream_authorize(from->stream, label->job_id ? GW_NODES : GW_OPERATORS, &error) ||
        (label->job_id && gw_cluster_expects_output(coordinator->cluster, label->job_id,
                                                    label->name, &output, &error)) ||
        (output && gw_output_make_way(output, label->name, &error)))
        gw_caller_hang_up(from, &error);
    else
        gw_artifact_store_take_upload(coordinator->artifacts, label, output, hand_over(from));
}

/* `name` is a job's, alone or with a slash and one of its checkpoints. */
static gw_status find_output(gw_cluster *cluster, const char *name, gw_file_set *files,
                             gw_error *error) {
    char job_name[GW_ARTIFACT_NAME_BYTES];
    const char *checkpoint = strchrnul(name, '/');
    const Gw__JobStatus *job;
    gw_format(job_name, sizeof job_name, "%.*s", (int)(checkpoint - name), name);
    GW_TRY(gw_cluster_job_status(cluster, job_name, &job, error));
    if (!gw_path_exists(job->output))
        return gw_fail(error, GW_INVALID, "the job has no output yet");
    if (checkpoint[0])
        return gw_output_list(job->output, checkpoint + 1, files, error);
    return gw_path_absolute(&files->directory, "/", job->output, error);
}

static void pull(gw_caller *from, const void *first) {
    gw_coordinator *coordinator = from->coordinator;
    const char *name = ((const Gw__PullRequest *)first)->name;
    gw_file_set files = {0};
    gw_error error;
    if (((const Gw__PullRequest *)first)->wants_relay)
        gw_relay_add_receiver(&coordinator->relay, name, hand_over(from));
    else if (strncmp(name, GW_OUTPUT_PREFIX, strlen(GW_OUTPUT_PREFIX)) != 0)
        gw_artifact_store_serve_input(coordinator->artifacts, name, hand_over(from));
    else if (find_output(coordinator->cluster, name + strlen(GW_OUTPUT_PREFIX), &files, &error))
        gw_caller_hang_up(from, &error);
    else
        gw_artifact_store_serve_files(coordinator->artifacts, name, &files, hand_over(from));
    gw_file_set_free(&files);
}

#define CALLED(handler, type, SORT)                                                                \
    static void handler##_called(void *coordinator, gw_stream *stream) {                           \
        static const gw_purpose purpose = {&gw__##type##__descriptor, handler, GW_CALL_##SORT};    \
        gw_caller_accept(coordinator, stream, &purpose);                                           \
    }

CALLED(node_spoke, node_message, SESSION)
CALLED(submit_job, submit_job_request, REQUEST)
CALLED(get_job, job_request, REQUEST)
CALLED(watch_job, job_request, WATCH)
CALLED(checkpoint_job, job_request, REQUEST)
CALLED(pause_job, job_request, REQUEST)
CALLED(resume_job, job_request, REQUEST)
CALLED(cancel_job, job_request, REQUEST)
CALLED(delete_job, job_request, REQUEST)
CALLED(list_jobs, list_jobs_request, REQUEST)
CALLED(list_nodes, list_nodes_request, REQUEST)
CALLED(read_log, log_request, WATCH)
CALLED(drain_node, node_request, REQUEST)
CALLED(member_spoke, standing, TRANSFER)
CALLED(upload, delivery, TRANSFER)
CALLED(pull, pull_request, TRANSFER)

const gw_method gw_coordinator_methods[] = {
    {GW_METHOD_ATTEND, node_spoke_called, GW_NODES},
    {GW_METHOD_SUBMIT_JOB, submit_job_called, GW_OPERATORS},
    {GW_METHOD_GET_JOB, get_job_called, GW_OPERATORS},
    {GW_METHOD_WATCH_JOB, watch_job_called, GW_OPERATORS},
    {GW_METHOD_CHECKPOINT_JOB, checkpoint_job_called, GW_OPERATORS},
    {GW_METHOD_PAUSE_JOB, pause_job_called, GW_OPERATORS},
    {GW_METHOD_RESUME_JOB, resume_job_called, GW_OPERATORS},
    {GW_METHOD_CANCEL_JOB, cancel_job_called, GW_OPERATORS},
    {GW_METHOD_DELETE_JOB, delete_job_called, GW_OPERATORS},
    {GW_METHOD_LIST_JOBS, list_jobs_called, GW_OPERATORS},
    {GW_METHOD_LIST_NODES, list_nodes_called, GW_OPERATORS},
    {GW_METHOD_READ_LOG, read_log_called, GW_OPERATORS},
    {GW_METHOD_DRAIN_NODE, drain_node_called, GW_OPERATORS},
    {GW_METHOD_SHARE, member_spoke_called, GW_NODES},
    {GW_METHOD_UPLOAD, upload_called, GW_EITHER_ROLE},
    {GW_METHOD_PULL, pull_called, GW_EITHER_ROLE},
    {0}};
