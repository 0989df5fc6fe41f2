/* What comes before and after a step that the program computes: its metrics and its checkpoint. */
#include <inttypes.h>
#include <math.h>

#include "common/base/clock.h"
#include "worker/elastic/elastic_state.h"

#define NEW_SHARE 0.125 /* of the latest step, in the running mean of their times */

static void *upload(void *context) {
    gw_elastic *elastic = context;
    gw_archive *archive = &elastic->archive;
    gw_error error;
    if (gw_custody_upload(&elastic->custody, archive->sent_step, archive->sent->files,
                          archive->sent->count, gw_engagement_watcher(&elastic->engagement),
                          &error) != GW_OK)
        gw_custody_report_unsaved(&elastic->custody, archive->sent_step, &error);
    gw_monitor_enter(&elastic->station.monitor);
    archive->is_busy = false;
    gw_monitor_notify(&elastic->station.monitor);
    gw_monitor_leave(&elastic->station.monitor);
    return NULL;
}

static bool is_at_rest(const gw_elastic *elastic) {
    return !elastic->archive.is_busy;
}

void gw_elastic_end_upload(gw_elastic *elastic) {
    gw_thread_join(&elastic->archive.thread);
    gw_bundle_put(&elastic->archive.sent, NULL);
    elastic->archive.is_busy = false;
}

/* The upload has deadlines of its own, so waiting for it counts as progress. */
gw_status gw_elastic_await_upload(gw_elastic *elastic, gw_error *error) {
    for (bool is_over = false; !is_over;) {
        GW_TRY(gw_exchange_note_progress(elastic->exchange, error));
        GW_TRY(gw_elastic_wait(elastic, is_at_rest, &is_over, error));
    }
    gw_elastic_end_upload(elastic);
    return GW_OK;
}

/* A copy goes only after the next commit, which shows that the others had the same state. */
static gw_status tend_archive(gw_elastic *elastic, gw_error *error) {
    gw_archive *archive = &elastic->archive;
    gw_monitor_enter(&elastic->station.monitor);
    bool is_over = archive->sent && !archive->is_busy;
    gw_monitor_leave(&elastic->station.monitor);
    if (is_over || archive->copied)
        GW_TRY(gw_elastic_await_upload(elastic, error));
    if (!archive->copied)
        return GW_OK;
    gw_bundle_put(&archive->sent, archive->copied);
    gw_bundle_put(&archive->copied, NULL);
    archive->sent_step = archive->copied_step;
    archive->is_busy = true;
    return gw_thread_start(&archive->thread, "gw-save", upload, elastic, error);
}

/* A copy that is at hand vouches for the state that the step is computed from. */
gw_status gw_elastic_begin_step(gw_elastic *elastic, const gw_step *step, gw_error *error) {
    if (step->number != elastic->step + 1 || step->job_slots != elastic->settings.train.slots)
        return gw_fail(error, GW_FAILED, "the plan does not fit the job's settings");
    GW_TRY(gw_exchange_set_evidence(
        elastic->exchange, elastic->current ? elastic->current->fingerprint : 0, 0, error));
    gw_elastic_stop_sharing(elastic);
    gw_bundle_put(&elastic->current, NULL);
    elastic->leads = step->slots[0] == 0;
    elastic->is_stepping = true;
    elastic->began_us = gw_now_us();
    gw_elastic_ask(elastic, GW_ERRAND_STEP);
    elastic->errand.exchange = elastic->exchange;
    elastic->errand.step = step;
    return GW_OK;
}

/* Whatever the program does after the commit counts as its optimizer. */
static void measure(gw_elastic *elastic, const gw_commit_extras *extras) {
    const gw_settings *settings = &elastic->settings;
    const gw_statistics *exchange = gw_exchange_statistics(elastic->exchange);
    Gw__Metrics *metrics = &elastic->metrics;
    int64_t now_us = gw_now_us();
    bool is_first = elastic->ended_us == 0;
    double seconds = (double)(now_us - (is_first ? elastic->began_us : elastic->ended_us)) / 1e6;
    elastic->ended_us = now_us;
    metrics->seconds_per_step += (is_first ? 1 : NEW_SHARE) * (seconds - metrics->seconds_per_step);
    metrics->step = elastic->step;
    metrics->logged = is_first || elastic->step % settings->train.log_every == 0 ||
                      elastic->step == settings->train.steps;
    metrics->loss = extras->loss;
    metrics->gradient_norm = metrics->learning_rate = NAN;
    metrics->tokens_per_second = metrics->epoch = NAN;
    metrics->compute_seconds = extras->compute_seconds;
    metrics->exchange_seconds = extras->waited_seconds;
    metrics->optimizer_seconds = (double)(now_us - extras->committed_us) / 1e6;
    metrics->bytes_raw = exchange->bytes_raw;
    metrics->bytes_sent = exchange->bytes_sent;
    metrics->hidden_share = exchange->hidden_share;
}

static bool never(const gw_elastic *elastic) {
    return false;
}

/* The coordinator ends the plan, and so calls the step off. That is the only way out of here. */
static gw_status abandon_step(gw_elastic *elastic, gw_error *error) {
    Gw__Drain drain = GW__DRAIN__INIT;
    drain.abandons_step = true;
    gw_engagement_send(&elastic->engagement, GW_FROM_NODE(DRAIN, drain, &drain));
    for (bool unused;;) {
        GW_TRY(gw_exchange_check(elastic->exchange, error));
        GW_TRY(gw_elastic_wait(elastic, never, &unused, error));
    }
}

static gw_status take_commit(gw_elastic *elastic, gw_error *error) {
    elastic->is_stepping = false;
    if (gw_exchange_last_step(elastic->exchange) == elastic->step) {
        GW_TRY(gw_exchange_check(elastic->exchange, error));
        if (elastic->is_draining)
            return abandon_step(elastic, error);
        gw_error_set(&elastic->fault, GW_INVALID, "step %" PRIu64 " has not been committed",
                     elastic->step + 1);
        return GW_INVALID;
    }
    gw_commit_extras extras = gw_exchange_extras(elastic->exchange);
    elastic->step++;
    elastic->is_checkpoint_due = extras.is_checkpoint;
    measure(elastic, &extras);
    if (elastic->leads)
        gw_engagement_report(&elastic->engagement, &elastic->metrics);
    return tend_archive(elastic, error);
}

/* Every worker copies its state for a checkpoint, to compare it. The one with slot 0 keeps that. */
gw_status gw_elastic_conclude_step(gw_elastic *elastic, gw_error *error) {
    if (elastic->is_stepping)
        GW_TRY(take_commit(elastic, error));
    if (!elastic->is_checkpoint_due)
        return GW_OK;
    if (!elastic->current)
        return gw_elastic_ask(elastic, GW_ERRAND_SAVE);
    elastic->is_checkpoint_due = false;
    gw_bundle_put(&elastic->archive.copied, elastic->leads ? elastic->current : NULL);
    elastic->archive.copied_step = elastic->step;
    return GW_OK;
}
