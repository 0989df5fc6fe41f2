#include "common/artifact/context.h"

#include "common/base/numbers.h"

/* A lane waits for each write, and a disk needs several writes at once. */
#define LEAST_LANES 2U

/* A lane that is given a piece must not take the core from the network's thread, which is about to
 * sleep anyway. */
static void yield_to_network(void *unused) {
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
}

gw_status gw_artifact_context_start(gw_artifact_context *context, gw_loop *loop,
                                    const gw_node_options *node, gw_error *error) {
    *context = (gw_artifact_context){loop, .node = *node};
    uint32_t lanes = GW_CLAMP(gw_usable_cores(), LEAST_LANES, GW_DISK_LANE_LIMIT);
    for (uint32_t i = 0; i < lanes; i++) {
        GW_TRY(gw_lane_create("gw-disk", &context->lanes[i], error));
        context->lane_count++;
        context->first_tasks[i].run = yield_to_network;
        gw_lane_post(context->lanes[i], &context->first_tasks[i]);
    }
    return gw_lane_create("gw-serve", &context->read_lane, error);
}

void gw_artifact_context_stop(gw_artifact_context *context) {
    for (uint32_t i = 0; i < context->lane_count; i++)
        gw_lane_destroy(context->lanes[i]);
    gw_lane_destroy(context->read_lane);
}

void gw_artifact_context_advertise(gw_artifact_context *context, const gw_address *address) {
    context->address = gw_address_format(address);
}

void gw_artifact_context_note_progress(gw_artifact_context *context) {
    context->progress++;
}

gw_lane *gw_artifact_context_next_lane(gw_artifact_context *context) {
    return context->lanes[context->next_lane++ % context->lane_count];
}
