/* What a process's artifacts share: threads for the disk, a budget of buffers, and the Peer
 * service. Owned by the loop's thread. */
#pragma once

#include "common/session/endpoint.h"

typedef struct gw_hub gw_hub;

/* `node` says where the coordinator is. */
gw_status gw_hub_create(gw_loop *loop, const gw_node_options *node, gw_hub **hub, gw_error *error);

/* A worker has one port, so its hub also takes the Exchange calls of its host's other workers. Call
 * this before gw_hub_listen. */
void gw_hub_serve_exchange(gw_hub *hub, void (*called)(void *context, gw_stream *stream),
                           void *context);

/* Serves peers. Call it before the loop starts. Only a hub that listens can share an artifact. */
gw_status gw_hub_listen(gw_hub *hub, gw_endpoint *endpoint, gw_error *error);
gw_listener *gw_hub_listener(const gw_hub *hub);

/* The node has moved. Every shared artifact is offered at that address from now on. */
void gw_hub_advertise(gw_hub *hub, const gw_address *address);

/* A counter that rises whenever any artifact makes progress. */
uint64_t gw_hub_progress(const gw_hub *hub);

/* Close every artifact, stop the hub, destroy the loop, and destroy the hub. Both take NULL. */
void gw_hub_stop(gw_hub *hub);
void gw_hub_destroy(gw_hub *hub);

/* The hub's parts, for the files of this directory. */
struct gw_artifact_context *gw_hub_context(gw_hub *hub);
struct gw_send_pool *gw_hub_send_pool(gw_hub *hub);
