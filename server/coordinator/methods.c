/* What the coordinator does for each of its methods. */
#include <string.h>

#include "server/coordinator/coordinator_state.h"

static void node_spoke(gw_caller *from, const void *message) {
    gw_coordinator *coordinator = from->coordinator;
    gw_cluster_received(coordinator->cluster, from->peer, from->host, message,
                        gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

static void answer(gw_caller *to, const Gw__JobStatus *status, const gw_error *error) {
    if (status)
        gw_stream_send(to->stream, &status->base, NULL);
    gw_caller_hang_up(to, status ? NULL : error);
}

static void submit_job(gw_caller *from, const void *request) {
    gw_coordinator *coordinator = from->coordinator;
    const Gw__JobStatus *status = NULL;
    const Gw__SubmitJobRequest *asked = request;
    gw_error error;
    for (size_t i = 0; i < asked->n_inputs; i++) {
        if (gw_depot_keep_input(coordinator->depot, asked->inputs[i], &error) != GW_OK) {
            answer(from, NULL, &error);
            return;
        }
    }
    gw_cluster_submit(coordinator->cluster, request, gw_coordinator_now(coordinator), &status,
                      &error);
    if (gw_coordinator_carry_out(coordinator))
        answer(from, status, &error);
    else
        answer(from, NULL, &coordinator->effects.fault);
}

static const Gw__JobStatus *look_up(gw_caller *from, const Gw__JobRequest *request,
                                    gw_error *error) {
    const Gw__JobStatus *status = NULL;
    gw_cluster_job_status(from->coordinator->cluster, request->name, &status, error);
    return status;
}

static void get_job(gw_caller *from, const void *request) {
    gw_error error;
    answer(from, look_up(from, request, &error), &error);
}

static void watch_job(gw_caller *from, const void *request) {
    gw_error error;
    const Gw__JobStatus *status = look_up(from, request, &error);
    if (status && !gw_job_state_is_final(status->state)) {
        gw_format(from->watching, sizeof from->watching, "%s", status->name);
        gw_stream_send(from->stream, &status->base, NULL);
    } else {
        answer(from, status, &error);
    }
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
    if (!label || (label->job_id && gw_cluster_expects_output(coordinator->cluster, label->job_id,
                                                              label->name, &output, &error)))
        gw_caller_hang_up(from, &error);
    else
        gw_depot_take_upload(coordinator->depot, label, output, hand_over(from));
}

static void pull(gw_caller *from, const void *first) {
    gw_coordinator *coordinator = from->coordinator;
    const char *name = ((const Gw__PullRequest *)first)->name;
    const Gw__JobStatus *job;
    gw_error error;
    if (strncmp(name, GW_OUTPUT_PREFIX, strlen(GW_OUTPUT_PREFIX)) != 0)
        gw_depot_serve_input(coordinator->depot, name, hand_over(from));
    else if (gw_cluster_job_status(coordinator->cluster, name + strlen(GW_OUTPUT_PREFIX), &job,
                                   &error))
        gw_caller_hang_up(from, &error);
    else if (!gw_path_exists(job->output))
        gw_caller_hang_up(from, &(gw_error){GW_INVALID, "the job has no output yet"});
    else
        gw_depot_serve_directory(coordinator->depot, NULL, job->output, hand_over(from));
}

#define CALLED(handler, type)                                                                      \
    static void handler##_called(void *coordinator, gw_stream *stream) {                           \
        static const gw_purpose purpose = {&gw__##type##__descriptor, handler};                    \
        gw_caller_accept(coordinator, stream, &purpose);                                           \
    }

CALLED(node_spoke, node_message)
CALLED(submit_job, submit_job_request)
CALLED(get_job, job_request)
CALLED(watch_job, job_request)
CALLED(member_spoke, standing)
CALLED(upload, delivery)
CALLED(pull, pull_request)

const gw_method gw_coordinator_methods[] = {
    {GW_METHOD_ATTEND, node_spoke_called},  {GW_METHOD_SUBMIT_JOB, submit_job_called},
    {GW_METHOD_GET_JOB, get_job_called},    {GW_METHOD_WATCH_JOB, watch_job_called},
    {GW_METHOD_SHARE, member_spoke_called}, {GW_METHOD_UPLOAD, upload_called},
    {GW_METHOD_PULL, pull_called},          {0}};
