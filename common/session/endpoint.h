/* Where a node serves its peers. */
#pragma once

#include "common/rpc/listener.h"
#include "common/session/session.h"

/* Either may be left empty. */
typedef struct gw_endpoint {
    gw_address listen;    /* by default a free port, on the route to the coordinator */
    gw_address advertise; /* by default where it listens */
} gw_endpoint;

/* Opens a listener, and fills in what the endpoint left open. */
gw_status gw_endpoint_listen(gw_loop *loop, const gw_node_options *node, gw_endpoint *endpoint,
                             const gw_method *methods, void *context, gw_listener **listener,
                             gw_error *error);
