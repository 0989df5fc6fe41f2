/* A job that elastic programs bring. Once it is there, it goes as one of the trainer does. */
#include <inttypes.h>

#include "common/settings/setting_list.h"
#include "server/coordinator/job_state.h"

bool gw_job_is_program(const gw_job *job) {
    return job->is_program;
}

/* No submission has read its output, so it begins with a survey of that. */
gw_status gw_job_create_for_program(gw_job_terms terms, const gw_settings *settings,
                                    const char *output, gw_moment at, gw_job **out,
                                    gw_error *error) {
    gw_setting_list list;
    gw_setting_list_init(&list, settings);
    Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
    request.settings = list.items;
    request.n_settings = list.count;
    gw_history nothing = {.metrics = GW__METRICS__INIT, .validation = GW__VALIDATION__INIT};
    gw_job *job;
    GW_TRY(gw_job_create(terms, settings, &request, output, &job, error));
    if (gw_job_take_history(job, &nothing, at, error) != GW_OK) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    job->is_program = true;
    job->survey_round++;
    *out = job;
    return GW_OK;
}

static gw_status compare(const gw_job *job, const gw_settings *settings, gw_error *error) {
    const struct {
        const char *key;
        uint64_t theirs, ours;
    } counts[] = {{"train.steps", settings->train.steps, job->steps},
                  {"train.slots", settings->train.slots, job->slots},
                  {"train.seed", settings->train.seed, job->seed}};
    for (size_t i = 0; i < GW_COUNT(counts); i++)
        if (counts[i].theirs != counts[i].ours)
            return gw_fail(error, GW_INVALID,
                           "job %s is under way with %s %" PRIu64 ", and this program has %" PRIu64,
                           job->name, counts[i].key, counts[i].ours, counts[i].theirs);
    if (settings->exchange.codec != job->coding.codec)
        return gw_fail(error, GW_INVALID,
                       "job %s is under way with the codec %s, and this program has %s", job->name,
                       gw_codec_names[job->coding.codec], gw_codec_names[settings->exchange.codec]);
    if (gw_coding_of(job->coding.codec, settings->exchange.ratio).kept != job->coding.kept)
        return gw_fail(error, GW_INVALID, "job %s is under way with another exchange.ratio than %g",
                       job->name, settings->exchange.ratio);
    return GW_OK;
}

/* One that comes after the success is only late, unless it wants more steps. */
gw_status gw_job_receive_program(const gw_job *job, const gw_settings *settings, bool *is_replaced,
                                 gw_error *error) {
    bool has_ended = gw_job_has_ended(job), has_succeeded = job->verdict.status == GW_OK;
    *is_replaced =
        has_ended && (job->fixed || !has_succeeded || settings->train.steps > job->steps);
    if (!job->is_program && !(job->fixed && has_ended))
        return gw_fail(error, GW_INVALID, "the job named %s is %s: give this one another name",
                       job->name, job->fixed ? "one of fixed ranks" : "the built-in trainer's");
    if (has_ended && !*is_replaced && settings->train.steps < job->steps)
        return gw_fail(error, GW_INVALID,
                       "job %s has already succeeded with %" PRIu64
                       " steps: delete it, or give this one another name",
                       job->name, job->steps);
    return has_ended ? GW_OK : compare(job, settings, error);
}

const char *gw_job_suspect(const gw_job *job) {
    return job->is_program ? "the program, which must change every replica alike, or the hardware"
                           : "the hardware";
}
