/* What `watch` shows on a terminal: a job's progress, loss curve, nodes and recent events. */
#pragma once

#include "cli/view/curve.h"
#include "cli/view/table.h"
#include "common/wire/protocol.h"

#define GW_NEWS_LIMIT 12

/* A line of the job's log that is not one of progress. */
typedef struct gw_news {
    double time;
    Gw__LogLevel level;
    char text[512];
} gw_news;

/* Starts as zeros. Its owner keeps the first three up to date, and owns what they point to. */
typedef struct gw_dashboard {
    const Gw__JobStatus *job;
    gw_table nodes;
    bool is_stale; /* the coordinator is away */

    gw_curve curve;
    gw_news news[GW_NEWS_LIMIT]; /* a ring */
    size_t news_count;
} gw_dashboard;

/* Fits gw_log_reader. */
void gw_dashboard_take_line(void *dashboard, const Gw__LogLine *line);

/* Carries the curve on to the job's latest step, since a long job logs few. The log must have been
 * read after the status. */
void gw_dashboard_take_status(gw_dashboard *dashboard, const Gw__JobStatus *job);

/* Shares the frame out among the parts, and leaves out those that it has no room for. */
void gw_dashboard_draw(gw_dashboard *dashboard, gw_frame *frame);
