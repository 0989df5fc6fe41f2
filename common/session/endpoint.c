#include "common/session/endpoint.h"

#include <signal.h>

#include "common/base/clock.h"
#include "common/base/log.h"

/* The coordinator's name may not resolve until it has started. The program has blocked its signals,
 * so this wait has to look for them itself. */
static gw_status find_own_host(const gw_node_options *node, gw_address *own, gw_error *error) {
    GW_TRY(gw_security_check(node->security, &node->coordinator, error));
    int64_t give_up_ms = gw_now_ms() + (int64_t)node->connect_timeout_ms;
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    for (bool said = false; gw_address_toward(&node->coordinator, own, error); said = true) {
        if (gw_now_ms() >= give_up_ms)
            return gw_fail_within(error, "could not reach the coordinator");
        if (!said)
            gw_log(GW_LOG_WARN, "waiting for the coordinator: %s", error->message);
        if (sigtimedwait(&stops, NULL, &(struct timespec){.tv_sec = 1}) > 0)
            return gw_fail(error, GW_FAILED, "interrupted");
    }
    return GW_OK;
}

gw_status gw_endpoint_listen(gw_loop *loop, const gw_node_options *node, gw_endpoint *endpoint,
                             const gw_method *methods, void *context, gw_listener **listener,
                             gw_error *error) {
    gw_address *listen = &endpoint->listen, *advertise = &endpoint->advertise;
    if (!listen->host[0])
        GW_TRY(find_own_host(node, listen, error));
    GW_TRY(gw_listener_open(loop, node->security, listen, gw_flow_at(listen), methods, context,
                            listener, error));
    if (!advertise->host[0] && gw_address_is_wildcard(listen))
        GW_TRY(find_own_host(node, advertise, error));
    if (!advertise->host[0])
        *advertise = *listen;
    if (advertise->port == 0)
        advertise->port = listen->port;
    return GW_OK;
}
