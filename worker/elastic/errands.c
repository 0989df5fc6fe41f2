/* Finds the program's next errand, from one engagement to the next and to the job's end. */
#include <string.h>

#include "common/base/log.h"
#include "common/identity/description.h"
#include "worker/elastic/elastic_state.h"

gw_status gw_elastic_ask_load(gw_elastic *elastic, uint64_t step) {
    gw_bundle_put(&elastic->current, NULL);
    elastic->step = step;
    elastic->loads_start = !elastic->custody.shared;
    elastic->has_loaded = true;
    return gw_elastic_ask(elastic, GW_ERRAND_LOAD);
}

void gw_elastic_disengage(gw_elastic *elastic) {
    gw_elastic_end_upload(elastic);
    gw_bundle_put(&elastic->archive.copied, NULL);
    gw_elastic_stop_sharing(elastic);
    gw_exchange_close(elastic->exchange);
    gw_wire_free(elastic->engagement.assignment);
    elastic->exchange = NULL;
    elastic->engagement.assignment = NULL;
    elastic->order = NULL;
    elastic->has_loaded = elastic->is_checkpoint_due = false;
}

/* Checkpoints get the job's description, so that it does not depend on who saves them. The exchange
 * does not know of a release that came before it. */
static gw_status join(gw_elastic *elastic, gw_error *error) {
    const Gw__Description *description = elastic->engagement.assignment->description;
    GW_TRY(gw_description_check(description, error));
    if (description)
        GW_TRY(gw_elastic_identify(elastic, description, error));
    gw_attachment attachment = {.loop = elastic->station.loop,
                                .session = elastic->station.session,
                                .program = elastic->program,
                                .job_id = elastic->engagement.assignment->job_id,
                                .steps = elastic->settings.train.steps,
                                .security = elastic->station.security};
    GW_TRY(gw_exchange_attach(&attachment, elastic->manifest, elastic->tensor_count,
                              &elastic->exchange, error));
    return gw_engagement_check(&elastic->engagement, error);
}

static gw_status serve(gw_elastic *elastic, gw_error *error) {
    if (!elastic->exchange)
        GW_TRY(join(elastic, error));
    GW_TRY(gw_elastic_conclude_step(elastic, error));
    if (elastic->has_errand)
        return GW_OK;
    if (!elastic->order) {
        gw_duty duty;
        GW_TRY(gw_exchange_await_duty(elastic->exchange, &duty, error));
        if (duty.step)
            return gw_elastic_begin_step(elastic, duty.step, error);
        elastic->order = duty.order;
        elastic->has_loaded = false;
    }
    return gw_elastic_obey(elastic, error);
}

/* A worker that loses its place waits for another, unless it would not fit that one either. */
static gw_status recover(gw_elastic *elastic, gw_status failure, gw_error *error) {
    elastic->order = NULL;
    if (elastic->fault.status != GW_OK)
        return (*error = elastic->fault).status;
    if (elastic->exchange && gw_exchange_was_called_off(elastic->exchange, failure))
        return GW_OK;
    bool has_failed = gw_engagement_resign(&elastic->engagement, error);
    gw_elastic_disengage(elastic);
    if (failure == GW_INVALID)
        return failure;
    if (has_failed || failure == GW_TIMEOUT)
        gw_log(GW_LOG_WARN, "job=%s lost its place: %s", elastic->settings.name, error->message);
    return GW_OK;
}

/* A spare, or a worker that came late, gets the model that the others trained. */
static gw_status finish(gw_elastic *elastic, const gw_sha256_text *digest, gw_error *error) {
    gw_sha256_text own = {""};
    if (!elastic->has_loaded && elastic->current && elastic->step == elastic->settings.train.steps)
        GW_TRY(gw_bundle_digest(elastic->current, &own, error));
    if (!elastic->has_loaded && strcmp(own.text, digest->text) != 0) {
        if (elastic->step == 0)
            gw_log(GW_LOG_WARN,
                   "job=%s has succeeded without this worker, which only loads the result: to "
                   "train anew, delete the job or take another name",
                   elastic->settings.name);
        if (gw_custody_pull_last(&elastic->custody, error) != GW_OK)
            return gw_fail_within(error, "job %s has succeeded", elastic->settings.name);
        return gw_elastic_ask_load(elastic, elastic->settings.train.steps);
    }
    gw_elastic_stop_sharing(elastic);
    gw_elastic_ask(elastic, GW_ERRAND_DONE);
    elastic->errand.digest = digest->text;
    return GW_OK;
}

static bool has_news(const gw_elastic *elastic) {
    const gw_news *news = &elastic->news;
    return elastic->station.next || news->is_dismissed || news->fault.status != GW_OK ||
           news->digest.text[0];
}

static gw_status await_news(gw_elastic *elastic, gw_error *error) {
    bool has_any;
    GW_TRY(gw_elastic_wait(elastic, has_news, &has_any, error));
    gw_monitor_enter(&elastic->station.monitor);
    gw_news news = elastic->news;
    elastic->engagement = gw_engagement_take(&elastic->station);
    gw_monitor_leave(&elastic->station.monitor);
    if (news.fault.status != GW_OK)
        return (*error = news.fault).status;
    if (news.digest.text[0]) {
        elastic->digest = news.digest;
        return finish(elastic, &elastic->digest, error);
    }
    return news.is_dismissed ? gw_elastic_ask(elastic, GW_ERRAND_DISMISSED) : GW_OK;
}

static gw_status advance(gw_elastic *elastic, gw_error *error) {
    if (!elastic->start)
        return gw_elastic_ask(elastic, GW_ERRAND_SAVE);
    if (!elastic->engagement.assignment)
        return await_news(elastic, error);
    gw_status status = serve(elastic, error);
    return status == GW_OK ? GW_OK : recover(elastic, status, error);
}

static bool is_at(const gw_elastic *elastic, gw_errand_kind kind) {
    return elastic->has_errand && elastic->errand.kind == kind;
}

gw_status gw_elastic_next(gw_elastic *elastic, const gw_errand **errand, gw_error *error) {
    if (is_at(elastic, GW_ERRAND_SAVE) && !elastic->current)
        return gw_fail(error, GW_INVALID, "the state was asked for: call gw_elastic_save first");
    elastic->has_errand = false;
    while (!elastic->has_errand && elastic->fault.status == GW_OK)
        if (advance(elastic, error) != GW_OK)
            elastic->fault = *error;
    *errand = &elastic->errand;
    return elastic->fault.status == GW_OK ? GW_OK : (*error = elastic->fault).status;
}

gw_status gw_elastic_save(gw_elastic *elastic, const gw_file *files, size_t count,
                          gw_error *error) {
    if (!is_at(elastic, GW_ERRAND_SAVE) || elastic->current)
        return gw_fail(error, GW_INVALID, "the state was not asked for");
    GW_TRY(gw_bundle_create(files, count, &elastic->current, error));
    if (!elastic->start)
        gw_bundle_put(&elastic->start, elastic->current);
    return GW_OK;
}

const void *gw_elastic_file(gw_elastic *elastic, const char *name, size_t *size) {
    gw_piece file = {0};
    if (is_at(elastic, GW_ERRAND_LOAD))
        file = elastic->loads_start ? gw_bundle_file(elastic->start, name)
                                    : gw_custody_file(&elastic->custody, name);
    *size = file.size;
    return file.bytes;
}
