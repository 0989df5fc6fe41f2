/* The lines that rollbacks have taken out of running jobs' metrics. If a worker then comes back
 * with a later step, the job skips those steps, and their lines are put back. They are kept in
 * memory only, and belong to the thread that writes the metrics. */
#pragma once

#include "server/coordinator/core/effects.h"
#include "server/coordinator/storage/metrics_file.h"

/* A list with an entry for each job that has such lines. NULL is the empty list. */
typedef struct gw_undone_metrics gw_undone_metrics;

/* Call it before every task of a job's output. `file` is NULL if the job has none open. A line that
 * cannot be kept or put back is left out. */
void gw_undone_metrics_prepare(gw_undone_metrics **list, gw_output_task task,
                               const Gw__JobStatus *job, gw_metrics_file *file);

void gw_undone_metrics_free(gw_undone_metrics **list);
