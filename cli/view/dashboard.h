/* What `watch` shows on a terminal: a job's progress, loss curve, nodes and recent events. */
#pragma once

#include "cli/view/curve.h"
#include "cli/view/table.h"
#include "common/wire/protocol.h"

#define GW_RECENT_LINE_LIMIT 12

/* A line of the job's log that is not one of progress. */
typedef struct gw_recent_line {
    double time;
    Gw__LogLevel level;
    char text[512];
} gw_recent_line;

/* Starts as zeros. The owner keeps the first three fields up to date, and owns what they point
 * to. */
typedef struct gw_dashboard {
    const Gw__JobStatus *job;
    gw_table nodes;
    bool is_stale; /* the coordinator is away */

    gw_curve curve;
    gw_recent_line recent[GW_RECENT_LINE_LIMIT]; /* a ring */
    size_t recent_count;
} gw_dashboard;

/* A callback for gw_log_reader. */
void gw_dashboard_take_line(void *dashboard, const Gw__LogLine *line);

/* Carries the curve on to the job's latest step, since a long job logs few. The log must have been
 * read after the status. */
void gw_dashboard_take_status(gw_dashboard *dashboard, const Gw__JobStatus *job);

/* Shares the frame out among the parts, and leaves out those that it has no room for. */
void gw_dashboard_draw(gw_dashboard *dashboard, gw_frame *frame);
