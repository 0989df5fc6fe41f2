/* What an operator can do to a job. Each may be asked for again, as after a lost reply. */
#include <inttypes.h>

#include "server/coordinator/core/job_state.h"

static gw_status fail_as_ended(const gw_job *job, gw_error *error) {
    return gw_fail(error, GW_INVALID, "job %s has already %s", job->name,
                   job->is_cancelled              ? "been cancelled"
                   : job->verdict.status == GW_OK ? "succeeded"
                                                  : "failed");
}

/* A paused job is in the queue, but lets the others pass. */
static void enter_pause(gw_job *job, gw_moment at) {
    while (job->member_count > 0)
        gw_job_release(job, job->members[job->member_count - 1],
                       &(gw_error){GW_FAILED, "the job was paused"}, at);
    gw_job_close_events(job, at);
    job->is_pausing = false;
    job->is_paused = true;
    job->planned_count = job->server_id_count = 0;
    job->absentee_count = 0;
    gw_job_log(job, GW_LOG_INFO, at, "step=%" PRIu64 " paused", job->step);
    gw_job_enter(job, GW_PHASE_QUEUED, at);
    gw_job_store(job, at);
}

static gw_status pause_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return fail_as_ended(job, error);
    if (job->fixed || job->is_brittle)
        return gw_fail(error, GW_INVALID, "job %s cannot be paused: it %s", job->name,
                       job->fixed ? "is a program's own, which must save itself"
                                  : "has a worker of an earlier release");
    if (job->is_paused)
        return GW_OK;
    if (job->phase == GW_PHASE_QUEUED) {
        enter_pause(job, at);
        return GW_OK;
    }
    job->is_pausing = true;
    gw_effects_publish(at.effects, job->name);
    return GW_OK;
}

static gw_status resume_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return fail_as_ended(job, error);
    bool was_paused = job->is_paused;
    job->is_paused = job->is_pausing = false;
    gw_effects_publish(at.effects, job->name);
    if (was_paused) {
        gw_job_log(job, GW_LOG_INFO, at, "step=%" PRIu64 " resumed", job->step);
        gw_job_store(job, at);
    }
    return GW_OK;
}

static gw_status cancel_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return job->is_cancelled ? GW_OK : fail_as_ended(job, error);
    job->is_cancelled = true;
    gw_job_conclude(job, at, GW_FAILED, "an operator ended it after step %" PRIu64, job->step);
    return GW_OK;
}

gw_status gw_job_control(gw_job *job, gw_control control, gw_moment at, gw_error *error) {
    return control == GW_CONTROL_PAUSE    ? pause_job(job, at, error)
           : control == GW_CONTROL_RESUME ? resume_job(job, at, error)
                                          : cancel_job(job, at, error);
}

bool gw_job_pause_if_empty(gw_job *job, gw_moment at) {
    if (!job->is_pausing || gw_job_count_holders(job) > 0 || gw_job_is_mourning(job, at))
        return false;
    enter_pause(job, at);
    return true;
}

/* If the step cannot be saved, letting the workers go would lose it. */
bool gw_job_pause_once_saved(gw_job *job, gw_moment at) {
    if (!job->is_pausing)
        return false;
    if (gw_job_save(job, at))
        return true;
    if (job->step > job->saving.durable_step) {
        job->is_pausing = false;
        gw_effects_publish(at.effects, job->name);
        return false;
    }
    enter_pause(job, at);
    return true;
}
