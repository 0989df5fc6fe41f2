#include "common/sum/adder.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/trace.h"

/* For contributions that come early. It is small, so that workers keep pace and sums stay in cache,
 * and each stream's window absorbs jitter too. */
#define HOLD_BYTES GW_MIB

#define MOST_DEFERRED_BYTES (8 * GW_MIB)

/* Blocks of one size, reused last in, first out: while workers keep pace, the same few stay in
 * cache. A spare block begins with the address of the next. */
typedef struct block_list {
    size_t block_bytes;
    void *first_spare;
} block_list;

struct gw_adder {
    gw_shard *shard;
    const gw_layout *layout;
    gw_summing_threads threads;
    gw_adder_events events;
    uint64_t seed;
    bool is_partial;
    gw_sum **open_sums; /* by chunk */

    block_list levels, outputs; /* a job without a codec needs no outputs, and their size is 0 */
    block_list sums, additions;
    uint64_t bytes; /* of the levels and the outputs */
    uint64_t deferred_bytes, most_deferred_bytes;
    gw_error fault;

    uint32_t in_flight; /* additions on the lanes, and whole sums */
    bool is_closed;
};

static void keep_block(block_list *list, void *block) {
    if (!block)
        return;
    *(void **)block = list->first_spare;
    list->first_spare = block;
}

static void *take_block(gw_adder *adder, block_list *list, gw_error *error) {
    void *block = list->first_spare;
    if (block) {
        list->first_spare = *(void **)block;
        return block;
    }
    if (list == &adder->levels || list == &adder->outputs) {
        adder->bytes += list->block_bytes;
        if (adder->events.growing &&
            adder->events.growing(adder->events.context, adder->bytes, error) != GW_OK)
            return NULL;
    }
    return gw_allocate_aligned(list->block_bytes, error);
}

static void free_blocks(block_list *list) {
    for (void *block; (block = list->first_spare); free(block))
        list->first_spare = *(void **)block;
}

static void keep_levels(gw_adder *adder, gw_sum *sum, uint32_t from) {
    for (uint32_t level = from; level < GW_TREE_LEVEL_LIMIT; level++) {
        keep_block(&adder->levels, sum->arithmetic.levels[level]);
        sum->arithmetic.levels[level] = NULL;
    }
}

static void keep_sum(gw_adder *adder, gw_sum *sum) {
    keep_levels(adder, sum, 0);
    if (adder->outputs.block_bytes > 0)
        keep_block(&adder->outputs, sum->arithmetic.output);
    keep_block(&adder->sums, sum);
}

static void release_payload(const gw_addition *done) {
    if (done->loan)
        gw_loan_end(done->loan);
    else
        gw_message_release(done->message);
}

static void keep_addition(gw_adder *adder, gw_addition *done) {
    release_payload(done);
    keep_block(&adder->additions, done);
}

static void keep_additions(gw_adder *adder, gw_contribution *list) {
    for (gw_contribution *next; list; list = next) {
        next = list->next;
        keep_addition(adder, (gw_addition *)list);
    }
}

static void destroy_if_unused(gw_adder *adder) {
    if (!adder->is_closed || adder->in_flight > 0)
        return;
    for (uint32_t chunk = 0; adder->open_sums && chunk < adder->layout->chunk_count; chunk++)
        if (adder->open_sums[chunk])
            keep_sum(adder, adder->open_sums[chunk]);
    free_blocks(&adder->levels);
    free_blocks(&adder->outputs);
    free_blocks(&adder->sums);
    free_blocks(&adder->additions);
    gw_shard_destroy(adder->shard);
    free(adder->open_sums);
    free(adder);
}

