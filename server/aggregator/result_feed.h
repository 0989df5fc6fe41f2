/* Copies of a shard's results for one follower, which is a newcomer that has no slots yet. It must
 * never hold the job up, so it is cut off if it falls behind. Owned by the loop's thread. */
#pragma once

#include "server/aggregator/resources.h"

typedef struct gw_result_feed gw_result_feed;

/* `step_bytes` is the size of the shard's results in one step. */
gw_status gw_result_feed_create(gw_server_resources *resources, uint64_t process_id,
                                uint64_t step_bytes, gw_result_feed **feed, gw_error *error);

/* Takes ownership of the stream and returns true, if it is the first from the feed's follower. */
bool gw_result_feed_admit(gw_result_feed *feed, uint64_t process_id, gw_stream *stream);

/* Results wait for a follower that has not called yet. */
void gw_result_feed_send(gw_result_feed *feed, const Gw__Result *result, gw_piece payload);

/* What is queued still leaves, and the feed then frees itself. Takes NULL. */
void gw_result_feed_close(gw_result_feed *feed);
