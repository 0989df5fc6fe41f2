/* How a program that links the library reaches its coordinator. */
#pragma once

#include "common/session/session.h"

typedef struct gw_connection_options {
    const char *coordinator, *tls;
    bool insecure;
    uint64_t connect_timeout_ms;
} gw_connection_options;

/* Fills in the node's coordinator, security and connection timeout. The environment supplies what
 * the options leave open. The caller must release the credentials. */
gw_status gw_connection_options_apply(gw_connection_options options, gw_node_options *node,
                                      gw_error *error);
