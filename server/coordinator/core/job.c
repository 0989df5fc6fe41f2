#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/settings/setting_list.h"
#include "server/coordinator/core/job_state.h"

gw_status gw_job_create_bare(gw_job_terms terms, const char *name, const char *output,
                             const gw_settings *settings, gw_job **out, gw_error *error) {
    gw_job *job;
    GW_TRY(GW_NEW(job, 1, error));
    *job = (gw_job){.terms = terms,
                    .output = gw_duplicate(output, strlen(output) + 1, 1, error),
                    .coding =
                        gw_coding_of((gw_codec)settings->exchange.codec, settings->exchange.ratio),
                    .seed = settings->train.seed,
                    .bucket_bytes = settings->exchange.bucket_bytes,
                    .steps = settings->train.steps,
                    .slots = (uint32_t)settings->train.slots,
                    .in_flight = (uint32_t)settings->exchange.in_flight,
                    .attempts = (uint32_t)settings->workers.attempts,
                    .timeout_ms = (int64_t)settings->exchange.timeout_ms,
                    .change_wanted_ms = GW_NEVER,
                    .transfer_round = 1,
                    .survey_round = 1,
                    .asked_round = 1,
                    .metrics = GW__METRICS__INIT,
                    .validation = GW__VALIDATION__INIT};
    gw_format(job->name, sizeof job->name, "%s", name);
    if (!job->output) {
        free(job);
        return GW_EXHAUSTED;
    }
    *out = job;
    return GW_OK;
}

gw_status gw_job_create(gw_job_terms terms, const gw_settings *settings,
                        const Gw__SubmitJobRequest *request, const char *output, gw_job **job,
                        gw_error *error) {
    GW_TRY(gw_job_create_bare(terms, settings->name, output, settings, job, error));
    (*job)->settings = gw_duplicate(settings, 1, sizeof *settings, error);
    /* It is stored with the defaults that were set when it was submitted. */
    gw_setting_list list;
    gw_setting_list_init(&list, settings);
    Gw__SubmitJobRequest completed = *request;
    completed.settings = list.items;
    completed.n_settings = list.count;
    (*job)->request = gw_wire_copy(&completed.base, error);
    if ((*job)->settings && (*job)->request)
        return GW_OK;
    gw_job_destroy(*job);
    *job = NULL;
    return GW_EXHAUSTED;
}

gw_status gw_job_fix_slots(gw_job *job, uint32_t slots, gw_error *error) {
    char text[16];
    gw_format(text, sizeof text, "%u", slots);
    if (job->settings)
        GW_TRY(gw_settings_set(job->settings, "train.slots", text, "the job", "/", error));
    job->slots = slots;
    GW_TRY(GW_NEW(job->slot_members, slots, error));
    GW_TRY(GW_NEW(job->paces, slots, error));
    GW_TRY(GW_NEW(job->bids, slots, error));
    GW_TRY(GW_NEW(job->losses, slots, error));
    return GW_NEW(job->validations, slots, error);
}

#define DROP(pointer, release) (release(pointer), (pointer) = NULL)

static void drop_request(gw_job *job) {
    DROP(job->request, gw_wire_free);
    DROP(job->description, gw_wire_free);
}

/* An ended job keeps only what its status, and a rank or a program that comes late, need. */
static void shed(gw_job *job) {
    if (!job->is_program || job->verdict.status != GW_OK)
        drop_request(job);
    DROP(job->settings, free);
    DROP(job->members, free);
    DROP(job->absentees, free);
    DROP(job->bars, free);
    DROP(job->slot_members, free);
    DROP(job->servers, free);
    DROP(job->server_ids, free);
    DROP(job->paces, free);
    DROP(job->bids, free);
    DROP(job->losses, free);
    DROP(job->validations, free);
    DROP(job->trouble.casualties, free);
    DROP(job->history, gw_wire_free);
    DROP(job->reference, gw_wire_free);
    DROP(job->plan, gw_wire_free);
    job->member_count = 0;
    job->absentee_count = job->bar_count = job->trouble.casualty_count = 0;
}

void gw_job_destroy(gw_job *job) {
    if (!job)
        return;
    shed(job);
    drop_request(job);
    for (size_t i = 0; i < job->notice_count; i++)
        free(job->notices[i]);
    for (size_t i = 0; i < job->chronicle.count; i++)
        gw_wire_free(job->chronicle.events[i]);
    free(job->hearers);
    free(job->output);
    free(job);
}

