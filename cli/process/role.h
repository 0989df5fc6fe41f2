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
    atomic_flag is_ending;
    atomic_bool has_ended; /* and `fault` says how */
    gw_error fault;
} gw_role;

/* Call before starting any thread. */
void gw_role_init(gw_role *role, const gw_invocation *invocation, const gw_address *address);

/* Any thread may call these, and the events that lead to them. */
void gw_role_ready(void *role, const char *name);
void gw_role_give_up(void *role, const gw_error *why);
gw_node_events gw_role_events(gw_role *role);

/* How a node is asked to go. */
typedef struct gw_handover {
    void (*begin)(void *node);
    void *node;
    uint64_t grace_ms;
} gw_handover;

#define GW_GRACE_MS 60000
#define GW_GRACE_FLAG(grace_ms)                                                                    \
    {                                                                                              \
        "--grace", "TIME", GW_FLAG_DURATION, &(grace_ms),                                          \
            "how long it may take to hand its work over after SIGTERM (default: 60s)", 0, 864e5    \
    }

/* Returns GW_OK once the node is dismissed, or on SIGINT or SIGTERM and after any `handover`, which
 * may be NULL. A second signal kills the process. */
gw_status gw_role_wait(gw_role *role, const gw_handover *handover, gw_error *error);
