#include "worker/exchange/host_sum.h"

#include "common/base/memory.h"

typedef struct sum_queue {
    gw_sum *first, *last;
} sum_queue;

/* A stream carries one run of slots whole before the next, so that it never holds up another host's
 * slots between them. The subtrees of one run share a queue: a program may wait for one average
 * before it pushes the next tensor. */
typedef struct server_turn {
    uint32_t run, chunk_count;
    uint64_t sums_taken;
} server_turn;

/* A result for the neighbours. It arrived in pieces, and a loan must be one. */
typedef struct result_copy {
    gw_host_sum *owner;
    gw_loan loan;
    struct result_copy *next_spare;
    uint8_t bytes[];
} result_copy;

struct gw_host_sum {
    gw_collector *collector; /* NULL once it is closed */
    const gw_layout *layout;
    gw_loop *loop;
    gw_task *ready;
    uint64_t process_id;
    uint32_t own_worker;

    uint32_t *run_at;       /* by the slot that begins a subtree */
    uint32_t *run_subtrees; /* [run] */
    uint32_t run_count;
    sum_queue *queues;  /* [server][run] */
    server_turn *turns; /* [server] */

    result_copy *spare_copies;
    uint32_t copies_out;
};

bool gw_plan_has_summer(const Gw__Plan *plan, uint64_t process_id) {
    uint32_t slots = 0;
    for (size_t slot = 0; slot < plan->n_slot_summers; slot++)
        slots += plan->slot_summers[slot] == process_id;
    return slots > 1;
}

static sum_queue *queue_of(const gw_host_sum *host, uint32_t server, uint32_t run) {
    return &host->queues[(size_t)server * host->run_count + run];
}

static void added(void *context, const gw_addition *addition) {
    gw_host_sum *host = context;
    const gw_contribution *last = &addition->contribution;
    if (!last->last)
        return;
    sum_queue *queue = queue_of(host, host->layout->chunks[last->chunk].server,
                                host->run_at[last->sum_slots.first]);
    addition->sum->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = addition->sum;
    queue->last = addition->sum;
    gw_loop_post(host->loop, host->ready);
}

static gw_status prepare_queues(gw_host_sum *host, const Gw__Plan *plan, gw_error *error) {
    const uint64_t *summers = plan->slot_summers;
    uint32_t slots = (uint32_t)plan->n_slot_summers, runs = 0;
    GW_TRY(GW_NEW(host->run_at, slots, error));
    GW_TRY(GW_NEW(host->run_subtrees, slots, error));
    for (uint32_t first = 0; first < slots; first += gw_subtree_of(summers, first, slots)) {
        if (summers[first] != host->process_id)
            continue;
        runs += first == 0 || summers[first - 1] != host->process_id;
        host->run_at[first] = runs - 1;
        host->run_subtrees[runs - 1]++;
    }
    GW_TRY(GW_NEW(host->queues, (size_t)host->layout->server_count * runs, error));
    host->run_count = runs;
    GW_TRY(GW_NEW(host->turns, host->layout->server_count, error));
    for (uint32_t i = 0; i < host->layout->chunk_count; i++)
        host->turns[host->layout->chunks[i].server].chunk_count++;
    return GW_OK;
}

gw_status gw_host_sum_create(const Gw__Plan *plan, uint64_t process_id, gw_summing_threads threads,
                             gw_task *ready, gw_host_sum **out, gw_error *error) {
    gw_host_sum *host;
    GW_TRY(GW_NEW(host, 1, error));
    *host = (gw_host_sum){.loop = threads.loop, .ready = ready, .process_id = process_id};
    if (gw_collector_create(plan, (gw_shard_scope){.summer = process_id}, threads,
                            (gw_collector_events){added, .context = host}, &host->collector, error))
        goto fail;
    const gw_shard *shard = gw_adder_shard(gw_collector_adder(host->collector));
    host->layout = gw_shard_layout(shard);
    if (!gw_shard_find_worker(shard, process_id, &host->own_worker)) {
        gw_error_set(error, GW_INVALID, "the plan has this worker sum no slot of its own");
        goto fail;
    }
    if (prepare_queues(host, plan, error))
        goto fail;
    *out = host;
    return GW_OK;
fail:
    gw_host_sum_close(host);
    return gw_error_status(error);
}

