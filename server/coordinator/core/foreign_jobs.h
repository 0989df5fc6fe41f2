/* Jobs that workers come back for, but that this coordinator does not have: it may be running on an
 * empty state directory, on another one, or on an old copy. Their workers are made to wait for the
 * right coordinator, unless this one has removed the job itself. */
#pragma once

#include "common/base/text.h"
#include "server/coordinator/core/effects.h"

enum {
    GW_FOREIGN_JOB_LIMIT = 1024,
    GW_REMOVED_JOB_LIMIT = 4096,
    GW_FOREIGN_WAIT_LEASES = 60
};

typedef struct gw_foreign_job {
    uint64_t id, step; /* the step is the furthest that a worker holds, or 0 */
    char name[GW_NAME_BYTES];
    int64_t until_ms, seen_ms; /* the end of its workers' wait, and when one last asked */
} gw_foreign_job;

/* When either list is full, its oldest entry is forgotten. That makes a worker wait for longer. */
typedef struct gw_foreign_jobs {
    int64_t lease_ms;
    gw_foreign_job items[GW_FOREIGN_JOB_LIMIT];
    uint64_t removed_ids[GW_REMOVED_JOB_LIMIT];
    size_t count, removed_count;
} gw_foreign_jobs;

/* The job was this coordinator's, and has been deleted or replaced. */
void gw_foreign_jobs_note_removed(gw_foreign_jobs *jobs, uint64_t id);
bool gw_foreign_jobs_was_removed(const gw_foreign_jobs *jobs, uint64_t id);

/* A worker has asked for the job, and holds this step of it, or 0. */
const gw_foreign_job *gw_foreign_jobs_note(gw_foreign_jobs *jobs, uint64_t id, const char *name,
                                           uint64_t step, gw_moment at);

/* The job of that name whose replica a worker is holding on to at present; or NULL. */
const gw_foreign_job *gw_foreign_jobs_find_held(const gw_foreign_jobs *jobs, const char *name,
                                                int64_t now_ms);

/* Why a worker has to wait. The status is GW_FAILED, which asks it to try again. */
gw_status gw_foreign_jobs_explain(const gw_foreign_jobs *jobs, const gw_foreign_job *job,
                                  gw_error *why);
