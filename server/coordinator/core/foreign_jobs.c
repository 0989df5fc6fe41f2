#include "server/coordinator/core/foreign_jobs.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/numbers.h"

void gw_foreign_jobs_note_removed(gw_foreign_jobs *jobs, uint64_t id) {
    jobs->removed_ids[jobs->removed_count++ % GW_REMOVED_JOB_LIMIT] = id;
}

bool gw_foreign_jobs_was_removed(const gw_foreign_jobs *jobs, uint64_t id) {
    for (size_t i = 0; i < GW_MIN(jobs->removed_count, (size_t)GW_REMOVED_JOB_LIMIT); i++)
        if (jobs->removed_ids[i] == id)
            return true;
    return false;
}

static gw_foreign_job *find_or_add(gw_foreign_jobs *jobs, uint64_t id, int64_t now_ms) {
    gw_foreign_job *oldest = jobs->items;
    for (gw_foreign_job *job = jobs->items; job < jobs->items + jobs->count; job++) {
        if (job->id == id)
            return job;
        oldest = job->seen_ms < oldest->seen_ms ? job : oldest;
    }
    gw_foreign_job *added =
        jobs->count < GW_FOREIGN_JOB_LIMIT ? &jobs->items[jobs->count++] : oldest;
    *added = (gw_foreign_job){id, .until_ms = now_ms + GW_FOREIGN_WAIT_LEASES * jobs->lease_ms};
    return added;
}

const gw_foreign_job *gw_foreign_jobs_note(gw_foreign_jobs *jobs, uint64_t id, const char *name,
                                           uint64_t step, gw_moment at) {
    gw_foreign_job *job = find_or_add(jobs, id, at.now_ms);
    bool is_first_holder = step > 0 && job->step == 0;
    gw_error why;
    if (gw_name_check(name, &why) == GW_OK)
        gw_format(job->name, sizeof job->name, "%s", name);
    job->step = GW_MAX(job->step, step);
    job->seen_ms = step ? at.now_ms : job->seen_ms;
    if (is_first_holder) {
        gw_foreign_jobs_explain(jobs, job, &why);
        gw_effects_log(at.effects, GW_LOG_WARN, "%s", why.message);
    }
    return job;
}

const gw_foreign_job *gw_foreign_jobs_find_held(const gw_foreign_jobs *jobs, const char *name,
                                                int64_t now_ms) {
    for (const gw_foreign_job *job = jobs->items; job < jobs->items + jobs->count; job++)
        if (job->step > 0 && now_ms - job->seen_ms < jobs->lease_ms && strcmp(job->name, name) == 0)
            return job;
    return NULL;
}

gw_status gw_foreign_jobs_explain(const gw_foreign_jobs *jobs, const gw_foreign_job *job,
                                  gw_error *why) {
    gw_error_set(why, GW_FAILED, "workers have come back for %s%s", job->name[0] ? "job " : "a job",
                 job->name);
    if (job->step)
        gw_append(why->message, sizeof why->message, " with step %" PRIu64, job->step);
    gw_append(why->message, sizeof why->message,
              ", but the coordinator's state directory does not have that job. They wait for at "
              "least %s: start the coordinator with the job's --state directory, or restart the "
              "workers to give the job up",
              gw_duration_text((double)(GW_FOREIGN_WAIT_LEASES * jobs->lease_ms) / 1e3).text);
    return GW_FAILED;
}
