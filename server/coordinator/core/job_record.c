/* What a job keeps on disk, and how it goes on from that. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "common/settings/setting_list.h"
#include "server/coordinator/core/job_state.h"

/* A plan without some servers will do, so they are not waited for long. */
#define SERVERS_RETURN_MS 1000

/* A restart waits for these: whoever holds the replica, or may. */
static size_t list_workers(const gw_job *job, uint64_t *ids) {
    if (job->fixed) {
        gw_job_list_ranks(job, ids);
        return job->slots;
    }
    size_t count = 0;
    GW_EACH_MEMBER (job, node)
        if (gw_job_is_held_by(job, node))
            ids[count++] = node->process_id;
    return count;
}

void gw_job_store(gw_job *job, gw_moment at) {
    Gw__JobStatus status = *gw_job_status(job);
    Gw__JobRecord record = GW__JOB_RECORD__INIT;
    Gw__Fault leaving = gw_fault_from_error(&job->leaving.reason);
    record.status = &status;
    record.generation = job->generation;
    /* Also after the end, when a rank may still be owed the last commit. */
    record.chain = job->chain;
    record.commit = job->commit.step ? &job->commit : NULL;
    if (!gw_job_has_ended(job) || (job->is_program && job->verdict.status == GW_OK)) {
        record.request = job->request;
        record.description = job->description;
    }
    if (!gw_job_has_ended(job)) {
        status.step = job->step;
        record.reference = job->reference;
        record.fingerprint = job->fingerprint;
        record.is_brittle = job->is_brittle;
        record.leaving = job->leaving.has_begun ? &leaving : NULL;
        record.servers = job->server_ids;
        record.n_servers = job->server_id_count;
        if (GW_NEW(record.workers, job->member_count + job->slots, &at.effects->fault) == GW_OK)
            record.n_workers = list_workers(job, record.workers);
    }
    gw_effects_store(at.effects, &record);
    free(record.workers);
}

static void take_status(gw_job *job, const Gw__JobStatus *stored) {
    job->step = stored->step;
    job->steps = stored->steps;
    job->slots = stored->slots;
    job->planned_count = stored->workers;
    job->submitted_s = stored->submitted_time;
    job->ended_s = stored->ended_time;
    job->is_program = stored->is_program;
    job->is_paused = stored->state == GW__JOB_STATE__JOB_STATE_PAUSED;
    job->is_cancelled = stored->state == GW__JOB_STATE__JOB_STATE_CANCELLED;
    gw_format(job->digest, sizeof job->digest, "%s", stored->digest);
    for (size_t i = 0; i < stored->n_devices; i++)
        gw_job_note_device(job, stored->devices[i]);
    job->found_step = stored->found_step;
    job->resumed_step = stored->resumed_step;
    job->saving.durable_step = stored->checkpoint_step;
    for (size_t i = 0; i < stored->n_notices; i++)
        gw_job_keep_notice(job, stored->notices[i]);
    for (size_t i = 0; i < stored->n_events; i++)
        gw_chronicle_add(&job->chronicle, stored->events[i]);
    if (stored->metrics) {
        job->metrics = *stored->metrics;
        job->metrics.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__metrics__descriptor);
    }
    if (stored->validation) {
        job->validation.step = stored->validation->step;
        job->validation.loss = stored->validation->loss;
    }
}

