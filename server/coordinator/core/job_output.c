/* What a job leaves behind: its metrics, its checkpoints, and at the end its model. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "server/coordinator/core/job_state.h"

/* Often enough for a progress bar, whatever train.log_every says. */
#define PUBLISH_EVERY_MS 200
#define PROGRESS_LINES 2000

void gw_job_notice(gw_job *job, gw_moment at, const char *format, ...) {
    gw_error note;
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < job->notice_count; i++) /* every worker finds the same */
        if (strcmp(job->notices[i], note.message) == 0)
            return;
    gw_job_log(job, GW_LOG_WARN, at, "%s", note.message);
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

/* There is one for every step, so the events stay out of it. */
void gw_job_ask_output(gw_job *job, gw_output_task task, gw_moment at) {
    Gw__JobStatus status = *gw_job_status(job);
    status.n_events = 0;
    if (job->settings)
        gw_effects_output(at.effects, task, &status, job->settings->checkpoint.keep);
}

gw_status gw_job_take_history(gw_job *job, const gw_history *history, gw_moment at,
                              gw_error *error) {
    Gw__Assignment found = GW__ASSIGNMENT__INIT;
    found.checkpoints = (Gw__Checkpoint **)history->checkpoints;
    found.n_checkpoints = history->count;
    gw_wire_free(job->history);
    job->history = gw_wire_copy(&found.base, error);
    job->surveyed_round = job->asked_round;
    job->slots =
        job->slots ? job->slots : (uint32_t)GW_MIN(history->slots, job->settings->train.batch);
    job->last_metrics = history->metrics;
    job->last_validation = history->validation;
    for (size_t i = 0; i < history->damage_count; i++)
        gw_job_notice(job, at, "%s", history->damage[i].message);
    return job->history ? GW_OK : GW_EXHAUSTED;
}

/* Every worker that was told to load the checkpoints finds the same, and the first is enough. The
 * next survey follows the move, and finds none. */
void gw_job_restart(gw_job *job, const gw_node *node, const Gw__Restart *restart, gw_moment at) {
    if (job->fixed || job->generation || node->member.order != restart->order ||
        node->member.restored_round != job->survey_round ||
        job->request->on_change != GW__ON_CHANGE__ON_CHANGE_RESTART)
        return;
    gw_job_notice(job, at, "starts anew: %s", restart->reason);
    gw_job_ask_output(job, GW_OUTPUT_MOVE_ASIDE, at);
    job->survey_round++;
}

/* The job's step is that of a checkpoint, or 0. */
void gw_job_begin_output(gw_job *job, gw_moment at) {
    job->saving = (gw_saving){.wanted_step = job->saving.wanted_step, .durable_step = job->step};
    job->recorded_step = job->step;
    job->logged_step = 0;
    if (job->metrics.step > job->step)
        job->metrics.step = 0;
    if (job->validation.step > job->step)
        job->validation.step = 0;
    if (job->step < job->steps) {
        gw_job_ask_output(job, GW_OUTPUT_BEGIN, at);
    } else if (job->last_metrics.step == job->step) {
        job->metrics = job->last_metrics;
        job->validation = job->last_validation;
    }
}

/* However long a job is, its progress must not push all else out of its log. */
static void log_progress(gw_job *job, gw_moment at) {
    const Gw__Metrics *metrics = &job->metrics;
    bool is_validated = job->validation.step == metrics->step;
    if ((!metrics->logged && !is_validated) ||
        (job->logged_step && metrics->step < job->steps &&
         metrics->step - job->logged_step < job->steps / PROGRESS_LINES))
        return;
    char text[192];
    gw_format(text, sizeof text, "step=%" PRIu64 " loss %.4f", metrics->step, metrics->loss);
    if (job->is_program)
        gw_append(text, sizeof text, ", %.3g steps/s", 1 / metrics->seconds_per_step);
    else
        gw_append(text, sizeof text, ", norm %.2f, %.0f tokens/s", metrics->gradient_norm,
                  metrics->tokens_per_second);
    if (is_validated)
        gw_append(text, sizeof text, ", validation loss %.4f", job->validation.loss);
    Gw__LogLine line = GW__LOG_LINE__INIT;
    line.time = at.wall_s;
    line.text = text;
    line.step = job->logged_step = metrics->step;
    line.loss = metrics->loss;
    gw_effects_job_log(at.effects, job->name, &line);
}

