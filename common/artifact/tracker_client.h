/* Tells the coordinator's tracker how far this node is with a shared artifact, and follows its
 * plans. While the coordinator is away, the last plan holds. Owned by the loop's thread. */
#pragma once

#include "common/artifact/downloader.h"

/* Starts as zeros, apart from `downloader` and the call's `life`. */
typedef struct gw_tracker_client {
    gw_downloader *downloader;
    gw_coordinator_call call;
    Gw__TransferPlan *plan;  /* the latest, or NULL; for gw_wire_free */
    int64_t connected_ms;    /* when this call brought its first plan */
    unsigned reported;       /* a summary of the last standing that was sent */
    gw_address_text address; /* of this node, when the call was made */
} gw_tracker_client;

void gw_tracker_client_advance(gw_tracker_client *client);

/* May be repeated. */
void gw_tracker_client_leave(gw_tracker_client *client, const gw_error *why);

/* Whether the coordinator has been away for longer than the node's connect timeout. */
bool gw_tracker_client_has_timed_out(const gw_tracker_client *client);

/* Whether other nodes may still need this node's whole copy. */
bool gw_tracker_client_is_needed(const gw_tracker_client *client);
