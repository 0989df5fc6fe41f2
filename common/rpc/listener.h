/* Accepts calls, also for gRPC's health and reflection services. Owned by its loop's thread. */
#pragma once

#include "common/rpc/stream.h"

typedef struct gw_listener gw_listener;

typedef struct gw_method {
    const char *path; /* "/package.Service/Method"; NULL ends a table */
    /* Takes ownership of `stream`: handle it, or close it. */
    void (*called)(void *context, gw_stream *stream);
    gw_roles callers; /* with or without TLS, a method that names none is refused */
} gw_method;

/* Listens on `*address`, and rewrites it with the numeric host and the port that it got. In plain
 * text that is not insecure, it serves only its own user, root, and those who are allowed. */
gw_status gw_listener_open(gw_loop *loop, gw_security security, gw_address *address, gw_flow flow,
                           const gw_method *methods, void *context, gw_listener **listener,
                           gw_error *error);

/* Also listens on `*address`, in place of the address of any earlier move, and rewrites it like
 * gw_listener_open. It keeps its first address, which the machine may get back. */
gw_status gw_listener_move(gw_listener *listener, gw_address *address, gw_error *error);

/* Sets what the health service says. A new listener is serving. */
void gw_listener_set_serving(gw_listener *listener, bool is_serving);
bool gw_listener_is_serving(const gw_listener *listener);

/* Cancels the listener's calls. The loop frees the listener. */
void gw_listener_close(gw_listener *listener);
