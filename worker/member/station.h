/* An elastic worker's place in a cluster: its session, the service that its peers pull from, and
 * the assignment that it is under. Any thread may use it once it has started. */
#pragma once

#include "common/artifact/hub.h"

typedef struct gw_station {
    gw_loop *loop;
    gw_session *session;
    gw_hub *hub;
    gw_security security;
    gw_session_listener listener;
    uint64_t registered_job_id; /* the loop's */

    /* The same job may be assigned again while the worker is still winding the last assignment up,
     * so each has a number. The monitor guards the rest, and its owner may share it. */
    gw_monitor monitor;
    Gw__Assignment *next; /* until it is taken; or NULL */
    uint64_t number;
    uint64_t job_id;  /* 0 once the worker has no part in it */
    gw_error verdict; /* why it has none */
    bool is_over;     /* the session has ended for good */
} gw_station;

/* `*station` must stay where it is, and be closed even after a failure. Add any listeners to its
 * session, and then start its loop. The addresses that it chose are written to `*endpoint`. */
gw_status gw_station_open(gw_station *station, const gw_node_options *node, gw_endpoint *endpoint,
                          const Gw__Register *registration, gw_node_events events, gw_error *error);

/* Leaves the cluster, which ends any engagement. */
void gw_station_leave(gw_station *station);
void gw_station_close(gw_station *station);

uint64_t gw_station_job(gw_station *station);

/* Ends the present assignment, if it is of that job, or of any for 0. */
void gw_station_end_job(gw_station *station, uint64_t job_id, const gw_error *why);
