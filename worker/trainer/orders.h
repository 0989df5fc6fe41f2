/* What the coordinator has last said about a worker's job, apart from its steps. The loop's thread
 * writes it, and any thread may read it. */
#pragma once

#include "common/base/thread.h"

typedef struct gw_orders {
    gw_monitor monitor;
    uint64_t job_id; /* 0 once the worker has no part in it */
    bool collect;
    gw_error verdict; /* why it has none */
} gw_orders;

void gw_orders_begin(gw_orders *orders, uint64_t job_id);
void gw_orders_collect(gw_orders *orders, uint64_t job_id);
void gw_orders_end(gw_orders *orders, uint64_t job_id, const gw_error *why); /* 0 for any job */

/* Fails once the job has ended. */
gw_status gw_orders_check(gw_orders *orders, uint64_t job_id, gw_error *error);

/* The coordinator has the deadline: it ends a job that does not move. */
gw_status gw_orders_await_collect(gw_orders *orders, uint64_t job_id, gw_error *error);
