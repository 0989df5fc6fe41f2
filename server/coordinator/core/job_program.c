/* How elastic programs found a job, and whether a program belongs to the job of its name. */
#include <inttypes.h>
#include <string.h>

#include "common/identity/description.h"
#include "common/settings/keys.h"
#include "server/coordinator/core/job_parts.h"

/* No submission has read the job's output, so the job begins with a survey of it. */
gw_status gw_job_create_for_program(gw_job_terms terms, const gw_program_request *first,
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
    GW_TRY(
        gw_job_create(terms, &gw_program_rules, &first->settings, &request, output, &job, error));
    if (gw_job_take_history(job, &nothing, at, error) ||
        gw_spec_keep_description(&job->spec, first->description, error)) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    gw_checkpoints_outdate_survey(&job->checkpoints);
    *out = job;
    return GW_OK;
}

/* Compares everything but the number of steps. `rerun` is NULL if the job has workers. */
static gw_status find_change(const gw_job *job, const gw_program_request *program,
                             const gw_rerun *rerun, gw_change *change, gw_error *error) {
    gw_settings settings;
    GW_TRY(gw_settings_from_program(&settings, job->spec.request->settings,
                                    job->spec.request->n_settings, error));
    gw_change_compare_settings(change, &settings, &program->settings);
    gw_change_compare_descriptions(change, job->spec.description, program->description, rerun);
    return GW_OK;
}

/* Workers that each have a seed of their own must be able to resume their job in any order. */
static gw_status admit(gw_job *job, const gw_program_request *program, gw_moment at,
                       gw_error *error) {
    Gw__Description *rest;
    GW_TRY(gw_description_forget_start(job->spec.description, program->description, &rest, error));
    if (!rest)
        return GW_OK;
    gw_status status = gw_spec_keep_description(&job->spec, rest, error);
    gw_wire_free(rest);
    GW_TRY(status);
    gw_event_log_notice(
        &job->events, at,
        "its workers begin with different weights, and one worker's become everyone's");
    gw_job_store(job, at);
    return GW_OK;
}

/* Whatever the program's on_change says, it never displaces workers or an operator's pause. */
static gw_status join_running(gw_job *job, const gw_program_request *program, gw_moment at,
                              gw_error *error) {
    gw_change change = {0};
    gw_short_text then, now;
    gw_change_compare(&change, GW_CHANGE_TRAINING, NULL, "train.steps",
                      gw_setting_text(job->spec.settings, "train.steps", &then),
                      gw_setting_text(&program->settings, "train.steps", &now));
    GW_TRY(find_change(job, program, NULL, &change, error));
    if (change.kind == GW_CHANGE_NONE)
        return admit(job, program, at, error);
    const char *state = job->pause.is_paused ? "paused" : "under way";
    if (change.name[0])
        gw_error_set(error, GW_INVALID, "job %s is %s with %s %s, and this program has %s",
                     job->spec.name, state, change.name, change.then, change.now);
    else
        gw_error_set(error, GW_INVALID, "job %s is %s with another program: %s", job->spec.name,
                     state, change.text);
    gw_append(error->message, sizeof error->message,
              ". Undo that, take another name, or %scancel the job and then run this with "
              "on_change=\"restart\"%s",
              job->pause.is_paused ? "" : "stop its workers or ",
              change.kind == GW_CHANGE_MODEL ? "" : " or \"continue\"");
    return GW_INVALID;
}

/* A job that has lost no replica and saved nothing has nothing to protect. What earlier runs have
 * saved is compared again by the next job's first worker. */
static bool has_work_at_stake(const gw_job *job) {
    return job->replica.generation > 0 &&
           (job->checkpoints.durable_step > 0 || job->replica.grace_until_ms > 0);
}

/* Also compares settings that do not change the result, such as checkpoint.every. */
static bool has_settings(const gw_job *job, const gw_settings *settings) {
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
        gw_short_text then, now;
        if (strcmp(gw_setting_text(job->spec.settings, key->name, &then),
                   gw_setting_text(settings, key->name, &now)) != 0)
            return false;
    }
    return true;
}

