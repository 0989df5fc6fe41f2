/* The coordinator's lists of jobs and nodes. */
#pragma once

#include "cli/client/contact.h"

/* Starts as zeros. Asking again replaces its items, but only once the new ones are all there. */
typedef struct gw_census {
    void **items; /* of Gw__JobStatus, or of Gw__NodeStatus */
    size_t count, capacity, bytes;
} gw_census;

gw_status gw_census_of_jobs(gw_contact *contact, gw_census *jobs, gw_error *error);

/* `job` is "" for all nodes. */
gw_status gw_census_of_nodes(gw_contact *contact, const char *job, gw_census *nodes,
                             gw_error *error);

void gw_census_clear(gw_census *census);
