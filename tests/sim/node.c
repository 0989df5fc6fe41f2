#include "tests/sim/node.h"

#include "common/base/clock.h"
#include "tests/sim/causes.h"
#include "tests/sim/coordinator.h"
#include "tests/sim/fake.h"
#include "tests/sim/faults.h"
#include "tests/sim/node_faults.h"
#include "tests/sim/thread.h"

/* The library has no option for a name, and a trace should have only one for each process. */
FAKE_AROUND(gw_session_open);
gw_status fake_gw_session_open(gw_loop *loop, const gw_node_options *options,
                               const Gw__Register *registration, gw_node_events events,
                               gw_session **session, gw_error *error) {
    sim_node *node = (sim_node *)sim.running;
    gw_node_options named = *options;
    named.name = node->process.name;
    GW_TRY(real_gw_session_open(loop, &named, registration, events, session, error));
    node->loop = loop;
    node->session = *session;
    return GW_OK;
}

void sim_worker_start(sim_job *job) {
    if (job->kind == SIM_FIXED)
        return;
    sim_worker *worker = sim_process_new(SIM_WORKER, sizeof *worker);
    worker->started_for = job;
    worker->is_behind_nat = sim_one_in(5);
    sim_thread_start_main(&worker->node.process,
                          job->kind == SIM_PROGRAM ? sim_program_main : sim_trainer_main);
}

void sim_node_drain(sim_node *node) {
    node->must_drain = true;
    sim_thread_notify(&node->process, node);
}

gw_node_options sim_node_options(void) {
    return (gw_node_options){{SIM_COORDINATOR_HOST, 1},
                             .connect_timeout_ms = SIM_CONNECT_TIMEOUT_MS,
                             .security.insecure = true};
}

bool sim_node_await_drain(sim_node *node) {
    while (!node->must_drain && !node->must_stop)
        sim_thread_wait(node, GW_NEVER);
    node->must_drain = false;
    return !node->must_stop;
}

void sim_node_stop(void *context) {
    sim_node *node = context;
    node->must_stop = true;
    sim_thread_notify(&node->process, node);
}

void sim_worker_fails(sim_worker *worker) {
    sim_cause_note(sim.running, SIM_WORKER_FAILS, 0);
    worker->may_give_up = worker->is_discarded = true;
}

/* Before its first commit a job may be right to fail, which node_faults.c takes care of. */
bool sim_worker_fails_now(sim_worker *worker) {
    if (worker->step == 0 ? !sim_node_is_broken_now(&worker->node) : !worker->node.will_fail)
        return false;
    worker->node.will_fail = false;
    sim_worker_fails(worker);
    return true;
}

void sim_node_exit(sim_node *node, bool is_replaced) {
    sim_process *process = &node->process;
    SIM_TRACE(process, "exits");
    SIM_REQUIRE(!sim_thread_has_others(process), "%s exits with a thread running", process->name);
    sim_memory_require_freed(process);
    /* It cannot say goodbye in a session that it does not know it has. */
    if (process->role == SIM_SERVER && !node->was_welcomed)
        sim_cause_note(sim.running, SIM_SERVER_AWAY, 0);
    sim_kill(process, 0);
    if (is_replaced)
        sim_replace(process);
}
