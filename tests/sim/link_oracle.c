/* A worker's end of a stream counts the bytes that it has sent, and the server's end those that its
 * receipts have acknowledged. */
#include "tests/sim/link_oracle.h"

#include "tests/sim/oracle.h"

enum {
    FIRST_WINDOW_CHUNKS = 3, /* before any receipt, for each server that its shard could fill */
    MOST_SHARD_WEIGHT = 4
};

/* A summing worker, which alone counts a contribution's slots, has half as much again. */
static uint64_t first_window_bytes(const sim_worker *worker, const Gw__Contribution *header) {
    return FIRST_WINDOW_CHUNKS * GW_MIN(worker->plan_servers, (size_t)MOST_SHARD_WEIGHT) *
           worker->plan_chunk_bytes * (header->slot_count ? 3 : 2) / 2;
}

void sim_link_oracle_contribution(gw_stream *from, const Gw__Contribution *header,
                                  size_t payload_bytes) {
    const sim_worker *worker = sim_as_worker(from->owner);
    sim_counts[SIM_SAW_RECEIPT_WANTED] += header->wants_receipt != 0;
    sim_counts[SIM_SAW_PING] += header->ping && !header->is_greeting;
    sim_counts[SIM_SAW_PARTIAL_SUM] += header->slot_count > 1;
    sim_counts[SIM_SAW_NEIGHBOUR] += header->is_greeting && sim_as_worker(from->far->owner);
    /* The window is open until it is full, so one more chunk may go. */
    SIM_REQUIRE(from->far->counted_bytes > 0 || payload_bytes == 0 ||
                    from->counted_bytes <= first_window_bytes(worker, header),
                "%s overruns its send window: %" PRIu64 " bytes have gone to %s without a receipt",
                from->owner->name, from->counted_bytes, from->far->owner->name);
    from->counted_bytes += payload_bytes;
}

void sim_link_oracle_result(gw_stream *from, const Gw__Result *result) {
    SIM_REQUIRE(result->added_bytes >= from->counted_bytes &&
                    result->added_bytes <= from->far->counted_bytes,
                "%s gives a wrong receipt: for %" PRIu64 " bytes, after one for %" PRIu64
                ", of the %" PRIu64 " that were sent",
                from->owner->name, result->added_bytes, from->counted_bytes,
                from->far->counted_bytes);
    from->counted_bytes = result->added_bytes;
}

/* Every result is a receipt, so a worker that has them all is owed none. */
void sim_link_oracle_reported(const sim_worker *worker) {
    for (const gw_stream *link = worker->node.process.streams; link; link = link->next)
        SIM_REQUIRE(link->is_closed || !link->is_client ||
                        link->counted_bytes == link->far->counted_bytes,
                    "%s has all results, and no receipt for some bytes that it sent to %s",
                    link->owner->name, link->far->owner->name);
}
