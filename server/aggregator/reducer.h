/* One plan's shard on a server: it reserves the memory, has a collector add the workers'
 * contributions, and sends the means to workers and followers. Owned by the loop's thread. */
#pragma once

#include "server/aggregator/resources.h"

typedef struct gw_reducer gw_reducer;

/* Reserves all the memory that the plan can need, or says how much that is. */
gw_status gw_reducer_create(gw_server_resources *resources, const Gw__Plan *plan, uint32_t server,
                            gw_reducer **reducer, gw_error *error);

/* Ends the streams. Takes NULL. */
void gw_reducer_close(gw_reducer *reducer);

/* Takes ownership of a worker's or a follower's stream, and of the first message that came on it.
 */
void gw_reducer_admit(gw_reducer *reducer, const Gw__Contribution *header, gw_stream *stream,
                      gw_message *first);

/* Whether a worker of its plan has not opened its stream yet. */
bool gw_reducer_expects_workers(const gw_reducer *reducer);

/* Returns each reading of the server's link once, and otherwise NULL. It points into the reducer.
 */
Gw__LinkReading *gw_reducer_take_link_reading(gw_reducer *reducer);

/* Shows the workers that their links are alive. */
void gw_reducer_send_keepalives(gw_reducer *reducer);
