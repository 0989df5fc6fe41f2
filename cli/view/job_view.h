/* Shows how a job stands: as JSON, or as a summary. */
#pragma once

#include "cli/output.h"
#include "common/wire/protocol.h"

json_t *gw_job_json(const Gw__JobStatus *status);
json_t *gw_job_progress_json(const Gw__JobStatus *status); /* without what is only for a result */
void gw_job_print_summary(const Gw__JobStatus *status);