static void free_if_unused(gw_host_sum *host) {
    if (host->collector || host->copies_out > 0)
        return;
    for (result_copy *spare; (spare = host->spare_copies); free(spare))
        host->spare_copies = spare->next_spare;
    free(host->run_at);
    free(host->run_subtrees);
    free(host->queues);
    free(host->turns);
    free(host);
}

static gw_sum *pop(sum_queue *queue) {
    gw_sum *sum = queue->first;
    if (sum)
        queue->first = sum->next;
    return sum;
}

void gw_host_sum_close(gw_host_sum *host) {
    if (!host)
        return;
    for (uint32_t run = 0; run < host->run_count; run++)
        for (uint32_t server = 0; server < host->layout->server_count; server++)
            for (gw_sum *unsent; (unsent = pop(queue_of(host, server, run)));)
                gw_loan_end(gw_sum_lend(unsent));
    GW_DROP(host->collector, gw_collector_close);
    free_if_unused(host);
}

gw_collector *gw_host_sum_collector(const gw_host_sum *host) {
    return host->collector;
}

gw_status gw_host_sum_add_own(gw_host_sum *host, const Gw__Contribution *header, gw_loan *payload,
                              gw_error *error) {
    gw_addition own = {gw_contribution_of(header, gw_reader_of(&payload->memory), host->own_worker),
                       .loan = payload};
    return gw_adder_offer(gw_collector_adder(host->collector), &own, error);
}

gw_loan *gw_host_sum_take(gw_host_sum *host, uint32_t server, Gw__Contribution *header) {
    server_turn *turn = &host->turns[server];
    gw_sum *sum = pop(queue_of(host, server, turn->run));
    if (!sum)
        return NULL;
    if (++turn->sums_taken == (uint64_t)turn->chunk_count * host->run_subtrees[turn->run])
        *turn = (server_turn){(turn->run + 1) % host->run_count, turn->chunk_count};
    const gw_contribution *last = &sum->last;
    gw__contribution__init(header);
    header->job_id = last->job_id;
    header->generation = last->generation;
    header->step = last->step;
    header->chunk = last->chunk;
    header->codec = (Gw__Codec)last->codec;
    header->process_id = host->process_id;
    header->slot = last->sum_slots.first;
    header->slot_count = last->sum_slots.count;
    header->weight = last->total_weight;
    header->is_weighted = last->is_weighted;
    header->non_finite = sum->arithmetic.is_finite ? NULL : &sum->arithmetic.origin;
    return gw_sum_lend(sum);
}

static void copy_returned(void *context) {
    result_copy *copy = context;
    gw_host_sum *host = copy->owner;
    copy->next_spare = host->spare_copies;
    host->spare_copies = copy;
    host->copies_out--;
    free_if_unused(host);
}

gw_status gw_host_sum_pass_on(gw_host_sum *host, const Gw__Result *result, gw_reader payload,
                              gw_error *error) {
    if (gw_shard_measure(gw_adder_shard(gw_collector_adder(host->collector))).workers == 1)
        return GW_OK;
    result_copy *copy = host->spare_copies;
    if (copy)
        host->spare_copies = copy->next_spare;
    else if (!(copy = gw_allocate_aligned(sizeof *copy + host->layout->most_chunk_bytes, error)))
        return GW_EXHAUSTED;
    *copy = (result_copy){host, .loan.returned = {copy_returned, copy}};
    host->copies_out++;
    gw_loan_begin(&copy->loan, host->loop, (gw_piece){copy->bytes, payload.remaining});
    gw_reader_take(&payload, copy->bytes, payload.remaining);
    gw_collector_send_result(host->collector, result, &copy->loan);
    gw_loan_end(&copy->loan);
    return GW_OK;
}
