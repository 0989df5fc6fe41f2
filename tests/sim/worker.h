/* What trainers and ranks share: a real tenure, driven as worker/exchange/links.c and membership.c
 * drive it, and the caller's thread, which is a chain of functions that each say what comes next.
 */
#pragma once

#include "tests/sim/node.h"
#include "worker/exchange/tenure.h"

typedef struct sim_worker sim_worker;
typedef void sim_activity(sim_worker *worker);

struct sim_worker {
    sim_node node;

    /* The exchange. */
    sim_job *job; /* NULL while none is open */
    uint32_t rank;
    gw_tenure tenure;
    struct sim_link *links;
    uint32_t link_count;
    gw_error verdict;
    uint64_t progress;
    bool is_leaving;          /* a rank, until it is released */
    bool is_idle, is_waiting; /* for a duty, and for the step to end */

    /* The thread. */
    sim_activity *next;
    sim_timer timer;
    bool is_blocked;
    int64_t hung_until_ms, slowness;
    float *replica, *gradients[2]; /* the averages arrive in the first block */
    uint64_t step, applied_step;   /* the replica's; and the same if it was applied here, or 0 */
    uint32_t turn, tensors_left;

    /* The oracle's notes. */
    bool is_corrupt, is_forfeit, has_right_mean;
    uint64_t reported_generation, reported_step;
};

static inline sim_worker *sim_as_worker(sim_process *process) {
    return process->role == SIM_TRAINER || process->role == SIM_RANK ? (sim_worker *)process : NULL;
}

/* exchange.c */

void sim_exchange_open(sim_worker *worker, sim_job *job);
void sim_exchange_close(sim_worker *worker);
void sim_exchange_release(void *worker);
void sim_exchange_pump(sim_worker *worker);

/* Whether the caller cannot go on with what it is doing. */
bool sim_exchange_is_obstructed(const sim_worker *worker);

/* For a sim_conduct. They do nothing while no exchange is open. */
void sim_exchange_join(void *worker);
void sim_exchange_told(void *worker, const Gw__CoordinatorMessage *message);
void sim_exchange_beat(void *worker, int64_t elapsed_ms, Gw__Heartbeat *heartbeat);
void sim_exchange_cut_off(void *worker);

/* thread.c */

void sim_thread_after(sim_worker *worker, int64_t delay_ms, sim_activity *next);
void sim_thread_block(sim_worker *worker, sim_activity *next); /* until it is woken */
void sim_thread_wake(sim_worker *worker);

/* A slot is computed in a few parts. Each returns how long the next one takes. */
int64_t sim_slot_begin(sim_worker *worker);
int64_t sim_slot_push_part(sim_worker *worker, float *gradient);

/* After the commit. */
void sim_worker_apply(sim_worker *worker);
