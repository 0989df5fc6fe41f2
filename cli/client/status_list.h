/* The coordinator's lists of jobs and nodes. */
#pragma once

#include "cli/client/channel.h"

/* Starts as zeros. Listing again replaces the items, but only once all new ones have come. */
typedef struct gw_status_list {
    void **items; /* of Gw__JobStatus, or of Gw__NodeStatus */
    size_t count, capacity, bytes;
} gw_status_list;

gw_status gw_list_jobs(gw_channel *channel, gw_status_list *jobs, gw_error *error);

/* `job` is "" for all nodes. */
gw_status gw_list_nodes(gw_channel *channel, const char *job, gw_status_list *nodes,
                        gw_error *error);

void gw_status_list_clear(gw_status_list *list);
