/* Drives the real shards and sums, as server/aggregator/aggregator.c and tenant.c do. */
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "server/aggregator/chunk_sum.h"
#include "tests/sim/node.h"
#include "tests/sim/oracle.h"

enum {
    PULSES_IN_A_LEASE = 10
};

typedef struct delivery {
    gw_contribution contribution; /* first, so that the shard's lists lead back here */
    gw_piece piece;
    uint8_t bytes[];
} delivery;

typedef struct open_sum {
    gw_chunk_sum sum;
    uint32_t added; /* slots, counted apart from the shard */
} open_sum;

typedef struct inlet {
    struct tenant *tenant;
    sim_end *stream;
} inlet;

typedef struct tenant {
    gw_shard *shard; /* NULL while the place is free */
    uint64_t job_id, generation, seed;
    uint32_t slots;
    inlet *inlets;  /* by worker, so with gaps */
    open_sum *sums; /* by chunk */
} tenant;

/* A job of ranks may be founded anew while its last plan is still here. */
typedef struct server {
    sim_node node;
    char address[32];
    double weight;
    tenant tenants[2 * SIM_JOB_LIMIT];
    int64_t since_pulse_ms;
} server;

#define EACH_TENANT(host, each)                                                                    \
    for (tenant *each = (host)->tenants; each < (host)->tenants + GW_COUNT((host)->tenants); each++)

/* A `job_id` of 0 finds a free place. */
static tenant *find_tenant(server *host, uint64_t job_id) {
    EACH_TENANT (host, each)
        if (each->job_id == job_id)
            return each;
    return NULL;
}

static void free_tenant(tenant *ended) {
    if (!ended->shard)
        return;
    for (gw_contribution *early = gw_shard_abandon(ended->shard), *next; early; early = next) {
        next = early->next;
        free(early);
    }
    for (uint32_t chunk = 0; chunk < gw_shard_layout(ended->shard)->chunk_count; chunk++)
        free(ended->sums[chunk].sum.values);
    gw_shard_destroy(ended->shard);
    free(ended->inlets);
    free(ended->sums);
    *ended = (tenant){0};
}

static void end_tenancy(tenant *ended) {
    if (!ended)
        return;
    for (uint32_t i = 0; i < ended->slots; i++)
        sim_abort(ended->inlets[i].stream);
    free_tenant(ended);
}

