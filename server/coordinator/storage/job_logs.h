/* Jobs' logs, in a directory of the coordinator's state. A job's name has NAME.jsonl and, once that
 * has been full, NAME.old. Each begins with {"format": 1}, and then has an object for each LogLine.
 * Nothing is synced, and a line that cannot be written is dropped. Everything but
 * gw_job_logs_stamp blocks, and is for one thread. */
#pragma once

#include "common/base/files.h"
#include "common/wire/protocol.h"

typedef struct gw_job_logs {
    gw_path directory;
    double last_time;
} gw_job_logs;

gw_status gw_job_logs_open(gw_job_logs *logs, const char *state_directory, gw_error *error);

/* Moves the line's time on, if that is needed to put it after the last one that was stamped. */
void gw_job_logs_stamp(gw_job_logs *logs, Gw__LogLine *line);

void gw_job_logs_add(const gw_job_logs *logs, const char *job_name, const Gw__LogLine *line);

/* Shows the lines that came after that time, the oldest first. */
gw_status gw_job_logs_read(const gw_job_logs *logs, const char *job_name, double after,
                           void (*visit)(void *context, const Gw__LogLine *), void *context,
                           gw_error *error);

void gw_job_logs_remove(const gw_job_logs *logs, const char *job_name);
