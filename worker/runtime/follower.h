/* A newcomer's streams from the servers of the plans that it follows. They fill its backlog. Owned
 * by the loop's thread. */
#pragma once

#include "worker/exchange/exchange.h"
#include "worker/runtime/backlog.h"

/* The owner fills in the first three fields. The exchange's monitor guards the backlog. */
typedef struct gw_follower {
    gw_exchange *exchange;
    gw_backlog *backlog;
    gw_task *changed; /* posted when the backlog has news, or some streams are no longer needed */
    struct gw_result_stream *streams;
} gw_follower;

/* Dials a new plan's servers, and drops the streams that the backlog no longer needs. */
void gw_follower_advance(gw_follower *follower);
