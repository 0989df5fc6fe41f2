/* What the long-running commands share: they work on other threads, while the main one waits to be
 * told to stop. */
#pragma once

#include <signal.h>

#include "cli/command.h"

typedef struct gw_role {
    const gw_invocation *invocation;
    const gw_address *address; /* where it listens, once that is known; or NULL */
    sigset_t signals;
    pthread_t main_thread;
    atomic_flag has_failed;
    gw_error fault;
} gw_role;

/* Call before starting any thread. */
void gw_role_init(gw_role *role, const gw_invocation *invocation, const gw_address *address);

/* Both may be called on any thread, and have the form of gw_node_events. */
void gw_role_ready(void *role, const char *name);
void gw_role_give_up(void *role, const gw_error *why);

/* Returns GW_OK on SIGINT or SIGTERM, after which a second one kills the process. */
gw_status gw_role_wait(gw_role *role, gw_error *error);
