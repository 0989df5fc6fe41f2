/* The methods that need the disk. Each is checked on the loop, does its reading or renaming on the
 * files' thread, and goes on back on the loop, where its caller or its job may have gone meanwhile.
 */
#include <string.h>

#include "common/base/memory.h"
#include "common/identity/identity.h"
#include "common/trust/authority.h"
#include "common/trust/token.h"
#include "server/coordinator/service/coordinator_state.h"
#include "server/coordinator/storage/output.h"

#define CALL_LIMIT 4096 /* also of those whose callers have given up */
#define TOKEN_LIMIT                                                                                \
    256 /* of those; anyone can make such a call, and must not crowd out the rest                  \
         */

typedef struct disk_call disk_call;

typedef struct disk_method {
    gw_status (*check)(disk_call *call, gw_error *error);
    gw_status (*work)(disk_call *call, gw_error *error); /* on the files' thread */
    void (*finish)(disk_call *call, gw_caller *from);    /* also after a failure of either */
    bool needs_fresh_output; /* it starts again if an output is cleared or discarded meanwhile */
    bool outlives_caller;    /* it is finished even if `from` is NULL by then */
} disk_method;

struct disk_call {
    const disk_method *method;
    gw_coordinator *coordinator;
    gw_peer peer;
    void *message; /* a copy of the request */
    gw_lane_request request;
    uint64_t output_changes;
    gw_error outcome;

    /* Each method uses some of these. */
    gw_submission submission;
    Gw__JobStatus *job; /* as it was at the check */
    gw_path output;
    bool is_refused_by_disk;
    gw_effects lines;
    gw_file_set files;
    gw_token token;
    bool has_token_place; /* it counts for TOKEN_LIMIT */
    gw_pem certificate;
};

static void free_call(disk_call *call) {
    call->coordinator->disk.call_count--;
    call->coordinator->disk.token_count -= call->has_token_place;
    gw_history_free(&call->submission.history);
    gw_wire_free(call->job);
    gw_effects_free(&call->lines);
    gw_file_set_free(&call->files);
    gw_wire_free(call->message);
    free(call);
}

static void work_on_lane(void *context) {
    disk_call *call = context;
    call->outcome.status = call->method->work(call, &call->outcome);
}

/* Returns whether the call has gone to the files' thread. */
static bool check_and_post(disk_call *call) {
    gw_disk *disk = &call->coordinator->disk;
    call->outcome.status = call->method->check(call, &call->outcome);
    if (call->outcome.status != GW_OK)
        return false;
    call->output_changes = disk->output_changes;
    gw_effect_lane_request(disk->files, &call->request);
    return true;
}

static void back_on_loop(void *context, bool is_cancelled) {
    disk_call *call = context;
    gw_caller *from = is_cancelled ? NULL : gw_caller_find(call->coordinator, call->peer);
    if (from && call->method->needs_fresh_output &&
        call->output_changes != call->coordinator->disk.output_changes && check_and_post(call))
        return;
    if (from || (!is_cancelled && call->method->outlives_caller))
        call->method->finish(call, from);
    free_call(call);
}

static void begin(gw_caller *from, const disk_method *method, const void *message) {
    gw_coordinator *coordinator = from->coordinator;
    gw_error error;
    disk_call *call;
    if (coordinator->disk.call_count == CALL_LIMIT) {
        gw_error_set(&error, GW_UNREACHABLE, "%d calls are waiting for its disk", CALL_LIMIT);
        gw_caller_hang_up(from, &error);
    } else if (GW_NEW(call, 1, &error) != GW_OK) {
        gw_caller_hang_up(from, &error);
    } else {
        coordinator->disk.call_count++;
        *call = (disk_call){method, coordinator, from->peer,
                            .request = {work_on_lane, back_on_loop, call}};
        call->message = gw_wire_copy(message, &call->outcome);
        if (call->message && check_and_post(call))
            return;
        method->finish(call, from);
        free_call(call);
    }
}

static gw_status note_job(disk_call *call, const Gw__JobStatus *job, gw_error *error) {
    call->job = gw_wire_copy(&job->base, error);
    return call->job ? GW_OK : GW_EXHAUSTED;
}

/* ---- Admit: first the token in the headers, and only then is a stranger's request read ---- */

static gw_status check_guess(disk_call *call, gw_error *error) {
    gw_coordinator *coordinator = call->coordinator;
    const gw_caller *from = gw_caller_find(coordinator, call->peer);
    if (!coordinator->options.authority)
        return gw_fail(error, GW_INVALID,
                       "it takes no tokens, since `gradwire up` did not start it");
    GW_TRY(gw_guess_limiter_check(&coordinator->guesses, from->host,
                                  gw_coordinator_now(coordinator).now_ms, error));
    if (coordinator->disk.token_count == TOKEN_LIMIT)
        return gw_fail(error, GW_UNREACHABLE, "%d tokens are waiting for its disk", TOKEN_LIMIT);
    coordinator->disk.token_count++;
    call->has_token_place = true;
    call->token = gw_token_from_bearer(gw_stream_bearer(from->stream));
    return GW_OK;
}

