/* A program with a fixed rank. As in a DDP hook, each average overwrites its gradient. */
#include <string.h>

#include "tests/sim/oracle.h"
#include "tests/sim/worker.h"

#define LEAVING_MS 2000

static void begin_step(sim_worker *rank);

static void say_leaving(sim_worker *rank) {
    Gw__Finished finished = GW__FINISHED__INIT;
    finished.job_id = rank->tenure.job_id;
    if (rank->tenure.participant.stage == GW_STAGE_BETWEEN_STEPS)
        sim_node_send(&rank->node, GW_FROM_NODE(FINISHED, finished, &finished));
    else
        sim_node_send_failure(&rank->node, finished.job_id,
                              &(gw_error){GW_FAILED, "it left in the middle of a step"});
}

static void leave(sim_worker *rank) {
    sim_node_leave(&rank->node);
}

/* Some only say Leave, as a client of another's making may. */
static void finish(sim_worker *rank) {
    sim_oracle_rank_finished(rank);
    if (rank->verdict.status != GW_OK || sim_one_in(4)) {
        leave(rank);
        return;
    }
    rank->is_leaving = true;
    say_leaving(rank);
    sim_thread_after(rank, LEAVING_MS, leave);
}

static void welcomed(void *context) {
    sim_worker *rank = context;
    sim_exchange_join(rank);
    if (rank->is_leaving)
        say_leaving(rank);
}

static void told(void *context, const Gw__CoordinatorMessage *message) {
    sim_worker *rank = context;
    sim_exchange_told(rank, message);
    if (rank->is_leaving && rank->verdict.status != GW_OK)
        leave(rank);
}

/* A commit counts even if the job has ended since. */
static void await_commit(sim_worker *rank) {
    rank->is_waiting = false;
    if (rank->tenure.participant.stage == GW_STAGE_BETWEEN_STEPS) {
        sim_worker_apply(rank);
        sim_thread_after(rank, sim_between(0, sim_one_in(40) ? 4000 : 3),
                         rank->step == rank->job->model.steps ? finish : begin_step);
    } else if (sim_exchange_is_obstructed(rank)) {
        finish(rank);
    } else {
        rank->is_waiting = true;
        sim_thread_block(rank, await_commit);
    }
}

static void compute(sim_worker *rank) {
    if (sim_exchange_is_obstructed(rank)) {
        finish(rank);
    } else if (rank->tensors_left > 0) {
        sim_thread_after(rank, sim_slot_push_part(rank, rank->gradients[0]), compute);
    } else {
        SIM_MUST(gw_participant_ask_commit(&rank->tenure.participant, &error));
        sim_exchange_pump(rank);
        await_commit(rank);
    }
}

static void begin_step(sim_worker *rank) {
    if (sim_exchange_is_obstructed(rank)) {
        finish(rank);
    } else if (rank->tenure.participant.generation == 0) {
        sim_thread_block(rank, begin_step);
    } else {
        SIM_MUST(gw_participant_next(&rank->tenure.participant, &error));
        sim_thread_after(rank, sim_slot_begin(rank), compute);
    }
}

static void fill_registration(void *node, Gw__Register *registration) {
    registration->role = GW__ROLE__ROLE_LIBRARY;
}

void sim_rank_start(sim_job *job, uint32_t number) {
    static const sim_conduct conduct = {fill_registration, welcomed, told, sim_exchange_beat,
                                        sim_exchange_cut_off};
    sim_worker *rank = sim_process_new(SIM_RANK, sizeof *rank, sim_exchange_release);
    rank->rank = number;
    sim_node_start(&rank->node, &conduct);
    sim_exchange_open(rank, job);
    memcpy(rank->replica, sim_model_replica(&job->model, 0), sim_replica_bytes(&job->model));
    sim_thread_block(rank, begin_step);
}
