/* What an elastic program's worker does between two plans. */
#include <inttypes.h>

#include "common/base/log.h"
#include "worker/elastic/elastic_state.h"

void gw_elastic_stop_sharing(gw_elastic *elastic) {
    gw_custody_stop_sharing(&elastic->custody);
    gw_bundle_put(&elastic->offered, NULL);
}

static void announce_load(const gw_elastic *elastic, uint64_t step, const char *source) {
    const char *name = elastic->settings.name;
    if (step == elastic->settings.train.steps)
        gw_log(GW_LOG_WARN, "job=%s is already finished, at step %" PRIu64, name, step);
    else if (step > 0)
        gw_log(GW_LOG_WARN, "job=%s resumes after step %" PRIu64 ", from %s", name, step, source);
    else if (elastic->step > 0)
        gw_log(GW_LOG_WARN, "job=%s goes back to its start", name);
}

static gw_status reload(gw_elastic *elastic, const Gw__Order *order, gw_error *error) {
    gw_elastic_stop_sharing(elastic);
    gw_bundle_put(&elastic->archive.copied, NULL);
    elastic->metrics.step = 0;
    elastic->ended_us = 0;
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_FETCH) {
        gw_artifact_spec spec = {order->artifact, .most_bytes = gw_usable_memory_bytes()};
        if (gw_custody_pull(&elastic->custody, spec, error) != GW_OK)
            return gw_fail_within(error, "the state could not be fetched");
        announce_load(elastic, order->step, "the other workers' state");
        return gw_elastic_ask_load(elastic, order->step);
    }
    uint64_t step = 0;
    GW_TRY(gw_custody_resume(&elastic->custody, order, &step, error));
    announce_load(elastic, step, "its checkpoint");
    if (step == 0 && elastic->current == elastic->start)
        return GW_OK;
    return gw_elastic_ask_load(elastic, step);
}

static void offer(gw_elastic *elastic, const char *name) {
    gw_error error;
    gw_elastic_stop_sharing(elastic);
    gw_bundle_put(&elastic->offered, elastic->current);
    if (gw_custody_offer(&elastic->custody, name, elastic->offered->files, elastic->offered->count,
                         &error) != GW_OK)
        gw_engagement_notice(&elastic->engagement, 0, "a worker could not offer its state: %s",
                             error.message);
}

static gw_status save(gw_elastic *elastic, gw_error *error) {
    const gw_custody *custody = &elastic->custody;
    gw_error why;
    GW_TRY(gw_elastic_await_upload(elastic, error));
    gw_bundle_put(&elastic->archive.copied, NULL);
    if (gw_custody_upload(custody, elastic->step, elastic->current->files, elastic->current->count,
                          custody->duty, &why) == GW_OK)
        return GW_OK;
    GW_TRY(custody->duty.look(custody->duty.context, NULL, error));
    gw_custody_report_unsaved(custody, elastic->step, &why);
    return GW_OK;
}

/* The last metrics may have been lost with the leader, or with the coordinator. */
static gw_status carry_out(gw_elastic *elastic, const Gw__Order *order, gw_error *error) {
    switch (order->kind) {
    case GW__ORDER_KIND__ORDER_KIND_INSPECT:
        if (elastic->metrics.step)
            gw_engagement_report(&elastic->engagement, &elastic->metrics);
        return GW_OK;
    case GW__ORDER_KIND__ORDER_KIND_RESTORE:
    case GW__ORDER_KIND__ORDER_KIND_FETCH:
        return GW_OK;
    case GW__ORDER_KIND__ORDER_KIND_OFFER:
        offer(elastic, order->artifact);
        return GW_OK;
    case GW__ORDER_KIND__ORDER_KIND_SAVE:
        return save(elastic, error);
    default:
        return gw_fail(error, GW_FAILED, "it does not know the coordinator's order: upgrade it");
    }
}

/* A state that was just loaded is saved again, so the answer shows what the program made of it. */
gw_status gw_elastic_obey(gw_elastic *elastic, gw_error *error) {
    const Gw__Order *order = elastic->order;
    GW_TRY(gw_exchange_note_progress(elastic->exchange, error));
    if (!elastic->has_loaded && (order->kind == GW__ORDER_KIND__ORDER_KIND_RESTORE ||
                                 order->kind == GW__ORDER_KIND__ORDER_KIND_FETCH))
        GW_TRY(reload(elastic, order, error));
    if (!elastic->current)
        return elastic->has_errand ? GW_OK : gw_elastic_ask(elastic, GW_ERRAND_SAVE);
    GW_TRY(carry_out(elastic, order, error));
    gw_sha256_text digest;
    gw_findings findings = {elastic->step, elastic->current->fingerprint};
    if (elastic->step == elastic->settings.train.steps) {
        GW_TRY(gw_bundle_digest(elastic->current, &digest, error));
        findings.digest = digest.text;
    }
    gw_exchange_answer(elastic->exchange, &findings);
    elastic->order = NULL;
    return GW_OK;
}
