/* What a job leaves behind: its metrics, its checkpoints, and at the end its model. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "server/coordinator/job_state.h"

/* Often enough for a progress bar, whatever train.log_every says. */
#define PUBLISH_EVERY_MS 200

void gw_job_notice(gw_job *job, gw_moment at, const char *format, ...) {
    gw_error note;
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < job->notice_count; i++) /* every worker finds the same */
        if (strcmp(job->notices[i], note.message) == 0)
            return;
    gw_effects_log(at.effects, GW_LOG_WARN, "job=%s %s", job->name, note.message);
    gw_job_keep_notice(job, note.message);
    gw_effects_publish(at.effects, job->name);
}

/* Once there are too many, the last gives way to the newest. */
void gw_job_keep_notice(gw_job *job, const char *text) {
    gw_error error;
    char *copy = gw_duplicate(text, strlen(text) + 1, 1, &error);
    if (copy && job->notice_count == GW_NOTICE_LIMIT)
        free(job->notices[--job->notice_count]);
    if (copy)
        job->notices[job->notice_count++] = copy;
}

void gw_job_ask_output(gw_job *job, gw_output_task task, gw_moment at) {
    if (job->settings)
        gw_effects_output(at.effects, task, gw_job_status(job), job->settings->checkpoint.keep);
}

gw_status gw_job_take_history(gw_job *job, const gw_history *history, gw_moment at,
                              gw_error *error) {
    Gw__Assignment found = GW__ASSIGNMENT__INIT;
    found.checkpoints = (Gw__Checkpoint **)history->checkpoints;
    found.n_checkpoints = history->count;
    job->history = gw_wire_copy(&found.base, error);
    job->slots =
        job->slots ? job->slots : (uint32_t)GW_MIN(history->slots, job->settings->train.batch);
    job->last_metrics = history->metrics;
    job->last_validation = history->validation;
    for (size_t i = 0; i < history->damage_count; i++)
        gw_job_notice(job, at, "%s", history->damage[i].message);
    return job->history ? GW_OK : GW_EXHAUSTED;
}

void gw_job_resume(gw_job *job, uint64_t step, uint64_t steps) {
    job->steps = steps;
    job->step = job->resumed_step = job->checkpoint_step = step;
    if (step == steps && job->last_metrics.step == step) {
        job->metrics = job->last_metrics;
        job->validation = job->last_validation;
    }
}

/* A step has one line, so one that validates waits for that. */
void gw_job_record_if_whole(gw_job *job, gw_moment at) {
    if (job->metrics.step <= GW_MAX(job->recorded_step, job->resumed_step) ||
        (job->metrics.is_validated && job->validation.step != job->metrics.step))
        return;
    job->recorded_step = job->metrics.step;
    gw_job_ask_output(job, GW_OUTPUT_RECORD, at);
}

void gw_job_progressed(gw_job *job, const Gw__Metrics *metrics, gw_moment at) {
    if (!metrics || metrics->step > job->step || metrics->step <= job->metrics.step)
        return;
    job->metrics = *metrics;
    job->metrics.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__metrics__descriptor);
    gw_job_record_if_whole(job, at);
    if (!metrics->logged && at.now_ms - job->published_ms < PUBLISH_EVERY_MS)
        return;
    job->published_ms = at.now_ms;
    gw_effects_publish(at.effects, job->name);
}

bool gw_job_plan_checkpoint(gw_job *job) {
    if (job->copied_step)
        job->sent_step = job->copied_step;
    uint64_t every = job->settings ? job->settings->checkpoint.every : 0;
    bool is_due = job->saves && job->step < job->steps &&
                  (job->is_checkpoint_wanted || (every && job->step % every == 0));
    job->is_checkpoint_wanted = false;
    job->copied_step = is_due ? job->step : 0;
    return is_due;
}

gw_status gw_job_request_checkpoint(gw_job *job, uint64_t *step, gw_error *error) {
    if (job->fixed)
        return gw_fail(error, GW_INVALID, "job %s is a program's own, which must save itself",
                       job->name);
    if (job->phase == GW_PHASE_QUEUED || job->phase == GW_PHASE_ENDED)
        return gw_fail(error, GW_INVALID, "job %s %s, so there is no step to save", job->name,
                       job->phase == GW_PHASE_QUEUED ? "is still queued" : "has ended");
    job->is_checkpoint_wanted = true;
    *step = job->step + (job->phase < GW_PHASE_FINISHING);
    return GW_OK;
}

static bool is_saving(const gw_job *job) {
    return job->sent_step > GW_MAX(job->checkpoint_step, job->unsaved_step);
}

void gw_job_fail_once_saved(gw_job *job, const gw_error *verdict, gw_moment at) {
    job->coming_verdict = *verdict;
    if (is_saving(job))
        gw_job_enter(job, GW_PHASE_COLLECTING, at);
    else
        gw_job_end(job, verdict, at);
}

/* Only a model that every replica agrees on is kept. */
void gw_job_collect(gw_job *job, gw_moment at) {
    Gw__Collect message = GW__COLLECT__INIT;
    message.job_id = job->id;
    job->sent_step = job->step;
    gw_job_enter(job, GW_PHASE_COLLECTING, at);
    if (job->checkpoint_step == job->step)
        gw_job_ask_output(job, GW_OUTPUT_FINALIZE, at);
    else
        gw_effects_tell(at.effects, job->members[0].node->peer,
                        GW_TO_NODE(COLLECT, collect, &message));
}

bool gw_job_expects_output(const gw_job *job, const char *name) {
    uint64_t step = gw_checkpoint_step(name);
    return job->phase != GW_PHASE_ENDED && step > job->resumed_step &&
           step >= job->checkpoint_step && step <= job->sent_step;
}

static void save_ended(gw_job *job, gw_moment at) {
    gw_effects_publish(at.effects, job->name);
    if (job->coming_verdict.status != GW_OK && !is_saving(job))
        gw_job_end(job, &job->coming_verdict, at);
}

void gw_job_output_stored(gw_job *job, const char *name, gw_moment at) {
    if (!gw_job_expects_output(job, name))
        return;
    job->checkpoint_step = gw_checkpoint_step(name);
    gw_effects_log(at.effects, GW_LOG_INFO, "job=%s stored %s", job->name, name);
    gw_job_ask_output(job, GW_OUTPUT_PRUNE, at);
    if (job->checkpoint_step == job->steps)
        gw_job_ask_output(job, GW_OUTPUT_FINALIZE, at);
    save_ended(job, at);
}

void gw_job_noticed(gw_job *job, const Gw__Notice *notice, gw_moment at) {
    gw_job_notice(job, at, "%s", notice->text);
    job->unsaved_step = GW_MAX(job->unsaved_step, notice->unsaved_step);
    save_ended(job, at);
}

void gw_job_output_done(gw_job *job, gw_output_task task, const gw_error *outcome, gw_moment at) {
    if (job->phase == GW_PHASE_ENDED || task == GW_OUTPUT_PRUNE)
        return;
    if (task == GW_OUTPUT_RECORD)
        gw_job_notice(job, at, "going on without some metrics: %s", outcome->message);
    else if (outcome->status != GW_OK)
        gw_job_end(job, outcome, at);
    else
        gw_job_conclude(job, at, GW_OK, "digest %s", job->digest);
}
