/* A program with a fixed rank, written against gradwire/gradwire.h. */
#include "tests/sim/coordinator.h"
#include "tests/sim/oracle.h"
#include "tests/sim/replica.h"
#include "tests/sim/thread.h"

static gw_status train(sim_worker *rank, gw_exchange **exchange, gw_error *error) {
    const sim_job *job = rank->started_for;
    gw_exchange_options options = GW_EXCHANGE_OPTIONS_INIT;
    options.coordinator = SIM_COORDINATOR_HOST ":1";
    options.insecure = true;
    options.connect_timeout_ms = SIM_CONNECT_TIMEOUT_MS;
    options.job = job->name;
    options.rank = rank->rank;
    options.world = job->model.slots;
    options.codec = gw_codec_names[job->model.codec];
    options.seed = job->model.seed;
    options.bucket_bytes = job->bucket_bytes;
    options.in_flight = job->in_flight;
    options.timeout_ms = job->timeout_ms;
    GW_TRY(
        gw_exchange_open(&options, job->model.manifest, job->model.tensor_count, exchange, error));

    while (rank->step < job->model.steps) {
        const gw_step *step;
        GW_TRY(gw_exchange_next(*exchange, &step, error));

        GW_TRY(sim_replica_compute(rank, *exchange, step, error));
        GW_TRY(sim_replica_commit(rank, *exchange, step, error));
        sim_sleep(
            sim_between(0, scenario.network.link.send_rate == 0 && sim_one_in(40) ? 4000 : 3));
    }
    return GW_OK;
}

static void leave_session(void *session) {
    gw_session_leave(session);
}

static void *rank_main(void *context) {
    sim_worker *rank = context;
    gw_exchange *exchange = NULL;
    gw_error error;
    gw_status status = train(rank, &exchange, &error);
    sim_oracle_rank_finished(rank, status == GW_OK ? "" : error.message);
    if (status == GW_OK && sim_one_in(4)) /* a client of another's making may only say Leave */
        gw_loop_call(rank->node.loop, leave_session, rank->node.session);
    gw_exchange_close(exchange);
    sim_node_exit(&rank->node, false);
    return NULL;
}

void sim_rank_start(sim_job *job, uint32_t number) {
    sim_worker *rank = sim_process_new(SIM_RANK, sizeof *rank);
    rank->started_for = rank->job = job;
    rank->rank = number;
    rank->has_replica = true;
    sim_replica_begin(rank, job);
    sim_thread_start_main(&rank->node.process, rank_main);
}
