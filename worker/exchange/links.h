/* An exchange's streams to the servers of one plan. */
#pragma once

#include "worker/exchange/exchange.h"

typedef struct gw_server_links gw_server_links;

/* On the loop's thread: does whatever the plan's state allows now. It cuts the links of a plan that
 * has ended, adopts the next plan, sends the chunks that may leave, and reports a finished step. */
void gw_server_links_pump(void *exchange);

/* On the loop's thread, before each tick of the link monitor: tells it of the links on which a
 * message is still arriving. Takes NULL. */
void gw_server_links_listen(gw_server_links *links);

/* On the loop's thread: drops the streams. Takes NULL. */
void gw_server_links_cut(gw_server_links *links);

/* On the caller's thread, while no plan is live. Both return false if one of the last plan's chunks
 * is still being encoded or decoded. Otherwise the second has that plan give the staging up. */
bool gw_server_links_are_quiet(gw_exchange *exchange);
bool gw_server_links_retire(gw_exchange *exchange);

/* On the caller's thread, after the cut. Returns false if a send buffer never came back. */
bool gw_server_links_destroy(gw_exchange *exchange);
