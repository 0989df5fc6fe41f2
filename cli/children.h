/* Copies of this program, run as roles, that never outlive it. One set for each process. */
#pragma once

#include "common/rpc/address.h"

#define GW_CHILD_LIMIT 2049

/* From now on SIGINT, SIGTERM and SIGHUP kill the children, and let this process go on. */
void gw_children_catch_signals(void);
bool gw_children_were_interrupted(void);

/* `arguments` follow the program's name and end with NULL. The child's stderr is appended to the
 * file `log`. Call this from the main thread: the kernel kills the child when that thread ends. */
gw_status gw_children_start(const char *name, const char *const *arguments, const char *log,
                            gw_error *error);

/* Waits until every child has said that it is ready. Gives the address of the last, if it has one.
 */
gw_status gw_children_await(gw_address *address, gw_error *error);

/* Fails, with its name, if a child has ended. The coordinator would not mind one that has no part
 * in the job yet, and the job could then wait for it forever. */
gw_status gw_children_check(gw_error *error);

void gw_children_stop(void);
