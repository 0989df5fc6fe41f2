/* Finds a program's next errand, from one assignment to the next and up to the job's end. */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/identity/description.h"
#include "worker/runtime/elastic_state.h"

static gw_status ask(gw_elastic *elastic, gw_errand errand) {
    elastic->errand = errand;
    elastic->has_errand = true;
    return GW_OK;
}

static gw_status ask_to_load(gw_elastic *elastic, gw_state_source source) {
    elastic->is_at_start = elastic->loads_start = source == GW_STATE_START;
    return ask(elastic, (gw_errand){GW_ERRAND_LOAD});
}

static gw_status load(gw_elastic *elastic, gw_state_source source) {
    const char *name = elastic->settings.name;
    uint64_t step = elastic->runtime.step;
    if (source == GW_STATE_START && elastic->is_at_start) {
        gw_runtime_set_snapshot(&elastic->runtime, elastic->start);
        return GW_OK;
    }
    if (step == elastic->settings.train.steps)
        gw_log(GW_LOG_WARN, "job=%s is already finished, at step %" PRIu64, name, step);
    else if (step > 0)
        gw_log(GW_LOG_WARN, "job=%s resumes after step %" PRIu64 ", from %s", name, step,
               source == GW_STATE_PEERS        ? "the other workers' state"
               : source == GW_STATE_CHECKPOINT ? "its checkpoint"
                                               : "this worker's own disk");
    else if (!elastic->is_at_start)
        gw_log(GW_LOG_WARN, "job=%s goes back to its start", name);
    return ask_to_load(elastic, source);
}

/* Checkpoints get the job's description, so that it does not depend on who saves them. */
static gw_status join(gw_elastic *elastic, gw_error *error) {
    const Gw__Description *description = elastic->assignment.message->description;
    GW_TRY(gw_description_check(description, error));
    if (description)
        GW_TRY(gw_elastic_identify(elastic, description, error));
    return gw_runtime_join(&elastic->runtime, *elastic->join, error);
}

static gw_status serve(gw_elastic *elastic, gw_error *error) {
    gw_runtime *runtime = &elastic->runtime;
    const gw_work *work;
    if (!runtime->membership)
        GW_TRY(join(elastic, error));
    if (gw_runtime_has_open_step(runtime)) {
        if (!elastic->is_draining) {
            gw_error_set(&elastic->fault, GW_INVALID, "step %" PRIu64 " has not been committed",
                         gw_runtime_next_step(runtime));
            return GW_INVALID;
        }
        gw_status status = gw_runtime_abandon_step(runtime, error);
        return gw_runtime_recover(runtime, error) ? GW_OK : status;
    }
    GW_TRY(gw_runtime_next(runtime, &work, error));
    if (work->action == GW_ACTION_LOAD)
        return load(elastic, work->source);
    if (work->action == GW_ACTION_SAVE)
        return ask(elastic, (gw_errand){GW_ERRAND_SAVE, .may_show = work->may_show,
                                        .is_last = gw_runtime_is_at_end(runtime)});
    if (work->action == GW_ACTION_VALIDATE)
        return ask(elastic, (gw_errand){GW_ERRAND_VALIDATE, .step = &work->step});
    GW_ASSERT(work->action == GW_ACTION_STEP);
    elastic->is_at_start = false;
    return ask(elastic,
               (gw_errand){GW_ERRAND_STEP, work->exchange, &work->step, .leads = runtime->leads});
}

/* After a failure the worker waits for a new assignment, unless the failure is bad input. */
static gw_status give_up_place(gw_elastic *elastic, gw_status failure, gw_error *error) {
    if (elastic->fault.status != GW_OK)
        return (*error = elastic->fault).status;
    bool has_failed = gw_assignment_resign(&elastic->assignment, error);
    gw_runtime_leave(&elastic->runtime);
    gw_wire_free(elastic->assignment.message);
    elastic->assignment.message = NULL;
    if (failure == GW_INVALID)
        return failure;
    if (has_failed || failure == GW_TIMEOUT)
        gw_log(GW_LOG_WARN, "job=%s lost its place: %s", elastic->settings.name, error->message);
    return GW_OK;
}