static void take_plan(server *host, const Gw__Plan *plan) {
    end_tenancy(find_tenant(host, plan->job_id));
    if (host->node.will_fail && plan->step > 1) {
        host->node.will_fail = false;
        sim_node_send_failure(&host->node, plan->job_id, &(gw_error){GW_EXHAUSTED, "no memory"});
        return;
    }
    uint32_t self = 0;
    while (self < plan->n_servers && plan->servers[self]->process_id != host->node.process.id)
        self++;
    tenant *added = find_tenant(host, 0);
    SIM_REQUIRE(added, "%s was never released from a job that has ended", host->node.process.name);
    *added =
        (tenant){NULL, plan->job_id, plan->generation, plan->seed, (uint32_t)plan->n_slot_workers};
    SIM_MUST(gw_shard_create(plan, self, scenario.hold_bytes, &added->shard, &error));
    SIM_MUST(GW_NEW(added->inlets, added->slots, &error));
    SIM_MUST(GW_NEW(added->sums, plan->n_chunk_values, &error));
    sim_oracle_plan_accepted(&host->node.process, plan);

    Gw__PlanAccepted accepted = GW__PLAN_ACCEPTED__INIT;
    accepted.job_id = plan->job_id;
    accepted.generation = plan->generation;
    sim_node_send(&host->node, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
}

static void broadcast(const tenant *from, const Gw__Result *result) {
    for (uint32_t i = 0; i < from->slots; i++)
        if (from->inlets[i].stream)
            sim_send(from->inlets[i].stream, &result->base, false);
}

static void regulate(const tenant *owner, uint32_t worker) {
    if (owner->inlets[worker].stream)
        sim_pause(owner->inlets[worker].stream, !gw_shard_has_room_for(owner->shard, worker));
}

static void send_result(const tenant *owner, const gw_contribution *last, gw_chunk_sum *sum) {
    const gw_chunk *chunk = &gw_shard_layout(owner->shard)->chunks[last->chunk];
    Gw__Result result = GW__RESULT__INIT;
    result.job_id = owner->job_id;
    result.generation = owner->generation;
    result.step = last->step;
    result.chunk = last->chunk;
    result.codec = (Gw__Codec)chunk->result_coding.codec;
    result.non_finite = sum->is_finite ? NULL : &sum->origin;
    result.payload = (ProtobufCBinaryData){chunk->result_bytes, sum->result};
    broadcast(owner, &result);
}

static void add(tenant *owner, gw_contribution *due) {
    const gw_layout *layout = gw_shard_layout(owner->shard);
    const gw_chunk *chunk = &layout->chunks[due->chunk];
    open_sum *open = &owner->sums[due->chunk];
    SIM_REQUIRE(due->slot == open->added++ && due->last == (open->added == owner->slots),
                "a sum did not take every slot exactly once, in order");
    open->added %= owner->slots;
    if (!open->sum.values) {
        SIM_MUST(
            GW_NEW(open->sum.values, chunk->values + chunk->result_bytes / sizeof(float), &error));
        open->sum.result =
            (uint8_t *)(open->sum.values + (layout->codec == GW_CODEC_NONE ? 0 : chunk->values));
    }
    gw_chunk_sum_add(&open->sum, layout, owner->seed, due);
    if (due->last)
        send_result(owner, due, &open->sum);
    if (gw_shard_added(owner->shard, due))
        for (uint32_t worker = 0; worker < owner->slots; worker++)
            regulate(owner, worker);
    else
        regulate(owner, due->worker);
    free(due);
}

/* Every worker here is honest, so none may be refused. */
static void take(const inlet *from, const Gw__Contribution *header) {
    tenant *owner = from->tenant;
    uint32_t worker = (uint32_t)(from - owner->inlets);
    delivery *arrived = malloc(sizeof *arrived + header->payload.len);
    SIM_REQUIRE(arrived, "out of memory");
    memcpy(arrived->bytes, header->payload.data, header->payload.len);
    arrived->piece = (gw_piece){arrived->bytes, header->payload.len};
    arrived->contribution = (gw_contribution){.job_id = header->job_id,
                                              .generation = header->generation,
                                              .step = header->step,
                                              .weight = header->weight,
                                              .chunk = header->chunk,
                                              .slot = header->slot,
                                              .worker = worker,
                                              .codec = (gw_codec)header->codec,
                                              .payload = gw_reader_of(&arrived->piece)};
    gw_offer_outcome outcome;
    SIM_MUST(gw_shard_offer(owner->shard, &arrived->contribution, &outcome, &error));
    if (outcome.ignored)
        free(arrived);
    for (gw_contribution *due = outcome.due, *next; due; due = next) {
        next = due->next;
        add(owner, due);
    }
    regulate(owner, worker);
}

static void worker_spoke(sim_end *end, const void *message) {
    const Gw__Contribution *header = message;
    if (end->context) {
        take(end->context, header);
        return;
    }
    tenant *owner = find_tenant((server *)end->owner, header->job_id);
    uint32_t worker;
    if (!owner || owner->generation != header->generation) {
        sim_close(end, GW_INVALID);
        return;
    }
    SIM_REQUIRE(gw_shard_find_worker(owner->shard, header->process_id, &worker) &&
                    !owner->inlets[worker].tenant,
                "%s is not in the plan, or has opened its stream before", end->far->owner->name);
    owner->inlets[worker] = (inlet){owner, end};
    end->context = &owner->inlets[worker];
}

static void worker_gone(sim_end *end, const gw_error *why) {
    if (end->context)
        ((inlet *)end->context)->stream = NULL;
}

static void fill_registration(void *node, Gw__Register *registration) {
    server *host = node;
    registration->role = GW__ROLE__ROLE_SERVER;
    registration->address = host->address;
    registration->weight = host->weight;
}

static void coordinator_said(void *node, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN)
        take_plan(node, message->plan);
    else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        end_tenancy(find_tenant(node, message->release->job_id));
}

static void pulse(void *node, int64_t elapsed_ms, Gw__Heartbeat *heartbeat) {
    server *host = node;
    host->since_pulse_ms += elapsed_ms;
    if (host->since_pulse_ms < host->node.lease_ms / PULSES_IN_A_LEASE)
        return;
    host->since_pulse_ms = 0;
    EACH_TENANT (host, each)
        broadcast(each, &(Gw__Result)GW__RESULT__INIT);
}

static void end_all_tenancies(void *node) {
    EACH_TENANT ((server *)node, each)
        end_tenancy(each);
}

static void release(void *process) {
    EACH_TENANT ((server *)process, each)
        free_tenant(each);
}

void sim_server_start(void) {
    static const sim_handler callers = {&gw__contribution__descriptor, worker_spoke, worker_gone};
    static const sim_conduct conduct = {fill_registration, NULL, coordinator_said, pulse,
                                        end_all_tenancies};
    server *host = sim_process_new(SIM_SERVER, sizeof *host, release);
    host->node.process.callers = &callers;
    host->weight = scenario.servers <= 3 && sim_one_in(4) ? 3 : 1;
    gw_format(host->address, sizeof host->address, "%s:1", host->node.process.name);
    sim_node_start(&host->node, &conduct);
}