const char *gw_job_name(const gw_job *job) {
    return job->name;
}

uint64_t gw_job_id(const gw_job *job) {
    return job->terms.id;
}

bool gw_job_has_ended(const gw_job *job) {
    return job->phase == GW_PHASE_ENDED;
}

gw_codec gw_job_codec(const gw_job *job) {
    return job->coding.codec;
}

bool gw_job_is_served_by(const gw_job *job, const gw_node *server) {
    return gw_job_find_server(job, server->process_id) != NULL;
}

uint32_t gw_job_workers_awaited(const gw_job *job) {
    return job->phase == GW_PHASE_QUEUED && !job->is_paused && !job->is_program
               ? gw_job_least_workers(job)
               : 0;
}

bool gw_job_needs_input(const gw_job *job, const char *id) {
    for (size_t i = 0; job->request && i < job->request->n_inputs; i++)
        if (strcmp(job->request->inputs[i]->id, id) == 0)
            return true;
    return false;
}

void gw_job_note_device(gw_job *job, const char *device) {
    for (size_t i = 0; i < job->device_count; i++)
        if (strcmp(job->devices[i], device) == 0)
            return;
    if (device[0] && job->device_count < GW_DEVICE_KIND_LIMIT) {
        job->device_list[job->device_count] = job->devices[job->device_count];
        gw_format(job->devices[job->device_count++], sizeof job->devices[0], "%s", device);
    }
}

static Gw__JobState state_of(const gw_job *job) {
    if (job->phase == GW_PHASE_QUEUED)
        return job->is_paused ? GW__JOB_STATE__JOB_STATE_PAUSED : GW__JOB_STATE__JOB_STATE_QUEUED;
    if (job->phase != GW_PHASE_ENDED)
        return GW__JOB_STATE__JOB_STATE_RUNNING;
    return job->is_cancelled              ? GW__JOB_STATE__JOB_STATE_CANCELLED
           : job->verdict.status != GW_OK ? GW__JOB_STATE__JOB_STATE_FAILED
                                          : GW__JOB_STATE__JOB_STATE_SUCCEEDED;
}

const Gw__JobStatus *gw_job_status(gw_job *job) {
    Gw__JobStatus *status = &job->status;
    bool failed = job->verdict.status != GW_OK;
    job->fault = gw_fault_from_error(&job->verdict);
    gw__job_status__init(status);
    status->name = job->name;
    status->job_id = job->terms.id;
    status->state = state_of(job);
    /* After a restart, its metrics know better until a worker is back. */
    status->step = GW_MAX(job->step, job->recorded_step);
    status->steps = job->steps;
    status->slots = job->slots;
    status->workers = job->phase == GW_PHASE_REGROUPING ? job->member_count : job->planned_count;
    status->servers = job->server_id_count;
    status->metrics = job->metrics.step ? &job->metrics : NULL;
    status->validation = job->validation.step ? &job->validation : NULL;
    status->waiting_for = job->waiting_for;
    status->fault = failed ? &job->fault : NULL;
    status->digest = status->state == GW__JOB_STATE__JOB_STATE_SUCCEEDED ? job->digest : "";
    status->output = job->output;
    status->devices = job->device_list;
    status->n_devices = job->device_count;
    status->found_step = job->found_step;
    status->resumed_step = job->resumed_step;
    status->checkpoint_step = job->saving.durable_step;
    status->unsaved_step = job->saving.unsaved_step;
    status->notices = job->notices;
    status->n_notices = job->notice_count;
    status->events = job->chronicle.events;
    status->n_events = job->chronicle.count;
    status->slow_workers = job->slow_list;
    status->n_slow_workers = job->slow_count;
    status->submitted_time = job->submitted_s;
    status->ended_time = job->ended_s;
    status->is_pausing = job->is_pausing;
    status->is_program = job->is_program;
    gw_job_advise(job, status);
    return status;
}

void gw_job_log(const gw_job *job, gw_log_level level, gw_moment at, const char *format, ...) {
    char text[700];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(text, sizeof text, format, arguments);
    va_end(arguments);
    Gw__LogLine line = GW__LOG_LINE__INIT;
    line.time = at.wall_s;
    line.level = (Gw__LogLevel)level;
    line.text = text;
    gw_effects_log(at.effects, level, "job=%s %s", job->name, text);
    gw_effects_job_log(at.effects, job->name, &line);
}

