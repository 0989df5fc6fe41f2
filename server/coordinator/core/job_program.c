/* A job that elastic programs bring. Once it is there, it goes as one of the trainer does. */
#include <inttypes.h>
#include <string.h>

#include "common/identity/description.h"
#include "common/settings/keys.h"
#include "server/coordinator/core/job_state.h"

bool gw_job_is_program(const gw_job *job) {
    return job->is_program;
}

gw_status gw_job_keep_description(gw_job *job, const Gw__Description *description,
                                  gw_error *error) {
    job->description = description ? gw_wire_copy(&description->base, error) : NULL;
    return description && !job->description ? GW_EXHAUSTED : GW_OK;
}

/* No submission has read its output, so it begins with a survey of that. */
gw_status gw_job_create_for_program(gw_job_terms terms, const gw_applicant *first,
                                    const char *output, gw_moment at, gw_job **out,
                                    gw_error *error) {
    gw_setting_list list;
    gw_setting_list_init(&list, &first->settings);
    Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
    request.settings = list.items;
    request.n_settings = list.count;
    request.on_change = first->on_change;
    gw_history nothing = {.metrics = GW__METRICS__INIT, .validation = GW__VALIDATION__INIT};
    gw_job *job;
    GW_TRY(gw_job_create(terms, &first->settings, &request, output, &job, error));
    if (gw_job_take_history(job, &nothing, at, error) ||
        gw_job_keep_description(job, first->description, error)) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    job->is_program = true;
    job->survey_round++;
    *out = job;
    return GW_OK;
}

/* All but the number of steps. `rerun` is NULL if the job has workers. */
static gw_status find_change(const gw_job *job, const gw_applicant *applicant,
                             const gw_rerun *rerun, gw_change *change, gw_error *error) {
    gw_settings settings;
    GW_TRY(gw_settings_from_program(&settings, job->request->settings, job->request->n_settings,
                                    error));
    gw_change_compare_settings(change, &settings, &applicant->settings);
    gw_change_compare_descriptions(change, job->description, applicant->description, rerun);
    return GW_OK;
}

/* Workers that each have a seed of their own must be able to resume their job in any order. */
static gw_status admit(gw_job *job, const gw_applicant *applicant, gw_moment at, gw_error *error) {
    Gw__Description *rest;
    GW_TRY(gw_description_forget_start(job->description, applicant->description, &rest, error));
    if (!rest)
        return GW_OK;
    gw_wire_free(job->description);
    job->description = rest;
    gw_job_notice(job, at,
                  "its workers begin with different weights, and one worker's become everyone's");
    gw_job_store(job, at);
    return GW_OK;
}

/* Whatever the program's on_change says, it never displaces workers or an operator's pause. */
static gw_status join_running(gw_job *job, const gw_applicant *applicant, gw_moment at,
                              gw_error *error) {
    gw_change change = {0};
    gw_short_text then, now;
    gw_change_compare(&change, GW_CHANGE_TRAINING, NULL, "train.steps",
                      gw_setting_text(job->settings, "train.steps", &then),
                      gw_setting_text(&applicant->settings, "train.steps", &now));
    GW_TRY(find_change(job, applicant, NULL, &change, error));
    if (change.kind == GW_CHANGE_NONE)
        return admit(job, applicant, at, error);
    const char *state = job->is_paused ? "paused" : "under way";
    if (change.name[0])
        gw_error_set(error, GW_INVALID, "job %s is %s with %s %s, and this program has %s",
                     job->name, state, change.name, change.then, change.now);
    else
        gw_error_set(error, GW_INVALID, "job %s is %s with another program: %s", job->name, state,
                     change.text);
    gw_append(error->message, sizeof error->message,
              ". Undo that, take another name, or %scancel the job and then run this with "
              "on_change=\"restart\"%s",
              job->is_paused ? "" : "stop its workers or ",
              change.kind == GW_CHANGE_MODEL ? "" : " or \"continue\"");
    return GW_INVALID;
}

