#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/manifest/planner.h"
#include "server/coordinator/job_state.h"

/* The exchange's defaults are the job file's. */
static gw_status create(uint64_t id, const char *name, const char *output,
                        const gw_settings *settings, gw_job **out, gw_error *error) {
    gw_job *job;
    GW_TRY(GW_NEW(job, 1, error));
    *job = (gw_job){.id = id,
                    .output = gw_duplicate(output, strlen(output) + 1, 1, error),
                    .codec = (gw_codec)settings->exchange.codec,
                    .seed = settings->train.seed,
                    .bucket_bytes = settings->exchange.bucket_bytes,
                    .steps = settings->train.steps,
                    .slots = (uint32_t)settings->train.slots,
                    .in_flight = (uint32_t)settings->exchange.in_flight,
                    .timeout_ms = (int64_t)settings->exchange.timeout_ms,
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

gw_status gw_job_create(uint64_t id, const gw_settings *settings,
                        const Gw__SubmitJobRequest *request, const char *output, gw_job **job,
                        gw_error *error) {
    GW_TRY(create(id, settings->name, output, settings, job, error));
    (*job)->settings = gw_duplicate(settings, 1, sizeof *settings, error);
    (*job)->request = gw_wire_copy(&request->base, error);
    if ((*job)->settings && (*job)->request)
        return GW_OK;
    gw_job_destroy(*job);
    return GW_EXHAUSTED;
}

/* A rank's options obey the job file's ranges, and have its defaults. */
static gw_status set_unless_zero(gw_settings *settings, const char *key, uint64_t value,
                                 const char *unit, gw_error *error) {
    char text[32];
    gw_format(text, sizeof text, "%" PRIu64 "%s", value, unit);
    return value ? gw_settings_set(settings, key, text, "the rank's options", "/", error) : GW_OK;
}

gw_status gw_job_create_fixed(uint64_t id, const Gw__FixedRank *first, gw_moment at, gw_job **job,
                              gw_error *error) {
    gw_settings settings;
    gw_settings_init(&settings);
    GW_TRY(set_unless_zero(&settings, "exchange.bucket", first->bucket_bytes, "", error));
    GW_TRY(set_unless_zero(&settings, "exchange.in_flight", first->in_flight, "", error));
    GW_TRY(set_unless_zero(&settings, "exchange.timeout", first->timeout_ms, "ms", error));
    settings.exchange.codec = (uint64_t)first->codec;
    settings.train.seed = first->seed;
    settings.train.slots = first->world;
    GW_TRY(create(id, first->job_name, "", &settings, job, error));
    if (gw_job_make_room(*job, first->world, error) != GW_OK) {
        gw_job_destroy(*job);
        return GW_EXHAUSTED;
    }
    (*job)->fixed = true;
    (*job)->phase = GW_PHASE_JOINING;
    (*job)->moved_ms = at.now_ms;
    return GW_OK;
}

gw_status gw_job_restore(const Gw__JobStatus *stored, gw_job **out, gw_error *error) {
    gw_settings defaults;
    gw_settings_init(&defaults);
    GW_TRY(create(stored->job_id, stored->name, stored->output, &defaults, out, error));
    gw_job *job = *out;
    job->phase = GW_PHASE_ENDED;
    job->fixed = !stored->output[0];
    job->step = stored->step;
    job->steps = stored->steps;
    job->slots = stored->slots;
    job->member_count = stored->workers;
    job->server_count = stored->servers;
    gw_format(job->digest, sizeof job->digest, "%s", stored->digest);
    for (size_t i = 0; i < stored->n_devices; i++)
        gw_job_note_device(job, stored->devices[i]);
    job->resumed_step = stored->resumed_step;
    job->checkpoint_step = stored->checkpoint_step;
    for (size_t i = 0; i < stored->n_notices; i++)
        gw_job_keep_notice(job, stored->notices[i]);
    if (stored->metrics) {
        job->metrics = *stored->metrics;
        job->metrics.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__metrics__descriptor);
    }
    if (stored->validation) {
        job->validation.step = stored->validation->step;
        job->validation.loss = stored->validation->loss;
    }
    if (!gw_job_state_is_final(stored->state))
        gw_error_set(&job->verdict, GW_FAILED, "the coordinator stopped before the job had ended");
    else if (stored->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        gw_error_from_fault(&job->verdict, stored->fault);
    return GW_OK;
}

gw_status gw_job_make_room(gw_job *job, uint32_t members, gw_error *error) {
    GW_TRY(GW_NEW(job->members, members, error));
    job->member_count = members;
    GW_TRY(GW_NEW(job->losses, job->slots, error));
    return GW_NEW(job->validations, job->slots, error);
}

/* An ended job keeps only what its status needs. */
static void shed(gw_job *job) {
    free(job->settings);
    free(job->servers);
    free(job->losses);
    free(job->validations);
    gw_wire_free(job->request);
    gw_wire_free(job->history);
    gw_wire_free(job->first_join);
    gw_wire_free(job->plan);
    job->settings = NULL;
    job->servers = NULL;
    job->losses = job->validations = NULL;
    job->request = NULL;
    job->history = NULL;
    job->first_join = NULL;
    job->plan = NULL;
}

void gw_job_destroy(gw_job *job) {
    if (!job)
        return;
    shed(job);
    for (size_t i = 0; i < job->notice_count; i++)
        free(job->notices[i]);
    free(job->members);
    free(job->output);
    free(job);
}

const char *gw_job_name(const gw_job *job) {
    return job->name;
}

uint64_t gw_job_id(const gw_job *job) {
    return job->id;
}

bool gw_job_has_ended(const gw_job *job) {
    return job->phase == GW_PHASE_ENDED;
}

gw_codec gw_job_codec(const gw_job *job) {
    return job->codec;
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

const Gw__JobStatus *gw_job_status(gw_job *job) {
    Gw__JobStatus *status = &job->status;
    bool failed = job->verdict.status != GW_OK;
    job->fault = gw_fault_from_error(&job->verdict);
    gw__job_status__init(status);
    status->name = job->name;
    status->job_id = job->id;
    status->state = job->phase == GW_PHASE_QUEUED  ? GW__JOB_STATE__JOB_STATE_QUEUED
                    : job->phase != GW_PHASE_ENDED ? GW__JOB_STATE__JOB_STATE_RUNNING
                    : failed                       ? GW__JOB_STATE__JOB_STATE_FAILED
                                                   : GW__JOB_STATE__JOB_STATE_SUCCEEDED;
    status->step = job->step;
    status->steps = job->steps;
    status->slots = job->slots;
    status->workers = job->member_count;
    status->servers = job->server_count;
    status->metrics = job->metrics.step ? &job->metrics : NULL;
    status->validation = job->validation.step ? &job->validation : NULL;
    status->waiting_for = job->waiting_for;
    status->fault = failed ? &job->fault : NULL;
    status->digest = status->state == GW__JOB_STATE__JOB_STATE_SUCCEEDED ? job->digest : "";
    status->output = job->output;
    status->devices = job->device_list;
    status->n_devices = job->device_count;
    status->resumed_step = job->resumed_step;
    status->checkpoint_step = job->checkpoint_step;
    status->unsaved_step = job->unsaved_step;
    status->notices = job->notices;
    status->n_notices = job->notice_count;
    return status;
}

void gw_job_enter(gw_job *job, gw_phase phase, gw_moment at) {
    job->phase = phase;
    job->moved_ms = at.now_ms;
    job->waiting_for[0] = '\0';
    if (phase == GW_PHASE_PLANNING || phase == GW_PHASE_ENDED)
        gw_effects_store(at.effects, gw_job_status(job), job->generation);
    gw_effects_publish(at.effects, job->name);
}

void gw_job_tell_members(gw_job *job, gw_effect packed, gw_moment at) {
    for (uint32_t i = 0; i < job->member_count; i++)
        if (job->members[i].node)
            gw_effects_send(at.effects, job->members[i].node->peer, packed);
}

void gw_job_end(gw_job *job, const gw_error *verdict, gw_moment at) {
    job->verdict = *verdict;
    job->metrics.is_validated = false; /* it is too late to wait for that */
    gw_job_record_if_whole(job, at);
    gw_job_ask_output(job, GW_OUTPUT_END, at);
    gw_job_enter(job, GW_PHASE_ENDED, at);
    gw_effects_log(at.effects, verdict->status ? GW_LOG_WARN : GW_LOG_INFO,
                   "job=%s step=%" PRIu64 " %s: %s", job->name, job->step,
                   verdict->status ? "failed" : "succeeded", verdict->message);

    /* To a rank that wants another step, a job that has ended well is a fault all the same. */
    gw_error told = *verdict;
    if (job->fixed && told.status == GW_OK)
        told.status = GW_FAILED;
    gw_effect release = gw_effects_pack_release(at.effects, job->id, &told);
    gw_job_tell_members(job, release, at);
    for (uint32_t i = 0; i < job->server_count; i++)
        gw_effects_send(at.effects, job->servers[i].node->peer, release);
    for (uint32_t i = 0; i < job->member_count; i++) {
        if (job->members[i].node)
            job->members[i].node->job = NULL;
        job->members[i].node = NULL;
    }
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

static gw_job_server *find_server(gw_job *job, const gw_node *node) {
    for (uint32_t i = 0; job->servers && i < job->server_count; i++)
        if (job->servers[i].node == node)
            return &job->servers[i];
    return NULL;
}

static void member_said(gw_job *job, uint32_t member, const Gw__NodeMessage *message,
                        gw_moment at) {
    switch (message->kind_case) {
    case GW__NODE_MESSAGE__KIND_HEARTBEAT:
        gw_job_heard(job, member, message->heartbeat, at);
        break;
    case GW__NODE_MESSAGE__KIND_JOIN:
        gw_job_joined(job, member, message->join, at);
        break;
    case GW__NODE_MESSAGE__KIND_REPORT:
        gw_job_reported(job, member, message->report, at);
        break;
    case GW__NODE_MESSAGE__KIND_EVALUATION:
        gw_job_evaluated(job, member, message->evaluation, at);
        break;
    case GW__NODE_MESSAGE__KIND_FINISHED:
        gw_job_finished(job, member, message->finished, at);
        break;
    case GW__NODE_MESSAGE__KIND_PROGRESS:
        gw_job_progressed(job, message->progress->metrics, at);
        break;
    case GW__NODE_MESSAGE__KIND_NOTICE:
        gw_job_noticed(job, message->notice, at);
        break;
    default:
        break;
    }
}

void gw_job_received(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at) {
    gw_job_server *server = node->job == job ? NULL : find_server(job, node);
    if (node->job != job && !server)
        return;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_FAILURE) {
        gw_error verdict;
        gw_error_from_fault(&verdict, message->failure->fault);
        gw_error_prefix(&verdict, "%s", node->label);
        gw_job_end(job, &verdict, at);
    } else if (!server) {
        member_said(job, node->member, message, at);
    } else if (message->kind_case == GW__NODE_MESSAGE__KIND_PLAN_ACCEPTED) {
        gw_job_plan_accepted(job, server, message->plan_accepted, at);
    }
}

static bool is_between_steps(const gw_job *job) {
    return job->phase == GW_PHASE_STEPPING && !gw_job_is_anyone_waiting(job);
}

void gw_job_node_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    gw_job_server *server = find_server(job, node);
    if (node->job != job && !server)
        return;
    if (server && job->phase >= GW_PHASE_FINISHING) /* its work is done */
        *server = job->servers[--job->server_count];
    else if (job->phase == GW_PHASE_COLLECTING &&
             (node->member > 0 || job->checkpoint_step == job->steps))
        job->members[node->member].node = NULL; /* and so is this one's */
    else if (why)
        gw_job_conclude(job, at, GW_FAILED, "lost %s after step %" PRIu64 ": %s", node->label,
                        job->step, why);
    else /* that is how a job of fixed ranks ends */
        gw_job_conclude(job, at,
                        job->fixed && node->job && is_between_steps(job) ? GW_OK : GW_FAILED,
                        "%s left after step %" PRIu64, node->label, job->step);
}
