/* A worker's streams to the servers, and what it does with the coordinator's word. */
#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "tests/sim/oracle.h"
#include "tests/sim/worker.h"

enum {
    PARCELS_PER_LINK = 2,
    SPAN_LIMIT = 256,
    CHUNK_LIMIT_BYTES = 16384
};

typedef struct parcel {
    uint64_t step;
    gw_consignment consignment;
} parcel;

typedef struct sim_link {
    sim_end *stream;
    uint32_t server, out;
    parcel parcels[PARCELS_PER_LINK]; /* the oldest first */
} sim_link;

static void cut_links(sim_worker *worker) {
    for (uint32_t i = 0; i < worker->link_count; i++)
        sim_abort(worker->links[i].stream);
    free(worker->links);
    worker->links = NULL;
    worker->link_count = 0;
}

bool sim_exchange_is_obstructed(const sim_worker *worker) {
    return worker->verdict.status != GW_OK || gw_tenure_is_called_off(&worker->tenure);
}

static void fill_link(sim_worker *worker, sim_link *link) {
    static gw_run runs[SPAN_LIMIT];
    static uint8_t buffer[CHUNK_LIMIT_BYTES];
    gw_participant *participant = &worker->tenure.participant;
    Gw__Contribution header;
    gw_consignment next;
    while (link->stream && link->out < PARCELS_PER_LINK &&
           gw_participant_take(participant, link->server, &next, &header, runs)) {
        const gw_chunk *chunk = &participant->layout.chunks[next.chunk];
        bool is_encoded;
        uint8_t *kept = gw_participant_place_for(participant, next.chunk, &is_encoded);
        header.payload = (ProtobufCBinaryData){chunk->bytes, kept ? kept : buffer};
        if (!is_encoded)
            gw_host_staging.encode(&gw_host_staging, chunk->bucket, chunk->coding, runs,
                                   chunk->span_count, header.payload.data);
        link->parcels[link->out++] = (parcel){header.step, next};
        sim_send(link->stream, &header.base, true);
    }
}

static void report_if_due(sim_worker *worker) {
    Gw__Report report;
    if (!gw_tenure_take_report(&worker->tenure, &report))
        return;
    sim_oracle_reported(worker, &report);
    sim_node_send(&worker->node, GW_FROM_NODE(REPORT, report, &report));
}

/* The other links can only go on once a whole bucket has left. */
static void parcel_returned(sim_end *end) {
    sim_worker *worker = (sim_worker *)end->owner;
    gw_participant *participant = &worker->tenure.participant;
    sim_link *link = end->context;
    parcel returned = link->parcels[0];
    uint32_t in_flight = participant->outbox.in_flight;
    link->parcels[0] = link->parcels[1];
    link->out--;
    worker->progress++;
    gw_vigil_moved(&worker->tenure.vigil);
    if (gw_participant_sent(participant, returned.step, &returned.consignment))
        sim_thread_wake(worker);
    if (participant->outbox.in_flight < in_flight)
        sim_exchange_pump(worker);
    else
        fill_link(worker, link);
}

static void result_arrived(sim_end *end, const void *message) {
    static gw_run runs[SPAN_LIMIT];
    const Gw__Result *result = message;
    sim_worker *worker = (sim_worker *)end->owner;
    gw_participant *participant = &worker->tenure.participant;
    const sim_link *link = end->context;
    bool is_wanted;
    gw_vigil_heard(&worker->tenure.vigil, link->server);
    SIM_MUST(gw_participant_check_result(participant, link->server, result, result->payload.len,
                                         &is_wanted, &error));
    if (!is_wanted)
        return;
    const gw_chunk *chunk = &participant->layout.chunks[result->chunk];
    bool is_known = gw_participant_has_average(participant, result->chunk);
    for (uint32_t i = 0; i < chunk->span_count; i++) {
        const gw_span *span = &chunk->spans[i];
        float *place = worker->gradients[0] + worker->job->model.offsets[span->tensor];
        runs[i] = gw_span_run(span, is_known ? NULL : place + span->offset, 0);
    }
    gw_piece piece = {result->payload.data, result->payload.len};
    gw_reader payload = gw_reader_of(&piece);
    uint64_t digest = gw_digest(payload, result->chunk);
    gw_host_staging.decode(&gw_host_staging, chunk->result_coding, &payload, runs,
                           chunk->span_count);
    worker->progress++;
    gw_vigil_moved(&worker->tenure.vigil);
    if (gw_participant_stored(participant, result, digest)) {
        sim_thread_wake(worker);
        report_if_due(worker);
    }
}

static void link_ended(sim_end *end, const gw_error *why) {
    sim_worker *worker = (sim_worker *)end->owner;
    sim_link *link = end->context;
    link->stream = NULL;
    gw_vigil_ended(&worker->tenure.vigil, link->server, why->message);
    sim_node_beat(&worker->node);
}

