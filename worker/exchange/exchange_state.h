/* The inside of an exchange, for the files that drive its state machines: exchange.c and duties.c
 * (the caller's thread), membership.c (the coordinator) and links.c (the servers). */
#pragma once

#include "worker/exchange/attach.h"
#include "worker/exchange/meter.h"

typedef struct gw_links gw_links;

struct gw_exchange {
    /* Fixed once it is open. */
    gw_loop *loop;
    gw_session *session;
    gw_program program;
    gw_staging *staging; /* the program's */
    gw_security security;
    bool owns_session;
    Gw__Join *join;
    gw_lane *encoder;

    /* The caller's, for an elastic worker's step. */
    int64_t began_us, committed_us;
    double exposed_before_seconds, waited_seconds;

    /* The loop's. */
    gw_session_listener listener;
    gw_links *links; /* of the last plan that was adopted */
    gw_task pump;
    bool is_leaving;         /* a fixed rank, which says so in every session until it is released */
    gw_error leaving_reason; /* GW_OK unless its program has failed */

    gw_monitor monitor;    /* guards the rest */
    bool planned, is_idle; /* the latter: the caller is waiting for a duty */
    gw_tenure tenure;
    gw_meter meter;
    float **averages;     /* [tensor] */
    uint32_t parcels_out; /* under any plan */
    uint64_t progress;
    int64_t ask_ms;   /* when a wait next asks the program whether to stop */
    gw_error verdict; /* the coordinator's, or its loss */
    bool is_released; /* it has no part in the job any more */
    char waiting_for[256];
};

/* With the lock held: why the caller cannot go on, if it cannot. */
gw_status gw_exchange_obstacle(const gw_exchange *exchange, gw_error *error);

/* With the lock held, and on the caller's thread: as gw_monitor_wait. If the program wants to stop,
 * that becomes the verdict. */
bool gw_exchange_wait(gw_exchange *exchange, int64_t deadline_ms);

/* On the loop's thread. A fault seen here goes to the coordinator, which words it for everyone. */
void gw_exchange_complain(gw_exchange *exchange, const gw_error *why);

/* On the loop's thread: does whatever the tenure allows now. It cuts the links of a plan that has
 * ended, adopts the next, sends what may leave, and reports. */
void gw_links_pump(void *exchange);

/* On the loop's thread: drops the streams. */
void gw_links_cut(gw_links *links);

/* On the caller's thread, after the cut: waits until nothing reads the caller's memory. Returns
 * false if the network never let go, and then the exchange must not be freed. */
bool gw_links_destroy(gw_exchange *exchange);