/* A spare, or a worker that came late, gets the model that the others trained. */
static gw_status finish(gw_elastic *elastic, gw_error *error) {
    gw_runtime *runtime = &elastic->runtime;
    gw_sha256_text own = {""};
    if (runtime->snapshot && runtime->step == elastic->result.last_step)
        GW_TRY(gw_snapshot_digest(runtime->snapshot, &own, error));
    if (elastic->has_result || strcmp(own.text, elastic->result.digest.text) == 0) {
        gw_state_transfer_stop_sharing(&runtime->transfer);
        return ask(elastic, (gw_errand){GW_ERRAND_DONE, .digest = elastic->result.digest.text,
                                        .leads = elastic->result.leads});
    }
    if (runtime->step == 0)
        gw_log(GW_LOG_WARN,
               "job=%s has succeeded without this worker, which only loads the result: to train "
               "anew, delete the job or take another name",
               elastic->settings.name);
    gw_runtime_set_snapshot(runtime, NULL);
    if (gw_state_transfer_pull_last(&runtime->transfer, elastic->result.last_step, error) != GW_OK)
        return gw_fail_within(error, "job %s has succeeded", elastic->settings.name);
    elastic->has_result = true;
    return ask_to_load(elastic, GW_STATE_CHECKPOINT);
}

static bool has_news(const gw_elastic *elastic) {
    const gw_job_news *news = &elastic->news;
    return elastic->node.next || news->is_dismissed || news->fault.status != GW_OK ||
           news->digest.text[0];
}

static gw_status await_news(gw_elastic *elastic, gw_error *error) {
    bool has_any;
    GW_TRY(gw_elastic_wait(elastic, has_news, &has_any, error));
    gw_monitor_enter(&elastic->node.monitor);
    gw_job_news news = elastic->news;
    elastic->assignment = gw_assignment_take(&elastic->node);
    gw_monitor_leave(&elastic->node.monitor);
    if (news.fault.status != GW_OK)
        return (*error = news.fault).status;
    if (news.digest.text[0]) {
        elastic->result = news;
        return finish(elastic, error);
    }
    if (!news.is_dismissed)
        return GW_OK;
    GW_TRY(gw_local_saver_check_saved(elastic->node.saver, error));
    return ask(elastic, (gw_errand){GW_ERRAND_DISMISSED});
}

static gw_status advance(gw_elastic *elastic, gw_error *error) {
    if (!elastic->start)
        return ask(elastic, (gw_errand){GW_ERRAND_SAVE});
    if (!elastic->assignment.message)
        return await_news(elastic, error);
    gw_status status = serve(elastic, error);
    return status == GW_OK ? GW_OK : give_up_place(elastic, status, error);
}

static bool owes_state(const gw_elastic *elastic) {
    return gw_elastic_is_at(elastic, GW_ERRAND_SAVE) && !elastic->runtime.snapshot &&
           !elastic->runtime.shown_fingerprint;
}

gw_status gw_elastic_next(gw_elastic *elastic, const gw_errand **errand, gw_error *error) {
    if (owes_state(elastic))
        return gw_fail(error, GW_INVALID, "the state was asked for: call gw_elastic_save first");
    elastic->has_errand = false;
    while (!elastic->has_errand && elastic->fault.status == GW_OK)
        if (advance(elastic, error) != GW_OK)
            elastic->fault = *error;
    *errand = &elastic->errand;
    return elastic->fault.status == GW_OK ? GW_OK : (*error = elastic->fault).status;
}

static gw_status take_state(gw_elastic *elastic, gw_snapshot *snapshot, gw_error *error) {
    bool was_asked_for = owes_state(elastic);
    if (was_asked_for)
        gw_runtime_set_snapshot(&elastic->runtime, snapshot);
    if (was_asked_for && !elastic->start) {
        gw_snapshot_assign(&elastic->start, snapshot);
        elastic->is_at_start = true;
    }
    gw_snapshot_assign(&snapshot, NULL);
    return was_asked_for ? GW_OK : gw_fail(error, GW_INVALID, "the state was not asked for");
}