void gw_job_submitted(gw_job *job, gw_moment at) {
    job->submitted_s = at.wall_s;
    job->found_step = job->history->n_checkpoints ? job->history->checkpoints[0]->step : 0;
    gw_job_store(job, at);
    gw_job_log(job, GW_LOG_INFO, at, "submitted");
}

void gw_job_enter(gw_job *job, gw_phase phase, gw_moment at) {
    job->phase = phase;
    job->moved_ms = at.now_ms;
    job->obstacle[0] = job->waiting_for[0] = '\0';
    gw_effects_publish(at.effects, job->name);
}

void gw_job_end(gw_job *job, const gw_error *verdict, gw_moment at) {
    if (gw_job_has_ended(job))
        return;
    job->verdict = *verdict;
    job->metrics.is_validated = false; /* it is too late to wait for that */
    gw_job_record_if_whole(job, at);
    gw_job_ask_output(job, GW_OUTPUT_END, at);
    gw_job_close_events(job, at);
    job->phase = GW_PHASE_ENDED;
    job->planned_count = job->planned_count ? job->planned_count : job->member_count;
    job->moved_ms = at.now_ms;
    job->waiting_for[0] = '\0';
    job->ended_s = at.wall_s;
    job->is_pausing = false;
    gw_job_store(job, at);
    gw_job_log(job, verdict->status ? GW_LOG_WARN : GW_LOG_INFO, at, "step=%" PRIu64 " %s: %s",
               job->step,
               job->is_cancelled ? "cancelled"
               : verdict->status ? "failed"
                                 : "succeeded",
               verdict->message);
    gw_effects_publish(at.effects, job->name);

    /* To a rank that wants another step, a job that has ended well is a fault all the same. */
    gw_error told = *verdict;
    if (job->fixed && told.status == GW_OK)
        told.status = GW_FAILED;
    gw_job_tell_members(job, gw_effects_pack_release(at.effects, job->terms.id, &told), at);
    gw_job_drop_servers(job, at);
    GW_EACH_MEMBER (job, node)
        node->job = NULL;
    shed(job);
}

void gw_job_conclude(gw_job *job, gw_moment at, gw_status status, const char *format, ...) {
    gw_error verdict = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(verdict.message, sizeof verdict.message, format, arguments);
    va_end(arguments);
    gw_job_end(job, &verdict, at);
}

/* Returns whether it is one of the messages that every step has. */
static bool member_said(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    switch (message->kind_case) {
    case GW__NODE_MESSAGE__KIND_HEARTBEAT:
        gw_job_heard(job, node, message->heartbeat, at);
        return true;
    case GW__NODE_MESSAGE__KIND_REPORT:
        gw_job_reported(job, node, message->report, at);
        return true;
    case GW__NODE_MESSAGE__KIND_EVALUATION:
        gw_job_evaluated(job, message->evaluation, at);
        return true;
    case GW__NODE_MESSAGE__KIND_PROGRESS:
        gw_job_progressed(job, message->progress->metrics, at);
        return true;
    case GW__NODE_MESSAGE__KIND_JOIN:
        gw_job_joined(job, node, message->join, at);
        return false;
    case GW__NODE_MESSAGE__KIND_POSITION:
        gw_job_answered(job, node, message->position, at);
        return false;
    case GW__NODE_MESSAGE__KIND_FINISHED:
        gw_job_finished(job, node, message->finished, at);
        return false;
    case GW__NODE_MESSAGE__KIND_NOTICE:
        gw_job_noticed(job, message->notice, at);
        return false;
    case GW__NODE_MESSAGE__KIND_RESTART:
        gw_job_restart(job, node, message->restart, at);
        return false;
    case GW__NODE_MESSAGE__KIND_DRAIN:
        if (message->drain->abandons_step && node->member.slot_count > 0 && !job->fixed)
            gw_job_end_plan(job, at);
        return false;
    default:
        return false;
    }
}

bool gw_job_received(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    gw_job_server *server = node->job == job ? NULL : gw_job_find_server(job, node->process_id);
    gw_phase before = job->phase;
    if (node->job != job && !server)
        return false;
    if (job->fixed && !server && gw_job_rank_said(job, node, message, at))
        return true;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_FAILURE) {
        gw_job_node_failed(job, node, message->failure, at);
        return true;
    }
    if (!server)
        return !member_said(job, node, message, at) || job->phase != before;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_PLAN_ACCEPTED)
        gw_job_plan_accepted(job, server, message->plan_accepted, at);
    return job->phase != before;
}
