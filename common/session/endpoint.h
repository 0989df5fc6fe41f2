/* Where a node serves its peers. */
#pragma once

#include "common/rpc/listener.h"
#include "common/session/session.h"

/* Either address may be left empty. What was left empty follows the machine's address. */
typedef struct gw_endpoint {
    gw_address listen;    /* by default a free port, on the route to the coordinator */
    gw_address advertise; /* by default where it listens */

    /* The rest starts as zeros. */
    bool is_listen_chosen, is_advertise_chosen;
    gw_address coordinator; /* numeric, if either was chosen by the route to it */
    int64_t gone_since_ms;  /* when the machine lost an address that was given; or 0 */
} gw_endpoint;

/* Opens a listener, and fills in what the endpoint left open. */
gw_status gw_endpoint_listen(gw_loop *loop, const gw_node_options *node, gw_endpoint *endpoint,
                             const gw_method *methods, void *context, gw_listener **listener,
                             gw_error *error);

/* Moves what was left open, if the route to the coordinator now starts at another address. Returns
 * whether `advertise` has changed. `reached` is where the coordinator last answered, and may be
 * empty. Never blocks. */
bool gw_endpoint_follow(gw_endpoint *endpoint, gw_listener *listener, const gw_address *reached);

/* Fails once the machine has had a route to the coordinator for `timeout_ms`, but has lacked the
 * address that it was told to listen on. Never blocks. */
gw_status gw_endpoint_check(gw_endpoint *endpoint, const gw_address *reached, uint64_t timeout_ms,
                            gw_error *error);
