#include "worker/runtime/connection_options.h"

#include "common/session/environment.h"

enum {
    DEFAULT_CONNECT_TIMEOUT_MS = 5000
};

gw_status gw_connection_options_apply(gw_connection_options options, gw_node_options *node,
                                      gw_error *error) {
    node->security.insecure = options.insecure;
    node->connect_timeout_ms =
        options.connect_timeout_ms ? options.connect_timeout_ms : DEFAULT_CONNECT_TIMEOUT_MS;
    GW_TRY(gw_environment_coordinator(options.coordinator, &node->coordinator, error));
    if (options.tls && !options.tls[0])
        return gw_fail(error, GW_INVALID,
                       "the option `tls` is empty: name a directory, or leave it out");
    return gw_environment_security(options.tls, GW_NODES, &node->security, error);
}
