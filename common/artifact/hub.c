#include "common/artifact/hub.h"

#include "common/artifact/piece_server.h"
#include "common/base/memory.h"

struct gw_hub {
    gw_artifact_context context;
    gw_send_pool send_pool;
    gw_listener *listener;
    void (*exchange_called)(void *context, gw_stream *stream); /* or NULL */
    void *exchange_context;
};

gw_status gw_hub_create(gw_loop *loop, const gw_node_options *node, gw_hub **hub, gw_error *error) {
    GW_TRY(GW_NEW(*hub, 1, error));
    return gw_artifact_context_start(&(*hub)->context, loop, node, error);
}

void gw_hub_serve_exchange(gw_hub *hub, void (*called)(void *context, gw_stream *stream),
                           void *context) {
    hub->exchange_called = called;
    hub->exchange_context = context;
}

static void pull_called(void *hub, gw_stream *stream) {
    gw_send_pool_accept(&((gw_hub *)hub)->send_pool, stream);
}

static void exchange_called(void *context, gw_stream *stream) {
    gw_hub *hub = context;
    hub->exchange_called(hub->exchange_context, stream);
}

gw_status gw_hub_listen(gw_hub *hub, gw_endpoint *endpoint, gw_error *error) {
    static const gw_method methods[] = {{GW_METHOD_EXCHANGE, exchange_called, GW_NODES},
                                        {GW_METHOD_PULL, pull_called, GW_NODES},
                                        {0}};
    GW_TRY(gw_endpoint_listen(hub->context.loop, &hub->context.node, endpoint,
                              hub->exchange_called ? methods : methods + 1, hub, &hub->listener,
                              error));
    gw_artifact_context_advertise(&hub->context, &endpoint->advertise);
    return GW_OK;
}

gw_listener *gw_hub_listener(const gw_hub *hub) {
    return hub->listener;
}

void gw_hub_advertise(gw_hub *hub, const gw_address *address) {
    gw_artifact_context_advertise(&hub->context, address);
}

uint64_t gw_hub_progress(const gw_hub *hub) {
    return hub->context.progress;
}

gw_artifact_context *gw_hub_context(gw_hub *hub) {
    return &hub->context;
}

gw_send_pool *gw_hub_send_pool(gw_hub *hub) {
    return &hub->send_pool;
}

void gw_hub_stop(gw_hub *hub) {
    if (!hub)
        return;
    gw_send_pool_close(&hub->send_pool);
    gw_listener_close(hub->listener);
    gw_artifact_context_stop(&hub->context);
}

void gw_hub_destroy(gw_hub *hub) {
    free(hub);
}
