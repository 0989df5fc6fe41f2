/* Signals as events, for a main thread that sleeps in poll. One set for each process. */
#pragma once

#include "common/base/error.h"

/* From now on SIGINT, SIGTERM and SIGHUP are counted. They and SIGCHLD make `*descriptor` readable.
 * The descriptor stays open until the process ends. */
gw_status gw_signals_catch(int *descriptor, gw_error *error);

/* Makes the descriptor readable without a signal. For any thread. */
void gw_signals_wake(void);

/* Drains the descriptor. Returns how often the user has asked to stop: 0, 1, or 2 for more. */
int gw_signals_take(void);

/* In a child, between fork and exec: no signal is caught or blocked any more. */
void gw_signals_forget(void);