/* A step has one line, so one that validates waits for that. */
void gw_job_record_if_whole(gw_job *job, gw_moment at) {
    if (job->metrics.step <= job->recorded_step ||
        (job->metrics.is_validated && job->validation.step != job->metrics.step))
        return;
    job->recorded_step = job->metrics.step;
    gw_job_ask_output(job, GW_OUTPUT_RECORD, at);
    log_progress(job, at);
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

static uint64_t settled_step(const gw_saving *saving) {
    return GW_MAX(saving->durable_step, saving->unsaved_step);
}

/* One that went missing with its worker, or in a restart, is made up for at the next commit. */
bool gw_job_plan_checkpoint(gw_job *job) {
    gw_saving *saving = &job->saving;
    if (saving->copier) {
        saving->sender = saving->copier;
        saving->sent_step = saving->copied_step;
    }
    uint64_t every = job->settings ? job->settings->checkpoint.every : 0;
    uint64_t due_step = GW_MAX(every ? job->step - job->step % every : 0,
                               saving->wanted_step <= job->step ? saving->wanted_step : 0);
    bool is_due = job->saves && job->step < job->steps &&
                  due_step > GW_MAX(settled_step(saving), saving->sender ? saving->sent_step : 0);
    saving->copier = is_due ? job->slot_members[0] : NULL;
    saving->copied_step = job->step;
    return is_due;
}

void gw_job_forget_saver(gw_job *job, const gw_node *node) {
    gw_saving *saving = &job->saving;
    saving->copier = saving->copier == node ? NULL : saving->copier;
    saving->sender = saving->sender == node ? NULL : saving->sender;
}

gw_status gw_job_request_checkpoint(gw_job *job, uint64_t *step, gw_error *error) {
    if (job->fixed)
        return gw_fail(error, GW_INVALID, "job %s is a program's own, which must save itself",
                       job->name);
    if (job->phase == GW_PHASE_QUEUED || job->phase == GW_PHASE_ENDED)
        return gw_fail(error, GW_INVALID, "job %s %s, so there is no step to save", job->name,
                       job->phase == GW_PHASE_ENDED ? "has ended"
                       : job->is_paused             ? "is paused"
                                                    : "is still queued");
    /* There may be no next step for a long time. */
    bool is_stalled = job->phase == GW_PHASE_REGROUPING && job->waiting_for[0] && job->has_stepped;
    if (is_stalled && gw_job_count_holders(job) == 0 &&
        job->saving.durable_step < GW_MAX(GW_MAX(job->step, job->recorded_step), 1))
        return gw_fail(error, GW_FAILED, "job %s has no replica to save: it is waiting for %s",
                       job->name, job->waiting_for);
    job->saving.is_wanted_now = is_stalled && job->step > 0;
    *step = job->saving.wanted_step =
        job->step + !(job->saving.is_wanted_now || gw_job_is_at_last_step(job));
    return GW_OK;
}

bool gw_job_save_if_wanted(gw_job *job, gw_moment at) {
    job->saving.is_wanted_now = job->saving.is_wanted_now && gw_job_save(job, at);
    return job->saving.is_wanted_now;
}

/* A stage: the step as it stands. The last one has to be saved, so that is tried again. */
bool gw_job_save(gw_job *job, gw_moment at) {
    Gw__Order order = {.kind = GW__ORDER_KIND__ORDER_KIND_SAVE};
    gw_saving *saving = &job->saving;
    bool is_last = gw_job_is_at_last_step(job);
    if (!job->saves || job->step <= (is_last ? saving->durable_step : settled_step(saving)))
        return false;
    if (gw_job_await_orders(job, order.kind))
        return true;
    gw_node *saver = NULL;
    GW_EACH_MEMBER (job, node)
        if (gw_job_is_held_by(job, node) && (!saver || node == saving->sender))
            saver = node;
    if (!saver)
        return false;
    gw_job_order(job, saver, order, at);
    saving->copier = NULL;
    saving->sender = saver;
    saving->sent_step = saving->ordered_step = job->step;
    return gw_job_await_orders(job, order.kind);
}

void gw_job_close_if_saved(gw_job *job, gw_moment at) {
    const gw_saving *saving = &job->saving;
    if (job->coming_verdict.status != GW_OK &&
        (!saving->sender || saving->sent_step <= settled_step(saving)))
        gw_job_end(job, &job->coming_verdict, at);
}

void gw_job_fail_once_saved(gw_job *job, const gw_error *verdict, gw_moment at) {
    job->coming_verdict = *verdict;
    gw_job_enter(job, GW_PHASE_CLOSING, at);
    gw_job_close_if_saved(job, at);
}

/* A step's weights are known to be good once the next is committed, or they have been compared. */
gw_status gw_job_expects_output(const gw_job *job, const char *name, gw_error *error) {
    uint64_t step = gw_checkpoint_step(name);
    if (job->phase != GW_PHASE_ENDED && job->saves && step > job->resumed_step &&
        step >= job->saving.durable_step && (step < job->step || step == job->saving.ordered_step))
        return GW_OK;
    if (job->absentee_count > 0)
        return gw_fail(error, GW_UNREACHABLE, "it is still finding its jobs");
    return gw_fail(error, GW_FAILED, "no job is waiting for '%.80s'", name);
}

void gw_job_output_stored(gw_job *job, const char *name, gw_moment at) {
    gw_error error;
    if (gw_job_expects_output(job, name, &error) != GW_OK)
        return;
    job->saving.durable_step = gw_checkpoint_step(name);
    job->survey_round++;
    job->ties = 0;
    gw_job_log(job, GW_LOG_INFO, at, "stored %s", name);
    gw_job_ask_output(job, GW_OUTPUT_PRUNE, at);
    gw_effects_publish(at.effects, job->name);
}

void gw_job_noticed(gw_job *job, const Gw__Notice *notice, gw_moment at) {
    gw_saving *saving = &job->saving;
    if (gw_job_is_at_last_step(job) && notice->unsaved_step == job->step) {
        if (++saving->failures >= job->attempts)
            gw_job_conclude(job, at, GW_FAILED, "the last step could not be saved: %s",
                            notice->text);
        return;
    }
    if (notice->unsaved_step && notice->unsaved_step < saving->durable_step)
        return; /* it was held up by a fault, and a later one has overtaken it */
    gw_job_notice(job, at, "%s", notice->text);
    if (notice->unsaved_step <= job->step)
        saving->unsaved_step = GW_MAX(saving->unsaved_step, notice->unsaved_step);
    gw_effects_publish(at.effects, job->name);
}

void gw_job_output_done(gw_job *job, gw_output_task task, const gw_error *outcome, gw_moment at) {
    if (job->phase == GW_PHASE_ENDED || task == GW_OUTPUT_PRUNE)
        return;
    if (task == GW_OUTPUT_RECORD || task == GW_OUTPUT_REOPEN)
        gw_job_notice(job, at, "going on without some metrics: %s", outcome->message);
    else if (outcome->status != GW_OK)
        gw_job_end(job, outcome, at);
    else if (task == GW_OUTPUT_MOVE_ASIDE)
        gw_job_notice(job, at, "%s", outcome->message);
    else
        gw_job_conclude(job, at, GW_OK, "digest %s", job->digest);
}