gw_status gw_adder_create(const Gw__Plan *plan, gw_shard_scope scope, gw_summing_threads threads,
                          gw_adder_events events, gw_adder **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_adder *adder = *out;
    *adder = (gw_adder){.threads = threads,
                        .events = events,
                        .seed = plan->seed,
                        .is_partial = scope.summer != 0,
                        .sums = {sizeof(gw_sum)},
                        .additions = {sizeof(gw_addition)}};
    if (gw_shard_create(plan, scope, HOLD_BYTES, &adder->shard, error) ||
        GW_NEW(adder->open_sums, plan->n_chunk_values, error)) {
        GW_DROP(*out, gw_adder_close);
        return gw_error_status(error);
    }
    adder->layout = gw_shard_layout(adder->shard);
    gw_shard_size size = gw_shard_measure(adder->shard);
    adder->levels.block_bytes = GW_ROUND_UP(size.most_values * sizeof(float), 64);
    adder->most_deferred_bytes =
        GW_MIN(size.chunks * adder->levels.block_bytes, MOST_DEFERRED_BYTES);
    if (adder->layout->codec != GW_CODEC_NONE)
        adder->outputs.block_bytes = GW_ROUND_UP(
            GW_MAX(adder->is_partial ? size.most_sum_bytes : 0, adder->layout->most_chunk_bytes),
            64);
    return GW_OK;
}

void gw_adder_close(gw_adder *adder) {
    if (!adder)
        return;
    keep_additions(adder, adder->shard ? gw_shard_abandon(adder->shard) : NULL);
    for (uint32_t chunk = 0; adder->open_sums && chunk < adder->layout->chunk_count; chunk++)
        if (adder->open_sums[chunk])
            keep_additions(adder, adder->open_sums[chunk]->first_deferred);
    adder->is_closed = true;
    destroy_if_unused(adder);
}

const gw_shard *gw_adder_shard(const gw_adder *adder) {
    return adder->shard;
}

uint64_t gw_adder_step_bytes(const gw_adder *adder) {
    gw_shard_size size = gw_shard_measure(adder->shard);
    return size.chunks * (size.levels * adder->levels.block_bytes + adder->outputs.block_bytes);
}

uint64_t gw_adder_output_bytes(const gw_adder *adder) {
    const block_list *kept = adder->outputs.block_bytes ? &adder->outputs : &adder->levels;
    return gw_shard_measure(adder->shard).chunks * kept->block_bytes;
}

uint64_t gw_adder_held_bytes(const gw_adder *adder) {
    return gw_shard_measure(adder->shard).most_early_bytes + adder->most_deferred_bytes;
}

static void sum_returned(void *context) {
    gw_sum *sum = context;
    gw_adder *adder = sum->adder;
    GW_TRACE(adder->is_partial ? "send sum" : "send result", sum->lent_us, sum->last.step, "chunk",
             sum->last.chunk, .is_elsewhere = true);
    keep_sum(adder, sum);
    adder->in_flight--;
    destroy_if_unused(adder);
}

gw_loan *gw_sum_lend(gw_sum *sum) {
    sum->lent_us = gw_trace_now_us();
    sum->loan.returned = (gw_task){sum_returned, sum};
    gw_loan_begin(&sum->loan, sum->adder->threads.loop,
                  (gw_piece){sum->arithmetic.output, sum->arithmetic.output_bytes});
    return &sum->loan;
}

static void add(gw_addition *due) {
    int64_t began_us = gw_now_us();
    gw_chunk_sum_add(&due->sum->arithmetic, due->adder->layout, due->adder->seed, due->pass,
                     &due->contribution);
    due->seconds = (double)(gw_now_us() - began_us) / 1e6;
    GW_TRACE("sum", began_us, due->contribution.step, "chunk", due->contribution.chunk);
}

static void count(gw_adder *adder, const gw_addition *addition) {
    bool has_made_room = gw_shard_added(adder->shard, &addition->contribution);
    if (!adder->is_closed)
        adder->events.counted(adder->events.context, addition, has_made_room);
}

static void finish(gw_addition *added) {
    gw_adder *adder = added->adder;
    gw_sum *sum = added->sum;
    if (added->contribution.last && adder->is_closed) {
        keep_sum(adder, sum);
    } else if (added->contribution.last) {
        keep_levels(adder, sum, adder->outputs.block_bytes == 0);
        sum->last = added->contribution;
        adder->in_flight++;
    }
    count(adder, added);
    double members = 0, seconds = added->seconds;
    for (const gw_contribution *each = added->pass; each; each = each->next)
        members++;
    for (gw_contribution *each = added->pass; each && !adder->is_closed; each = each->next) {
        adder->deferred_bytes -= each->next ? each->bytes : 0;
        ((gw_addition *)each)->seconds = seconds / members;
        adder->events.added(adder->events.context, (gw_addition *)each);
    }
    keep_additions(adder, added->pass);
}

