/* Adds a shard's contributions on summing threads, in memory that it reuses. Owned by the loop's
 * thread.
 *
 * One pass over all of a chunk's contributions is much faster than a pass for each. So while there
 * is room, a contribution whose turn has come is deferred until a later one of its chunk is added.
 */
#pragma once

#include "common/rpc/message.h"
#include "common/sum/chunk_sum.h"

typedef struct gw_adder gw_adder;

/* A chunk's mean or partial sum, from its first contribution until its output has left. */
typedef struct gw_sum {
    gw_chunk_sum arithmetic;
    gw_contribution last; /* without its payload; set when the sum is whole */
    int64_t began_us;
    struct gw_sum *next; /* its holder's to use */

    /* The rest is the adder's. */
    gw_adder *adder;
    gw_contribution *first_deferred, *last_deferred;
    gw_loan loan;
    int64_t lent_us;
} gw_sum;

/* A contribution, from its arrival until it has been added. */
typedef struct gw_addition {
    gw_contribution contribution; /* first, so that the shard's lists lead back here */
    gw_message *message;          /* one of these two holds the payload */
    gw_loan *loan;
    bool wants_receipt;
    double seconds; /* its share of the pass that added it */
    gw_contribution
        *pass; /* the first of the list that ends with this one, unless it is deferred */
    gw_sum *sum;
    gw_task task;
    gw_adder *adder;
} gw_addition;

/* None of these is called once the adder is closed. */
typedef struct gw_adder_events {
    /* It has been added or deferred. `has_made_room` is as gw_shard_added returns it. */
    void (*counted)(void *context, const gw_addition *addition, bool has_made_room);
    /* If the contribution is the last, this takes ownership of `addition->sum`. */
    void (*added)(void *context, const gw_addition *addition);
    /* The adder's memory is about to grow to that size. Failing refuses it. May be NULL. */
    gw_status (*growing)(void *context, uint64_t bytes, gw_error *error);
    void *context;
} gw_adder_events;

/* With no lanes, sums are done on the loop's thread. */
typedef struct gw_summing_threads {
    gw_loop *loop;
    gw_lane *const *lanes;
    uint32_t lane_count;
} gw_summing_threads;

gw_status gw_adder_create(const Gw__Plan *plan, gw_shard_scope scope, gw_summing_threads threads,
                          gw_adder_events events, gw_adder **adder, gw_error *error);

/* The adder frees itself when its sums are back from the threads and the network. Takes NULL. */
void gw_adder_close(gw_adder *adder);

const gw_shard *gw_adder_shard(const gw_adder *adder);

/* The memory that one step's sums can need, and that one step's outputs keep until they have left.
 */
uint64_t gw_adder_step_bytes(const gw_adder *adder);
uint64_t gw_adder_output_bytes(const gw_adder *adder);

/* The most that contributions which are early or deferred can take. */
uint64_t gw_adder_held_bytes(const gw_adder *adder);

/* Copies `*addition`, of which only the first four fields count, and takes ownership of its message
 * or ends its loan, even on failure. After a lack of memory, every later offer fails too. */
gw_status gw_adder_offer(gw_adder *adder, const gw_addition *addition, gw_error *error);

/* Begins a loan of a whole sum's output. The sum goes back to its adder when that loan ends. */
gw_loan *gw_sum_lend(gw_sum *sum);
