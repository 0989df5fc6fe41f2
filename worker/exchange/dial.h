/* How a worker opens an Exchange stream. */
#pragma once

#include "worker/exchange/exchange.h"

/* On the loop's thread: opens a stream to one of a plan's servers, and makes its first message. */
gw_status gw_exchange_dial(const gw_exchange *exchange, const Gw__Plan *plan, uint32_t server,
                           gw_stream **stream, Gw__Contribution *greeting, gw_error *error);