static void back_from_lane(void *context) {
    gw_adder *adder = ((gw_addition *)context)->adder;
    finish(context);
    adder->in_flight--;
    destroy_if_unused(adder);
}

static void add_on_lane(void *context) {
    gw_addition *due = context;
    add(due);
    due->task.run = back_from_lane;
    gw_loop_post(due->adder->threads.loop, &due->task);
}

/* Appends the contribution to those that are deferred in its sum. */
static gw_status join_sum(gw_adder *adder, gw_addition *due, gw_error *error) {
    gw_contribution *contribution = &due->contribution;
    gw_sum **open = &adder->open_sums[contribution->chunk];
    if (contribution->first) {
        if (!(*open = take_block(adder, &adder->sums, error)))
            return GW_EXHAUSTED;
        **open =
            (gw_sum){{.is_partial = adder->is_partial}, .began_us = gw_now_us(), .adder = adder};
    }
    gw_sum *sum = due->sum = *open;
    contribution->next = NULL;
    *(sum->first_deferred ? &sum->last_deferred->next : &sum->first_deferred) = contribution;
    sum->last_deferred = contribution;
    return GW_OK;
}

/* Takes the deferred contributions, with all the memory that adding them needs. */
static gw_status prepare_pass(gw_adder *adder, gw_addition *due, gw_error *error) {
    gw_chunk_sum *sum = &due->sum->arithmetic;
    for (const gw_contribution *each = due->sum->first_deferred; each; each = each->next) {
        float **level = &sum->levels[gw_contribution_level(each)];
        if (!*level && !(*level = take_block(adder, &adder->levels, error)))
            return GW_EXHAUSTED;
    }
    if (due->contribution.last) {
        sum->output = adder->outputs.block_bytes ? take_block(adder, &adder->outputs, error)
                                                 : (uint8_t *)sum->levels[0];
        if (!sum->output)
            return GW_EXHAUSTED;
        adder->open_sums[due->contribution.chunk] = NULL;
    }
    due->pass = due->sum->first_deferred;
    due->sum->first_deferred = NULL;
    return GW_OK;
}

/* A summing worker's own chunk is never deferred, since its next slot needs the buffer. */
static bool may_defer(const gw_adder *adder, const gw_addition *due) {
    return !due->contribution.last && !due->loan &&
           adder->deferred_bytes + due->contribution.bytes <= adder->most_deferred_bytes;
}

static void dispatch(gw_adder *adder, gw_addition *due) {
    const gw_summing_threads *threads = &adder->threads;
    if (adder->fault.status != GW_OK || join_sum(adder, due, &adder->fault) != GW_OK) {
        keep_addition(adder, due);
    } else if (may_defer(adder, due)) {
        adder->deferred_bytes += due->contribution.bytes;
        count(adder, due);
    } else if (prepare_pass(adder, due, &adder->fault) != GW_OK) {
        return;
    } else if (threads->lane_count == 0) {
        add(due);
        finish(due);
    } else {
        /* A chunk keeps to one lane, which keeps its order. A server's chunk numbers tend to share
         * a stride, so they are scattered first. */
        uint64_t scattered = (uint32_t)(due->contribution.chunk * 0x9e3779b9U);
        due->task = (gw_task){.run = add_on_lane, .context = due};
        adder->in_flight++;
        gw_lane_post(threads->lanes[scattered * threads->lane_count >> 32], &due->task);
    }
}

gw_status gw_adder_offer(gw_adder *adder, const gw_addition *addition, gw_error *error) {
    gw_addition *arrived = take_block(adder, &adder->additions, error);
    if (!arrived) {
        release_payload(addition);
        return GW_EXHAUSTED;
    }
    *arrived = *addition;
    arrived->adder = adder;
    gw_offer_outcome outcome;
    gw_status status = gw_shard_offer(adder->shard, &arrived->contribution, &outcome, error);
    if (outcome.ignored)
        keep_addition(adder, arrived);
    for (gw_contribution *due = outcome.due, *next; due; due = next) {
        next = due->next;
        dispatch(adder, (gw_addition *)due);
    }
    return adder->fault.status != GW_OK ? (*error = adder->fault).status : status;
}