/* A job that has not ended, but whose workers have all gone or are going. */
static gw_status take_over(gw_job *job, const gw_program_request *program, bool is_handing_over,
                           gw_moment at, bool *is_replaced, gw_error *error) {
    uint64_t steps = program->settings.train.steps;
    gw_rerun rerun = {job->spec.name, true, program->on_change,
                      job->checkpoints.durable_step >= steps};
    gw_change change = {0};
    bool restarts;
    GW_TRY(find_change(job, program, &rerun, &change, error));
    gw_change_compare_steps(&change, job->checkpoints.durable_step, steps);
    if (change.kind == GW_CHANGE_NONE && has_settings(job, &program->settings) &&
        (job->spec.description || !program->description))
        return GW_OK;
    if (is_handing_over || has_work_at_stake(job))
        GW_TRY(gw_change_decide(&change, rerun, &restarts, error));
    if (is_handing_over || gw_job_is_in_grace(job, at))
        return gw_fail(error, GW_FAILED, "job %s is waiting for its earlier workers to %s",
                       job->spec.name, is_handing_over ? "hand over" : "come back");
    *is_replaced = true;
    gw_job_cancel(job, &(gw_error){GW_FAILED, "a changed program has taken its place"}, at);
    return GW_OK;
}

/* A stopped job's last step is not what its program asked for. */
static uint64_t steps_asked_for(const gw_job *job) {
    const Gw__SubmitJobRequest *request = job->spec.request;
    gw_settings settings;
    gw_error unused;
    if (!job->spec.is_stopped || !request ||
        gw_settings_from_program(&settings, request->settings, request->n_settings, &unused))
        return job->spec.steps;
    return settings.train.steps;
}

/* A program that comes after the success is only late, unless it wants more steps, or continues a
 * stopped job with an edit. */
static gw_status follow_success(const gw_job *job, const gw_program_request *program,
                                bool *is_replaced, gw_error *error) {
    uint64_t steps = program->settings.train.steps;
    bool has_more_steps = steps > steps_asked_for(job);
    bool may_go_on =
        steps > job->spec.steps && program->on_change == GW__ON_CHANGE__ON_CHANGE_CONTINUE;
    gw_rerun rerun = {job->spec.name, true, program->on_change, !has_more_steps && !may_go_on};
    gw_change change = {0};
    if (steps < job->spec.steps)
        gw_change_note(&change, GW_CHANGE_MODEL,
                       "it has already succeeded with %" PRIu64
                       " steps, and this program has %" PRIu64,
                       job->spec.steps, steps);
    if (job->spec.request)
        GW_TRY(find_change(job, program, &rerun, &change, error));
    GW_TRY(gw_change_decide(&change, rerun, is_replaced, error));
    /* A record of format 2 has no request, so the new job's worker compares the checkpoint. */
    *is_replaced |= has_more_steps || change.kind != GW_CHANGE_NONE || !job->spec.request;
    return GW_OK;
}

gw_status gw_job_receive_program(gw_job *job, const gw_program_request *program,
                                 gw_program_count workers, gw_moment at, bool *is_replaced,
                                 gw_error *error) {
    bool has_ended = gw_job_has_ended(job);
    *is_replaced = has_ended && (gw_job_is_fixed(job) || job->life.verdict.status != GW_OK);
    if (!gw_job_is_program(job) && !(gw_job_is_fixed(job) && has_ended))
        return gw_fail(error, GW_INVALID, "the job named %s is %s: give this one another name",
                       job->spec.name, job->spec.rules->description);
    if (has_ended)
        return *is_replaced ? GW_OK : follow_success(job, program, is_replaced, error);
    if (workers.staying > 0 || job->pause.is_paused)
        return join_running(job, program, at, error);
    return take_over(job, program, workers.draining > 0 || job->life.phase == GW_PHASE_CLOSING, at,
                     is_replaced, error);
}