static gw_status check_token(disk_call *call, gw_error *error) {
    return gw_token_check(call->coordinator->options.authority, &call->token, error);
}

/* The limit is checked again, or guesses that were sent all at once would each get an answer. */
static void judge_guess(disk_call *call, gw_caller *from) {
    gw_coordinator *coordinator = call->coordinator;
    gw_moment at = gw_coordinator_now(coordinator);
    if (!call->has_token_place ||
        gw_guess_limiter_check(&coordinator->guesses, from->host, at.now_ms, &call->outcome)) {
        gw_caller_hang_up(from, &call->outcome);
    } else if (call->outcome.status != GW_OK) {
        gw_guess_limiter_count(&coordinator->guesses, from->host, at.now_ms);
        gw_effects_log(at.effects, GW_LOG_WARN, "refused %s: %s", from->host,
                       call->outcome.message);
        gw_caller_hang_up(from, &call->outcome);
    } else {
        gw_stream_pause(from->stream, false);
    }
    gw_coordinator_carry_out(coordinator);
}

static gw_status check_nothing(disk_call *call, gw_error *error) {
    return GW_OK;
}

static gw_status issue_certificate(disk_call *call, gw_error *error) {
    const Gw__AdmitRequest *request = call->message;
    return gw_authority_admit(call->coordinator->options.authority, request->certificate_request,
                              &call->certificate, error);
}

static void answer_admission(disk_call *call, gw_caller *from) {
    Gw__Admission admission = GW__ADMISSION__INIT;
    admission.certificate = call->certificate.text;
    if (call->outcome.status == GW_OK) {
        gw_effects_log(&call->coordinator->effects, GW_LOG_INFO, "admitted %s with the token %s",
                       from->host, gw_token_from_bearer(gw_stream_bearer(from->stream)).id);
        gw_stream_send(from->stream, &admission.base, NULL);
    }
    gw_caller_hang_up(from, call->outcome.status == GW_OK ? NULL : &call->outcome);
    gw_coordinator_carry_out(call->coordinator);
}

static void admit(gw_caller *from, const void *request) {
    static const disk_method method = {check_nothing, issue_certificate, answer_admission};
    begin(from, &method, request);
}

void gw_method_admit_called(void *coordinator, gw_stream *stream) {
    static const gw_purpose purpose = {&gw__admit_request__descriptor, admit, GW_CALL_REQUEST};
    static const disk_method method = {check_guess, check_token, judge_guess};
    static const Gw__AdmitRequest unread = GW__ADMIT_REQUEST__INIT;
    gw_stream_pause(stream, true);
    gw_caller *from = gw_caller_accept(coordinator, stream, &purpose);
    if (from)
        begin(from, &method, &unread);
}

/* ---- SubmitJob ---- */

static gw_status check_submission(disk_call *call, gw_error *error) {
    return gw_cluster_check_request(call->coordinator->cluster, call->message, &call->submission,
                                    error);
}

