/* The inside of an exchange, for the files that drive its state machine:
 * exchange.c (the caller's thread), membership.c (the coordinator) and links.c (the servers). */
#pragma once

#include "worker/exchange/attach.h"
#include "worker/exchange/meter.h"
#include "worker/exchange/participant.h"

typedef struct gw_links gw_links;

struct gw_exchange {
    /* Fixed once it is open. */
    gw_loop *loop;
    gw_session *session;
    gw_staging *staging;
    gw_host_staging host_staging;
    bool owns_session, insecure;
    Gw__Join *join;

    /* The loop's. */
    gw_session_listener listener;
    gw_links *links;
    gw_task pump;

    gw_monitor monitor; /* guards the rest */
    bool planned;
    gw_participant participant;
    gw_meter meter;
    float **averages; /* [tensor] */
    uint64_t progress;
    gw_error verdict; /* the coordinator's, or its loss */
    char waiting_for[256];
};

/* On the loop's thread. A fault seen here goes to the coordinator, which words it for everyone. */
void gw_exchange_complain(gw_exchange *exchange, const gw_error *why);

/* On the loop's thread: opens a stream to each of the plan's servers, once the participant has it.
 */
gw_status gw_links_open(gw_exchange *exchange, const Gw__Plan *plan, gw_error *error);

/* On the loop's thread: sends whatever may leave now, and the report when it is due. */
void gw_links_pump(void *exchange);

/* On the loop's thread: drops the streams. */
void gw_links_cut(gw_links *links);

/* On the caller's thread, after the cut: waits until nothing reads the caller's memory. Returns
 * false if the network never let go, and then the exchange must not be freed. */
bool gw_links_destroy(gw_links *links);
