/* Which assignment a worker is under. The same job may be assigned again while the trainer is still
 * winding the last assignment up, so each has a number. Any thread may use it. */
#pragma once

#include "common/base/thread.h"

typedef struct gw_engagement {
    gw_monitor monitor;
    uint64_t number;
    uint64_t job_id;  /* 0 once the worker has no part in it */
    gw_error verdict; /* why it has none */
} gw_engagement;

uint64_t gw_engagement_begin(gw_engagement *engagement, uint64_t job_id); /* gives its number */
uint64_t gw_engagement_job(gw_engagement *engagement);

/* Ends the present one, if it is of that job, or of any for 0. Returns whether it did. */
bool gw_engagement_end(gw_engagement *engagement, uint64_t job_id, const gw_error *why);

/* Fails once that one has ended. */
gw_status gw_engagement_check(gw_engagement *engagement, uint64_t number, gw_error *error);
