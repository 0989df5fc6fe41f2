/* What every artifact of a process uses: the loop, the node's addresses, and the disk threads.
 * Part of the hub, and owned by the loop's thread. */
#pragma once

#include "common/session/endpoint.h"

#define GW_DISK_LANE_LIMIT 8

typedef struct gw_artifact_context {
    gw_loop *loop;
    gw_node_options node;
    gw_address_text address; /* of the Peer service; empty if there is none */
    uint64_t progress;

    gw_lane *lanes[GW_DISK_LANE_LIMIT];
    gw_lane *read_lane; /* so that serving a piece never waits for a slow write */
    gw_task first_tasks[GW_DISK_LANE_LIMIT];
    uint32_t lane_count, next_lane;
} gw_artifact_context;

/* Stop the context even after a failure. */
gw_status gw_artifact_context_start(gw_artifact_context *context, gw_loop *loop,
                                    const gw_node_options *node, gw_error *error);
void gw_artifact_context_stop(gw_artifact_context *context);

void gw_artifact_context_advertise(gw_artifact_context *context, const gw_address *address);
void gw_artifact_context_note_progress(gw_artifact_context *context);

/* Returns each of `lanes` in turn. */
gw_lane *gw_artifact_context_next_lane(gw_artifact_context *context);