gw_status gw_elastic_save(gw_elastic *elastic, const gw_file *files, size_t count,
                          gw_error *error) {
    gw_snapshot *snapshot = NULL;
    if (owes_state(elastic))
        GW_TRY(gw_snapshot_copy(files, count, &snapshot, error));
    return take_state(elastic, snapshot, error);
}

gw_status gw_elastic_lend(gw_elastic *elastic, const gw_file *files, size_t count,
                          void (*release)(void *context), void *context, gw_error *error) {
    gw_snapshot *snapshot;
    GW_TRY(gw_snapshot_borrow(files, count, release, context, &snapshot, error));
    return take_state(elastic, snapshot, error);
}

gw_status gw_elastic_show(gw_elastic *elastic, const gw_file *parts, size_t count,
                          gw_error *error) {
    if (!owes_state(elastic))
        return gw_fail(error, GW_INVALID, "the state was not asked for");
    if (!elastic->errand.may_show)
        return gw_fail(error, GW_INVALID,
                       "the job needs a copy of the state: call gw_elastic_save");
    uint64_t fingerprint;
    GW_TRY(gw_snapshot_fingerprint_parts(parts, count, &fingerprint, error));
    gw_runtime_show(&elastic->runtime, fingerprint);
    return GW_OK;
}

const void *gw_elastic_file(gw_elastic *elastic, const char *name, size_t *size) {
    gw_piece file = {0};
    if (gw_elastic_is_at(elastic, GW_ERRAND_LOAD))
        file = elastic->loads_start ? gw_snapshot_file(elastic->start, name)
                                    : gw_runtime_file(&elastic->runtime, name);
    *size = file.size;
    return file.bytes;
}

/* The runtime takes 0 to mean that there is no fingerprint. */
void gw_elastic_set_fingerprint(gw_elastic *elastic, uint64_t fingerprint) {
    if (gw_elastic_is_at(elastic, GW_ERRAND_STEP))
        gw_runtime_set_fingerprint(&elastic->runtime, fingerprint ? fingerprint : UINT64_MAX);
}

void gw_elastic_set_metric(gw_elastic *elastic, gw_metric metric, double value) {
    gw_step_metrics *metrics = &elastic->runtime.metrics;
    double *const places[] = {[GW_METRIC_LEARNING_RATE] = &metrics->last.learning_rate,
                              [GW_METRIC_GRADIENT_NORM] = &metrics->last.gradient_norm,
                              [GW_METRIC_EPOCH] = &metrics->last.epoch,
                              [GW_METRIC_TOKENS] = &metrics->tokens};
    if (gw_elastic_is_at(elastic, GW_ERRAND_STEP) && (size_t)metric < GW_COUNT(places))
        *places[metric] = value;
}

gw_status gw_elastic_log(gw_elastic *elastic, const char *name, double value, gw_error *error) {
    if (!gw_elastic_has_commit(elastic))
        return gw_fail(error, GW_INVALID, "values can be logged only after a step's commit");
    return gw_runtime_log(&elastic->runtime, name ? name : "", value, error);
}

void gw_elastic_stop(gw_elastic *elastic) {
    bool loads_step = gw_elastic_is_at(elastic, GW_ERRAND_LOAD) && elastic->runtime.step > 0;
    if (loads_step || gw_elastic_has_commit(elastic))
        gw_runtime_stop(&elastic->runtime);
}

bool gw_elastic_note_progress(gw_elastic *elastic) {
    gw_error unused;
    return !elastic->has_errand || !elastic->runtime.membership ||
           gw_runtime_note_progress(&elastic->runtime, &unused) == GW_OK;
}

gw_status gw_elastic_set_validation(gw_elastic *elastic, uint32_t slot, double loss,
                                    uint64_t weight, gw_error *error) {
    const gw_step *step = elastic->errand.step;
    for (uint32_t i = 0; gw_elastic_is_at(elastic, GW_ERRAND_VALIDATE) && i < step->slot_count;
         i++) {
        if (step->slots[i] == slot) {
            gw_runtime_report_validation(&elastic->runtime, slot, loss, weight);
            return GW_OK;
        }
    }
    return gw_fail(error, GW_INVALID, "the validation of slot %u was not asked for", slot);
}
