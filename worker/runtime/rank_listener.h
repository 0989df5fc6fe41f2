/* Where a fixed rank takes the streams of its host's other ranks, in case a plan has it sum for
 * them. An elastic worker takes them at its own address. Owned by the loop's thread. */
#pragma once

#include "common/rpc/listener.h"
#include "worker/exchange/exchange.h"

/* Starts as zeros. */
typedef struct gw_rank_listener {
    gw_listener *listener;
    gw_address address; /* empty if it does not listen */
} gw_rank_listener;

/* Listens on a free port on the route to the coordinator, which has answered at `reached`. A rank
 * that cannot listen takes no part in its host's sum. */
void gw_rank_listener_follow(gw_rank_listener *listener, gw_exchange *exchange,
                             const gw_address *reached);
void gw_rank_listener_close(gw_rank_listener *listener);
