/* Saves the work of a step that has been called off. */
#pragma once

#include "worker/exchange/exchange.h"

/* On the caller's thread, before it takes its next duty: encodes what had not left of the slots
 * that were flushed, so that those are kept whole. Does nothing unless the step has been called
 * off. */
void gw_exchange_salvage(gw_exchange *exchange);
