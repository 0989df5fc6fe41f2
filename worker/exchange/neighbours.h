/* The Exchange streams that other workers of this host have opened to this one. A neighbour may
 * adopt a plan first, so its stream waits here until this worker has that plan too. Owned by the
 * loop's thread. */
#pragma once

#include "common/sum/collector.h"

/* Starts as zeros, apart from `threads`. */
typedef struct gw_neighbours {
    uint32_t threads; /* for the network */
    struct gw_waiting_neighbour *waiting;
    uint32_t waiting_count;
    uint64_t job_id, generation; /* of the last plan that was adopted */
    gw_collector *collector;     /* of that plan, while this worker sums under it; or NULL */
    int64_t since_keepalive_ms;
} gw_neighbours;

/* Takes ownership of the stream. */
void gw_neighbours_called(gw_neighbours *neighbours, gw_stream *stream);

/* `collector` may be NULL. Set the field to NULL when it is closed. */
void gw_neighbours_adopt(gw_neighbours *neighbours, const Gw__Plan *plan, gw_collector *collector);

/* Shows all neighbours, waiting or not, that their links are alive. */
void gw_neighbours_tick(gw_neighbours *neighbours, int64_t elapsed_ms, int64_t lease_ms);

/* Ends the streams that wait. */
void gw_neighbours_close(gw_neighbours *neighbours);