static gw_status read_submission(disk_call *call, gw_error *error) {
    const Gw__SubmitJobRequest *request = call->message;
    for (size_t i = 0; i < request->n_inputs; i++)
        GW_TRY(
            gw_artifact_store_check_input(call->coordinator->artifacts, request->inputs[i], error));
    gw_history_free(&call->submission.history);
    return gw_output_read_history(call->submission.output.text, &call->submission.history, error);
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

static gw_status submit(disk_call *call, const Gw__JobStatus **status, gw_error *error) {
    gw_coordinator *coordinator = call->coordinator;
    const Gw__SubmitJobRequest *request = call->message;
    GW_TRY(check_submission(call, error)); /* another job may have taken the name */
    for (size_t i = 0; i < request->n_inputs; i++)
        GW_TRY(gw_artifact_store_keep_input(coordinator->artifacts, request->inputs[i], error));
    GW_TRY(check_rerun(&call->submission, error));
    return gw_cluster_submit(coordinator->cluster, &call->submission,
                             gw_coordinator_now(coordinator), status, error);
}

static void finish_submission(disk_call *call, gw_caller *from) {
    const Gw__JobStatus *status = NULL;
    if (call->outcome.status == GW_OK)
        submit(call, &status, &call->outcome);
    if (gw_coordinator_carry_out(call->coordinator))
        gw_caller_answer(from, GW_ANSWER_JOB_DURABLE, status, &call->outcome);
    else
        gw_caller_hang_up(from, &call->coordinator->effects.fault);
}

void gw_method_submit_job(gw_caller *from, const void *request) {
    static const disk_method method = {check_submission, read_submission, finish_submission,
                                       .needs_fresh_output = true};
    begin(from, &method, request);
}

/* ---- DeleteJob. The output goes first, so that a crash leaves a job to delete again and no stray
 * files, and so that there is room to store the deletion. ---- */

static gw_status check_deletion(disk_call *call, gw_error *error) {
    gw_coordinator *coordinator = call->coordinator;
    Gw__JobRequest *request = call->message;
    const Gw__JobStatus *job;
    GW_TRY(gw_cluster_look_up(coordinator->cluster, request, &job, error));
    if (!gw_job_state_is_final(job->state)) /* which the cluster refuses, with its reason */
        return gw_cluster_delete(coordinator->cluster, request, gw_coordinator_now(coordinator),
                                 error);
    request->job_id = job->job_id;
    coordinator->disk.output_changes++;
    GW_TRY(gw_path_join(&call->output, coordinator->jobs_directory.text, job->name, error));
    return note_job(call, job, error);
}

static gw_status discard_output(disk_call *call, gw_error *error) {
    return gw_output_writer_discard(call->coordinator->disk.writer, call->output.text, error);
}

/* To a client that repeats its request, a job that is not there has been deleted. So that answer
 * waits for the disk too. */
static void finish_deletion(disk_call *call, gw_caller *from) {
    gw_coordinator *coordinator = call->coordinator;
    const Gw__JobStatus *remaining;
    gw_error unused;
    bool is_deleted = call->outcome.status == GW_OK &&
                      gw_cluster_delete(coordinator->cluster, call->message,
                                        gw_coordinator_now(coordinator), &call->outcome) == GW_OK;
    bool is_gone = gw_cluster_look_up(coordinator->cluster, call->message, &remaining, &unused);
    bool goes_on = gw_coordinator_carry_out(coordinator);
    if (from && goes_on)
        gw_caller_answer(from, is_gone ? GW_ANSWER_ALL_DURABLE : GW_ANSWER_SOON,
                         is_deleted ? call->job : NULL, &call->outcome);
    else if (from)
        gw_caller_hang_up(from, &coordinator->effects.fault);
}

void gw_method_delete_job(gw_caller *from, const void *request) {
    static const disk_method method = {check_deletion, discard_output, finish_deletion,
                                       .outlives_caller = true};
    begin(from, &method, request);
}

/* ---- ReadLog ---- */

static gw_status check_log(disk_call *call, gw_error *error) {
    const Gw__LogRequest *request = call->message;
    const Gw__JobStatus *job;
    GW_TRY(gw_cluster_job_status(call->coordinator->cluster, request->name, &job, error));
    return note_job(call, job, error);
}

static void keep_line(void *lines, const Gw__LogLine *line) {
    gw_effects_send(lines, 0, gw_effects_pack_any(lines, &line->base));
}

static gw_status read_log(disk_call *call, gw_error *error) {
    const Gw__LogRequest *request = call->message;
    GW_TRY(gw_job_logs_read(&call->coordinator->disk.logs, call->job->name, request->after,
                            keep_line, &call->lines, error));
    return (*error = call->lines.fault).status;
}

static void send_log(disk_call *call, gw_caller *from) {
    const Gw__LogRequest *request = call->message;
    const Gw__JobStatus *job;
    for (size_t i = 0; call->outcome.status == GW_OK && i < call->lines.count; i++) {
        const gw_effect *line = &call->lines.items[i];
        gw_stream_send_packed(from->stream,
                              (gw_piece){gw_effect_bytes(&call->lines, line), line->size});
    }
    if (call->outcome.status != GW_OK ||
        gw_cluster_job_status(call->coordinator->cluster, request->name, &job, &call->outcome)) {
        gw_caller_hang_up(from, &call->outcome);
    } else if (!request->follow || gw_job_state_is_final(call->job->state)) {
        gw_caller_hang_up(from, NULL);
    } else {
        from->follows_log = true;
        gw_format(from->watching, sizeof from->watching, "%s", job->name);
        gw_caller_inform(from, job);
    }
}

void gw_method_read_log(gw_caller *from, const void *request) {
    static const disk_method method = {check_log, read_log, send_log};
    begin(from, &method, request);
}

/* ---- Upload and Pull. Their streams are paused while they wait. ---- */

/* The call goes on as an artifact's. */
static gw_stream *hand_over(gw_caller *from) {
    gw_stream *stream = from->stream;
    from->stream = NULL;
    gw_caller_hang_up(from, NULL);
    gw_stream_pause(stream, false);
    return stream;
}

static const Gw__UploadLabel *label_of(const disk_call *call) {
    return ((const Gw__Delivery *)call->message)->label;
}

static gw_status check_upload(disk_call *call, gw_error *error) {
    const Gw__UploadLabel *label = label_of(call);
    const char *output;
    GW_TRY(gw_cluster_expects_output(call->coordinator->cluster, label->job_id, label->name,
                                     &output, error));
    gw_format(call->output.text, sizeof call->output.text, "%s", output);
    return GW_OK;
}

static gw_status make_way(disk_call *call, gw_error *error) {
    const Gw__UploadLabel *label = label_of(call);
    gw_status status = gw_output_writer_make_way(call->coordinator->disk.writer, label->job_id,
                                                 call->output.text, label->name, error);
    call->is_refused_by_disk = status != GW_OK && gw_output_fault_may_pass(error);
    return status;
}

static void take_upload(disk_call *call, gw_caller *from) {
    gw_coordinator *coordinator = call->coordinator;
    if (call->outcome.status == GW_OK && check_upload(call, &call->outcome) == GW_OK) {
        gw_artifact_store_take_upload(coordinator->artifacts, label_of(call), call->output.text,
                                      hand_over(from));
        return;
    }
    gw_caller_hang_up(from, &call->outcome);
    if (call->is_refused_by_disk)
        gw_cluster_output_done(coordinator->cluster, label_of(call)->job_id, GW_OUTPUT_RECEIVE,
                               &call->outcome, gw_coordinator_now(coordinator));
    gw_coordinator_carry_out(coordinator);
}

void gw_method_upload(gw_caller *from, const void *first) {
    static const disk_method method = {check_upload, make_way, take_upload,
                                       .needs_fresh_output = true};
    gw_coordinator *coordinator = from->coordinator;
    const Gw__UploadLabel *label = ((const Gw__Delivery *)first)->label;
    gw_error error = {GW_INVALID, "an upload must begin with its label"};
    /* A job's output comes from its workers, and its inputs from whoever may submit it. */
    bool is_from_worker = label && (label->job_id || label->is_for_relay);
    if (!label ||
        gw_stream_authorize(from->stream, is_from_worker ? GW_NODES : GW_OPERATORS, &error)) {
        gw_caller_hang_up(from, &error);
    } else if (label->is_for_relay) {
        gw_relay_add_source(&coordinator->relay, label->name, hand_over(from));
    } else if (label->job_id) {
        gw_stream_pause(from->stream, true);
        begin(from, &method, first);
    } else {
        gw_artifact_store_take_upload(coordinator->artifacts, label, NULL, hand_over(from));
    }
}

/* A job's name, alone or with a slash and one of its checkpoints. */
static const char *pulled_name(const disk_call *call) {
    return ((const Gw__PullRequest *)call->message)->name + strlen(GW_OUTPUT_PREFIX);
}

static gw_status check_pull(disk_call *call, gw_error *error) {
    char job_name[GW_ARTIFACT_NAME_BYTES];
    const char *name = pulled_name(call);
    const Gw__JobStatus *job;
    gw_format(job_name, sizeof job_name, "%.*s", (int)strcspn(name, "/"), name);
    GW_TRY(gw_cluster_job_status(call->coordinator->cluster, job_name, &job, error));
    gw_format(call->output.text, sizeof call->output.text, "%s", job->output);
    return GW_OK;
}

static gw_status list_output(disk_call *call, gw_error *error) {
    const char *checkpoint = strchr(pulled_name(call), '/');
    if (!gw_path_exists(call->output.text))
        return gw_fail(error, GW_INVALID, "the job has no output yet");
    if (checkpoint)
        return gw_output_list(call->output.text, checkpoint + 1, &call->files, error);
    return gw_path_absolute(&call->files.directory, "/", call->output.text, error);
}

static void serve_output(disk_call *call, gw_caller *from) {
    if (call->outcome.status != GW_OK)
        gw_caller_hang_up(from, &call->outcome);
    else
        gw_artifact_store_serve_files(call->coordinator->artifacts,
                                      ((const Gw__PullRequest *)call->message)->name, &call->files,
                                      hand_over(from));
}

void gw_method_pull(gw_caller *from, const void *first) {
    static const disk_method method = {check_pull, list_output, serve_output};
    gw_coordinator *coordinator = from->coordinator;
    const char *name = ((const Gw__PullRequest *)first)->name;
    if (((const Gw__PullRequest *)first)->wants_relay) {
        gw_relay_add_receiver(&coordinator->relay, name, hand_over(from));
    } else if (strncmp(name, GW_OUTPUT_PREFIX, strlen(GW_OUTPUT_PREFIX)) == 0) {
        gw_stream_pause(from->stream, true);
        begin(from, &method, first);
    } else {
        gw_artifact_store_serve_input(coordinator->artifacts, name, hand_over(from));
    }
}