/* A job that has lost no replica and saved nothing has nothing to protect. What earlier runs have
 * saved is compared again by the next job's first worker. */
static bool has_work_at_stake(const gw_job *job) {
    return job->generation > 0 && (job->saving.durable_step > 0 || job->mourned_until_ms > 0);
}

/* Also those that have no bearing on the result, such as checkpoint.every. */
static bool has_settings(const gw_job *job, const gw_settings *settings) {
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
        gw_short_text then, now;
        if (strcmp(gw_setting_text(job->settings, key->name, &then),
                   gw_setting_text(settings, key->name, &now)) != 0)
            return false;
    }
    return true;
}

/* A job that has not ended, but whose workers have all gone or are going. */
static gw_status take_over(gw_job *job, const gw_applicant *applicant, bool is_handing_over,
                           gw_moment at, bool *is_replaced, gw_error *error) {
    uint64_t steps = applicant->settings.train.steps;
    gw_rerun rerun = {job->name, true, applicant->on_change, job->saving.durable_step >= steps};
    gw_change change = {0};
    bool restarts;
    GW_TRY(find_change(job, applicant, &rerun, &change, error));
    gw_change_compare_steps(&change, job->saving.durable_step, steps);
    if (change.kind == GW_CHANGE_NONE && has_settings(job, &applicant->settings) &&
        (job->description || !applicant->description))
        return GW_OK;
    if (is_handing_over || has_work_at_stake(job))
        GW_TRY(gw_change_decide(&change, rerun, &restarts, error));
    if (is_handing_over || gw_job_is_mourning(job, at))
        return gw_fail(error, GW_FAILED, "job %s is waiting for its earlier workers to %s",
                       job->name, is_handing_over ? "hand over" : "come back");
    job->is_cancelled = *is_replaced = true;
    gw_job_conclude(job, at, GW_FAILED, "a changed program has taken its place");
    return GW_OK;
}

/* A program that comes after the success is only late, unless it wants more steps. */
static gw_status follow_success(const gw_job *job, const gw_applicant *applicant, bool *is_replaced,
                                gw_error *error) {
    uint64_t steps = applicant->settings.train.steps;
    gw_rerun rerun = {job->name, true, applicant->on_change, steps <= job->steps};
    gw_change change = {0};
    if (steps < job->steps)
        gw_change_note(&change, GW_CHANGE_MODEL,
                       "it has already succeeded with %" PRIu64
                       " steps, and this program has %" PRIu64,
                       job->steps, steps);
    if (job->request)
        GW_TRY(find_change(job, applicant, &rerun, &change, error));
    GW_TRY(gw_change_decide(&change, rerun, is_replaced, error));
    /* A record of format 2 has no request, so the new job's worker compares the checkpoint. */
    *is_replaced |= steps > job->steps || !job->request;
    return GW_OK;
}

gw_status gw_job_receive_program(gw_job *job, const gw_applicant *applicant,
                                 gw_program_count workers, gw_moment at, bool *is_replaced,
                                 gw_error *error) {
    bool has_ended = gw_job_has_ended(job);
    *is_replaced = has_ended && (job->fixed || job->verdict.status != GW_OK);
    if (!job->is_program && !(job->fixed && has_ended))
        return gw_fail(error, GW_INVALID, "the job named %s is %s: give this one another name",
                       job->name, job->fixed ? "one of fixed ranks" : "the built-in trainer's");
    if (has_ended)
        return *is_replaced ? GW_OK : follow_success(job, applicant, is_replaced, error);
    if (workers.staying > 0 || job->is_paused)
        return join_running(job, applicant, at, error);
    return take_over(job, applicant, workers.draining > 0 || job->phase == GW_PHASE_CLOSING, at,
                     is_replaced, error);
}

const char *gw_job_suspect(const gw_job *job) {
    return job->is_program ? "the program, which must change every replica alike, or the hardware"
                           : "the hardware";
}
