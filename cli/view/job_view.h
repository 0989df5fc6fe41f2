/* Shows how a job stands: as JSON, as a summary, or as a row among others. */
#pragma once

#include "cli/output.h"
#include "cli/view/table.h"
#include "common/wire/protocol.h"

json_t *gw_job_json(const Gw__JobStatus *status);
json_t *gw_job_listed_json(const Gw__JobStatus *status);   /* without events and notices */
json_t *gw_job_progress_json(const Gw__JobStatus *status); /* without what is only for a result */
void gw_job_print_summary(const Gw__JobStatus *status);

gw_table gw_job_table(void *const *jobs, size_t count); /* of Gw__JobStatus items */

const char *gw_job_state_name(Gw__JobState state);

typedef struct gw_job_times_text {
    char text[160];
} gw_job_times_text;

/* How long the latest step took, and what for; or "". */
gw_job_times_text gw_job_times(const Gw__JobStatus *status);

/* The job must have metrics. An elastic job's speed is not in tokens. */
gw_short_text gw_job_speed(const Gw__JobStatus *status);
