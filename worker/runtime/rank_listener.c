#include "worker/runtime/rank_listener.h"

#include <string.h>

#include "common/base/log.h"

static void exchange_called(void *exchange, gw_stream *stream) {
    gw_neighbours_called(&((gw_exchange *)exchange)->neighbours, stream);
}

void gw_rank_listener_follow(gw_rank_listener *listener, gw_exchange *exchange,
                             const gw_address *reached) {
    static const gw_method methods[] = {{GW_METHOD_EXCHANGE, exchange_called, GW_NODES}, {0}};
    gw_route route;
    gw_error error;
    if (!reached->host[0] || gw_address_toward(reached, &route, &error) != GW_OK ||
        strcmp(route.from.host, listener->address.host) == 0)
        return;
    gw_rank_listener_close(listener);
    if (gw_listener_open(exchange->loop, exchange->security, &route.from, GW_FLOW_FIXED, methods,
                         exchange, &listener->listener, &error) == GW_OK)
        listener->address = route.from;
    else
        gw_log(GW_LOG_WARN, "this rank sends its gradient apart from its host's: %s",
               error.message);
}

void gw_rank_listener_close(gw_rank_listener *listener) {
    gw_listener_close(listener->listener);
    *listener = (gw_rank_listener){0};
}
