/* A job's metrics in its output: a line of metrics.jsonl for each step, and the same as TensorBoard
 * events. A step costs two appends, and no sync. */
#pragma once

#include "common/base/files.h"
#include "common/wire/values.h"

#define GW_METRICS_FILE "metrics.jsonl"
#define GW_EVENTS_DIRECTORY "tensorboard"

/* Files that are not open are -1. */
typedef struct gw_metrics_file {
    gw_path directory;
    int lines, events;
} gw_metrics_file;

/* Takes back the lines of the steps after `step`, which will be run again. Close it in any case. */
gw_status gw_metrics_file_open(gw_metrics_file *metrics_file, const char *directory, uint64_t step,
                               gw_error *error);
void gw_metrics_file_close(gw_metrics_file *metrics_file);

typedef struct gw_metrics_line {
    Gw__Metrics metrics;
    Gw__Validation validation; /* it counts if it is of the same step, and so does each value */
    gw_values values;          /* borrowed; each takes the place of any figure of its name */
} gw_metrics_line;

/* A line that cannot be written whole is not written at all. */
gw_status gw_metrics_file_add(gw_metrics_file *metrics_file, const gw_metrics_line *line,
                              gw_error *error);

/* Shows the lines from the last one backwards, for as long as `visit` returns true. */
void gw_metrics_file_read_back(const char *directory,
                               bool (*visit)(void *context, const gw_metrics_line *),
                               void *context);

/* Leaves both as they are if there is no last line, or it has no validation. */
void gw_metrics_file_read_last(const char *directory, Gw__Metrics *metrics,
                               Gw__Validation *validation);