static void adopt(sim_worker *worker) {
    static const sim_handler handler = {&gw__result__descriptor, result_arrived, link_ended,
                                        parcel_returned};
    const gw_layout *layout = &worker->tenure.participant.layout;
    uint32_t chunks_before = layout->chunk_count;
    Gw__Plan *plan;
    SIM_MUST(gw_tenure_adopt(&worker->tenure, &gw_host_staging, &plan, &error));
    SIM_REQUIRE(layout->most_chunk_spans <= SPAN_LIMIT &&
                    layout->most_chunk_bytes <= CHUNK_LIMIT_BYTES,
                "a chunk is too large for the simulator");
    sim_sightings[SIM_SAW_CUTS_CHANGE] +=
        layout->chunk_count != chunks_before &&
        worker->tenure.participant.stage != GW_STAGE_BETWEEN_STEPS;
    SIM_MUST(GW_NEW(worker->links, plan->n_servers, &error));
    Gw__Contribution greeting = GW__CONTRIBUTION__INIT;
    greeting.job_id = plan->job_id;
    greeting.generation = plan->generation;
    greeting.process_id = worker->tenure.process_id;
    greeting.is_greeting = true;
    for (uint32_t i = 0; i < plan->n_servers; i++) {
        sim_link *link = &worker->links[worker->link_count++];
        link->server = i;
        link->stream = sim_connect(&worker->node.process,
                                   sim.processes[plan->servers[i]->process_id - 1], &handler, link);
        sim_send(link->stream, &greeting.base, false);
    }
    gw_wire_free(plan);
    sim_thread_wake(worker);
}

void sim_exchange_pump(sim_worker *worker) {
    const gw_tenure *tenure = &worker->tenure;
    if (!tenure->is_plan_live) {
        cut_links(worker);
        if (tenure->next_plan && worker->verdict.status == GW_OK &&
            (tenure->is_fixed || (worker->is_idle && !tenure->is_stepping)))
            adopt(worker);
    }
    for (uint32_t i = 0; i < worker->link_count; i++)
        fill_link(worker, &worker->links[i]);
    report_if_due(worker);
}

void sim_exchange_cut_off(void *context) {
    sim_worker *worker = context;
    if (!worker->job)
        return;
    cut_links(worker);
    gw_tenure_cut_off(&worker->tenure);
    sim_thread_wake(worker);
}

static void accept_verdict(sim_worker *worker, const gw_error *why) {
    if (worker->verdict.status == GW_OK)
        worker->verdict = *why;
    sim_exchange_cut_off(worker);
}

void sim_exchange_told(void *context, const Gw__CoordinatorMessage *message) {
    sim_worker *worker = context;
    gw_error why = {GW_FAILED, "the job has ended"};
    if (!worker->job || worker->verdict.status != GW_OK)
        return;
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE) {
        if (message->release->fault)
            gw_error_from_fault(&why, message->release->fault);
        if (worker->tenure.is_fixed || message->release->job_id == worker->job->id)
            accept_verdict(worker, &why);
        return;
    }
    if (gw_tenure_told(&worker->tenure, message, &why) != GW_OK) {
        sim_oracle_complained(worker, &why);
        sim_node_send_failure(&worker->node, worker->tenure.job_id, &why);
    }
    sim_thread_wake(worker);
    if (!worker->tenure.is_plan_live)
        sim_exchange_pump(worker);
}

void sim_exchange_beat(void *context, int64_t elapsed_ms, Gw__Heartbeat *heartbeat) {
    sim_worker *worker = context;
    if (!worker->job)
        return;
    if (elapsed_ms)
        gw_vigil_tick(&worker->tenure.vigil, elapsed_ms, worker->node.lease_ms);
    heartbeat->progress = worker->progress;
    heartbeat->waiting = worker->is_waiting;
    gw_tenure_fill_heartbeat(&worker->tenure, heartbeat);
}

void sim_exchange_join(void *context) {
    sim_worker *worker = context;
    sim_job *job = worker->job;
    if (!job || worker->verdict.status != GW_OK)
        return;
    Gw__Position position = gw_tenure_position(&worker->tenure);
    Gw__FixedRank rank = GW__FIXED_RANK__INIT;
    rank.job_name = job->name;
    rank.rank = worker->rank;
    rank.world = job->model.slots;
    rank.codec = (Gw__Codec)job->model.codec;
    rank.seed = job->model.seed;
    rank.bucket_bytes = job->bucket_bytes;
    rank.in_flight = job->in_flight;
    rank.timeout_ms = job->timeout_ms;
    Gw__Join join = GW__JOIN__INIT;
    join.manifest = job->model.manifest;
    join.n_manifest = job->model.tensor_count;
    join.position = &position;
    join.job_case = job->id ? GW__JOIN__JOB_ASSIGNED_JOB_ID : GW__JOIN__JOB_FIXED;
    if (job->id) {
        join.assigned_job_id = job->id;
        join.steps = job->model.steps;
    } else {
        join.fixed = &rank;
    }
    sim_node_send(&worker->node, GW_FROM_NODE(JOIN, join, &join));
}

void sim_exchange_open(sim_worker *worker, sim_job *job) {
    worker->job = job;
    worker->verdict.status = GW_OK;
    worker->progress = worker->step = worker->applied_step = 0;
    worker->replica = sim_new(2, sim_replica_bytes(&job->model));
    worker->gradients[0] = worker->replica + 2 * job->model.values;
    worker->gradients[1] = worker->replica + 3 * job->model.values;
    gw_tenure_init(&worker->tenure, job->id, worker->node.process.id);
    sim_exchange_join(worker);
}

void sim_exchange_release(void *context) {
    sim_worker *worker = context;
    if (worker->job)
        gw_tenure_free(&worker->tenure);
    free(worker->links);
}

void sim_exchange_close(sim_worker *worker) {
    cut_links(worker);
    sim_exchange_release(worker);
    worker->job = NULL;
    worker->is_idle = worker->is_waiting = worker->is_corrupt = false;
}
