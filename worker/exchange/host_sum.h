/* What a summing worker does for its host: it adds its own slots and those of its neighbours,
 * queues the partial sums for the servers, and passes the results on. Owned by the loop's thread.
 */
#pragma once

#include "common/sum/collector.h"

typedef struct gw_host_sum gw_host_sum;

/* Whether the plan has that worker add slots up. */
bool gw_plan_has_summer(const Gw__Plan *plan, uint64_t process_id);

/* `ready` is posted to the loop whenever a partial sum may have become free to leave. */
gw_status gw_host_sum_create(const Gw__Plan *plan, uint64_t process_id, gw_summing_threads threads,
                             gw_task *ready, gw_host_sum **sum, gw_error *error);

/* Ends the neighbours' streams. Takes NULL. */
void gw_host_sum_close(gw_host_sum *sum);

gw_collector *gw_host_sum_collector(const gw_host_sum *sum);

/* Adds a chunk of the worker's own, and then ends the loan, even on failure. */
gw_status gw_host_sum_add_own(gw_host_sum *sum, const Gw__Contribution *header, gw_loan *payload,
                              gw_error *error);

/* The next partial sum for a server, or NULL. End the loan once it has been handed to a stream.
 * `*header` points into it. */
gw_loan *gw_host_sum_take(gw_host_sum *sum, uint32_t server, Gw__Contribution *header);

gw_status gw_host_sum_pass_on(gw_host_sum *sum, const Gw__Result *result, gw_reader payload,
                              gw_error *error);