/* `why` is for one that had not ended, and cannot go on. */
static gw_status restore_ended(gw_job_terms terms, const Gw__JobRecord *record, const gw_error *why,
                               gw_job **out, gw_error *error) {
    const Gw__JobStatus *stored = record->status;
    gw_settings defaults;
    gw_settings_init(&defaults);
    GW_TRY(gw_job_create_bare(terms, stored->name, stored->output, &defaults, out, error));
    gw_job *job = *out;
    take_status(job, stored);
    job->phase = GW_PHASE_ENDED;
    job->fixed = !stored->output[0];
    job->server_id_count = stored->servers;
    job->generation = record->generation;
    job->chain = record->chain;
    if (record->commit)
        gw_job_keep_commit(job, record->commit);
    if (!gw_job_state_is_final(stored->state))
        job->verdict = *why;
    else if (stored->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        gw_error_from_fault(&job->verdict, stored->fault);
    else
        gw_error_set(&job->verdict, GW_OK, "the job ended after step %" PRIu64, job->step);
    if (job->verdict.status != GW_OK || !record->request)
        return GW_OK;
    job->request = gw_wire_copy(&record->request->base, error);
    if (job->request && gw_job_keep_description(job, record->description, error) == GW_OK)
        return GW_OK;
    gw_job_destroy(job);
    return GW_EXHAUSTED;
}

static gw_status create_again(gw_job_terms terms, const Gw__JobRecord *record, gw_moment at,
                              gw_job **job, gw_error *error) {
    const Gw__SubmitJobRequest *request = record->request;
    const Gw__Join *reference = record->reference;
    bool is_fixed = reference && reference->job_case == GW__JOIN__JOB_FIXED;
    if (record->is_brittle || (!request && !is_fixed))
        return gw_fail(error, GW_FAILED, "the coordinator stopped before the job had ended");
    if (is_fixed) {
        GW_TRY(gw_rank_check(reference->fixed, error));
        return gw_job_create_fixed(terms, reference->fixed, at, job, error);
    }
    gw_settings settings;
    GW_TRY((record->status->is_program ? gw_settings_from_program : gw_settings_from_list)(
        &settings, request->settings, request->n_settings, error));
    return gw_job_create(terms, &settings, request, record->status->output, job, error);
}

static gw_status await_last_plan(gw_job *job, const Gw__JobRecord *record, gw_moment at,
                                 gw_error *error) {
    job->mourned_until_ms = at.now_ms + job->terms.lease_ms;
    for (uint32_t i = 0; i < record->n_workers; i++) {
        if (record->workers[i] == 0) /* a rank that has left */
            continue;
        gw_absentee *worker = gw_job_await(job, record->workers[i], job->mourned_until_ms, at);
        if (!worker)
            return gw_fail(error, GW_EXHAUSTED, "out of memory");
        worker->rank = i;
        if (job->fixed && i < job->slots)
            job->hearers[i] = record->workers[i];
        gw_format(worker->cause, sizeof worker->cause,
                  "lost rank %u: it did not come back after the coordinator's restart", i);
    }
    for (size_t i = 0; i < record->n_servers; i++) {
        gw_absentee *server =
            gw_job_await(job, record->servers[i], at.now_ms + SERVERS_RETURN_MS, at);
        if (server)
            server->is_server = true;
    }
    job->server_ids = gw_duplicate(record->servers, record->n_servers, sizeof(uint64_t), error);
    job->server_id_count = job->server_ids ? (uint32_t)record->n_servers : 0;
    return job->server_ids ? GW_OK : GW_EXHAUSTED;
}

/* Nothing is stored for a step, so the output knows better than the record how far it had come. */
static void take_output(gw_job *job, const gw_history *history, gw_moment at) {
    job->saving.durable_step = history->count ? history->checkpoints[0]->step : 0;
    job->recorded_step = GW_MAX(history->metrics.step, job->resumed_step);
    if (history->metrics.step > job->metrics.step)
        job->metrics = history->metrics;
    if (history->validation.step > job->validation.step)
        job->validation = history->validation;
    gw_job_ask_output(job, GW_OUTPUT_REOPEN, at);
}

static gw_status go_on(gw_job *job, const Gw__JobRecord *record, const gw_history *history,
                       gw_moment at, gw_error *error) {
    take_status(job, record->status);
    GW_TRY(gw_job_keep_description(job, record->description, error));
    if (record->leaving) {
        job->leaving.has_begun = true;
        gw_error_from_fault(&job->leaving.reason, record->leaving);
        if (record->leaving->cause == GW__CAUSE__CAUSE_NONE)
            job->leaving.reason.status = GW_OK;
    }
    if (!job->fixed)
        GW_TRY(gw_job_take_history(job, history, at, error));
    bool is_running = record->status->state == GW__JOB_STATE__JOB_STATE_RUNNING;
    if (!job->fixed && (is_running || record->generation))
        GW_TRY(gw_job_fix_slots(job, record->status->slots, error));
    if (is_running)
        gw_job_enter(job, GW_PHASE_REGROUPING, at);
    if (record->generation == 0 || !record->reference)
        return GW_OK;
    job->reference = gw_wire_copy(&record->reference->base, error);
    if (!job->reference)
        return GW_EXHAUSTED;
    gw_format(job->referee, sizeof job->referee, "the job's first worker");
    job->saves = !job->fixed && job->reference->steps > 0;
    job->generation = record->generation;
    job->chain = record->chain;
    job->fingerprint = record->fingerprint;
    job->is_anchored = job->is_under_way = job->has_stepped = true;
    if (record->commit)
        gw_job_keep_commit(job, record->commit);
    if (!job->fixed)
        take_output(job, history, at);
    if (!is_running)
        return GW_OK;
    gw_chronicle_halt(&job->chronicle, at);
    gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_COORDINATOR_RESTARTED, at,
                      "the coordinator was restarted");
    return await_last_plan(job, record, at, error);
}

gw_status gw_job_restore(gw_job_terms terms, const Gw__JobRecord *record, const gw_history *history,
                         gw_moment at, gw_job **job, gw_error *error) {
    gw_error why = history->fault;
    *job = NULL;
    if (!gw_job_state_is_final(record->status->state) && why.status == GW_OK &&
        create_again(terms, record, at, job, &why) == GW_OK &&
        go_on(*job, record, history, at, &why) == GW_OK)
        return GW_OK;
    gw_job_destroy(*job);
    GW_TRY(restore_ended(terms, record, &why, job, error));
    if (!gw_job_state_is_final(record->status->state))
        gw_job_store(*job, at);
    return GW_OK;
}
