/* What the long-running commands share: they work on other threads, while the main one waits to be
 * told to stop. */
#pragma once

#include <signal.h>

#include "cli/command.h"
#include "cli/process/http.h"

/* How a role can be watched. Either may be left empty. */
typedef struct gw_outlets {
    gw_address metrics;
    const char *trace;
} gw_outlets;

#define GW_METRICS_FLAG(address)                                                                   \
    {                                                                                              \
        "--metrics", "HOST:PORT", GW_FLAG_ADDRESS, &(address),                                     \
            "serve /metrics, /healthz and /readyz there, over plain HTTP"                          \
    }
#define GW_TRACE_FLAG(path)                                                                        \
    { "--trace", "FILE", GW_FLAG_TEXT, &(path), "write a timeline for Perfetto, of up to 256 MiB" }

typedef struct gw_role {
    const gw_invocation *invocation;
    const gw_address *address; /* where it listens, once that is known; or NULL */
    sigset_t signals;
    pthread_t main_thread;
    atomic_flag is_ending;
    atomic_bool has_ended; /* and `fault` says how */
    gw_error fault;

    gw_outlets outlets;
    gw_http *http; /* or NULL */

    /* It says that it is ready only once its metrics would say so too. */
    pthread_mutex_t mutex; /* guards the rest */
    bool is_shown;
    char name[GW_NAME_BYTES]; /* empty until it is ready */
} gw_role;

/* Call before starting any thread. If it succeeds, close the role after the node has stopped. */
gw_status gw_role_open(gw_role *role, const gw_invocation *invocation, const gw_address *address,
                       const gw_outlets *outlets, gw_error *error);
void gw_role_close(gw_role *role);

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
gw_status gw_role_wait(gw_role *role, gw_subject subject, const gw_handover *handover,
                       gw_error *error);
