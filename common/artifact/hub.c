#include "common/artifact/artifact_state.h"
#include "common/base/memory.h"

/* A lane waits for each write, and a disk needs several at once. */
#define LEAST_LANES 2U

/* A lane that is given a piece must not take the core from the network's thread, which is about to
 * sleep anyway. */
static void yield_to_network(void *context) {
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
}

gw_status gw_hub_create(gw_loop *loop, const gw_node_options *node, gw_hub **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_hub *hub = *out;
    *hub = (gw_hub){loop, .node = *node};
    for (uint32_t lanes = GW_CLAMP(gw_usable_cores(), LEAST_LANES, GW_HUB_LANE_LIMIT);
         hub->lane_count < lanes; hub->lane_count++) {
        GW_TRY(gw_lane_create("gw-disk", &hub->lanes[hub->lane_count], error));
        hub->first_tasks[hub->lane_count].run = yield_to_network;
        gw_lane_post(hub->lanes[hub->lane_count], &hub->first_tasks[hub->lane_count]);
    }
    return gw_lane_create("gw-serve", &hub->reader, error);
}

gw_status gw_hub_listen(gw_hub *hub, gw_endpoint *endpoint, gw_error *error) {
    static const gw_method methods[] = {{GW_METHOD_PULL, gw_supply_called, GW_NODES}, {0}};
    GW_TRY(
        gw_endpoint_listen(hub->loop, &hub->node, endpoint, methods, hub, &hub->listener, error));
    hub->address = gw_address_format(&endpoint->advertise);
    return GW_OK;
}

gw_listener *gw_hub_listener(const gw_hub *hub) {
    return hub->listener;
}

uint64_t gw_hub_progress(const gw_hub *hub) {
    return hub->progress;
}

void gw_hub_stop(gw_hub *hub) {
    if (!hub)
        return;
    gw_supplies_close(&hub->strangers, &(gw_error){GW_UNREACHABLE, "it shut down"});
    gw_listener_close(hub->listener);
    for (uint32_t i = 0; i < hub->lane_count; i++)
        gw_lane_destroy(hub->lanes[i]);
    gw_lane_destroy(hub->reader);
}

void gw_hub_destroy(gw_hub *hub) {
    free(hub);
}
