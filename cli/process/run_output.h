/* The directory in which a private cluster leaves its jobs' results, and keeps its own state. */
#pragma once

#include "cli/process/local_cluster.h"

/* Sets the cluster's log and its state, which is new. The caller must hold the directory's lock. */
gw_status gw_run_output_prepare(gw_local_options *options, const char *output, gw_error *error);

/* For a program, whose jobs' names are not known beforehand: they get their outputs in jobs/. */
gw_status gw_run_output_take_jobs(const gw_local_options *options, const char *output,
                                  gw_error *error);

gw_path gw_run_output_of_job(const char *output, const char *job);

/* Makes final/ and the metrics of that job appear in the directory itself, as links. */
void gw_run_output_show_job(const char *output, const char *job);
