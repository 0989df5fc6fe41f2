#include "common/session/endpoint.h"

#include <signal.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"

/* The coordinator's name may not resolve until it has started. The program has blocked its signals,
 * so this wait has to look for them itself. */
static gw_status await_route(const gw_node_options *node, gw_route *route, gw_error *error) {
    GW_TRY(gw_security_check(node->security, &node->coordinator, error));
    int64_t give_up_ms = gw_now_ms() + (int64_t)node->connect_timeout_ms;
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    for (bool said = false; gw_address_toward(&node->coordinator, route, error); said = true) {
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
    gw_route route = {0};
    endpoint->is_listen_chosen = !listen->host[0];
    if (endpoint->is_listen_chosen) {
        GW_TRY(await_route(node, &route, error));
        *listen = route.from;
    }
    GW_TRY(gw_listener_open(loop, node->security, listen, gw_flow_at(listen), methods, context,
                            listener, error));
    endpoint->is_advertise_chosen =
        !advertise->host[0] && (endpoint->is_listen_chosen || gw_address_is_wildcard(listen));
    if (endpoint->is_advertise_chosen && !endpoint->is_listen_chosen)
        GW_TRY(await_route(node, &route, error));
    if (!advertise->host[0])
        *advertise = endpoint->is_advertise_chosen ? route.from : *listen;
    endpoint->coordinator = route.to;
    if (advertise->port == 0)
        advertise->port = listen->port;
    return GW_OK;
}

/* The address that the coordinator first had comes first, so that a name with several addresses
 * does not move the node back and forth. */
static bool find_route(const gw_endpoint *endpoint, const gw_address *reached, gw_route *route) {
    gw_error ignored; /* the session says why the coordinator is out of reach */
    return (endpoint->coordinator.host[0] &&
            gw_address_toward(&endpoint->coordinator, route, &ignored) == GW_OK) ||
           (reached->host[0] && gw_address_toward(reached, route, &ignored) == GW_OK);
}

/* The port stays the same if it can, since a firewall or NAT may have been told of it. */
static gw_status move_listener(gw_endpoint *endpoint, gw_listener *listener, gw_address own,
                               gw_error *error) {
    own.port = endpoint->listen.port;
    if (gw_listener_move(listener, &own, error) != GW_OK) {
        own.port = 0;
        GW_TRY(gw_listener_move(listener, &own, error));
    }
    if (endpoint->advertise.port == endpoint->listen.port)
        endpoint->advertise.port = own.port;
    endpoint->listen = own;
    return GW_OK;
}

bool gw_endpoint_follow(gw_endpoint *endpoint, gw_listener *listener, const gw_address *reached) {
    gw_address *advertise = &endpoint->advertise, before = *advertise;
    gw_address old = endpoint->is_listen_chosen ? endpoint->listen : before;
    gw_route route;
    gw_error error;
    if (!(endpoint->is_listen_chosen || endpoint->is_advertise_chosen) ||
        !find_route(endpoint, reached, &route) || strcmp(route.from.host, old.host) == 0)
        return false;
    if (endpoint->is_listen_chosen && move_listener(endpoint, listener, route.from, &error)) {
        gw_log(GW_LOG_WARN, "this machine's address has changed: %s", error.message);
        return false;
    }
    gw_log(GW_LOG_WARN, "this machine's address has changed from %s to %s", old.host,
           route.from.host);
    if (endpoint->is_advertise_chosen)
        memcpy(advertise->host, route.from.host, sizeof advertise->host);
    return endpoint->is_advertise_chosen || advertise->port != before.port;
}

gw_status gw_endpoint_check(gw_endpoint *endpoint, const gw_address *reached, uint64_t timeout_ms,
                            gw_error *error) {
    gw_address any_port = endpoint->listen;
    gw_route route;
    any_port.port = 0;
    if (endpoint->is_listen_chosen || gw_address_prepare_listen(&any_port, error) == GW_OK ||
        !find_route(endpoint, reached, &route)) {
        endpoint->gone_since_ms = 0;
        return GW_OK;
    }
    gw_error_set(error, GW_UNREACHABLE,
                 "--listen names %s, but this machine's address is now %s: listen on that, or on "
                 "0.0.0.0",
                 endpoint->listen.host, route.from.host);
    if (endpoint->gone_since_ms == 0) {
        endpoint->gone_since_ms = gw_now_ms();
        gw_log(GW_LOG_WARN, "%s", error->message);
    }
    return gw_now_ms() - endpoint->gone_since_ms < (int64_t)timeout_ms ? GW_OK : GW_UNREACHABLE;
}
