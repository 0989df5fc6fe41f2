#include "tests/sim/trainer.h"

#include "tests/sim/faults.h"

enum {
    STUCK_MS = 30000,
    DEFAULT_TIMEOUT_MS = 30000
};

static void take_up_assignment(sim_worker *worker);

bool sim_trainer_is_engaged(const sim_trainer *trainer) {
    return trainer->engaged && trainer->number == trainer->running_number;
}

void sim_trainer_send(sim_trainer *trainer, const Gw__NodeMessage *message) {
    if (sim_trainer_is_engaged(trainer))
        sim_node_send(&trainer->worker.node, message);
}

int64_t sim_trainer_patience_ms(const sim_trainer *trainer) {
    uint64_t timeout_ms = trainer->worker.job->timeout_ms;
    return timeout_ms ? (int64_t)timeout_ms : DEFAULT_TIMEOUT_MS;
}

static void tidy_up(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    sim_exchange_close(worker);
    trainer->running_number = 0;
    take_up_assignment(worker);
}

void sim_trainer_resign(sim_trainer *trainer, const gw_error *why) {
    sim_worker *worker = &trainer->worker;
    SIM_TRACE(&worker->node.process, "leaves its job: %s", why->message);
    if (sim_trainer_is_engaged(trainer)) {
        trainer->engaged = NULL;
        worker->verdict = trainer->resignation = *why;
        worker->is_forfeit = true;
        sim_node_send_failure(&worker->node, worker->job->id, why);
    }
    trainer->saver = (sim_saver){0};
    trainer->shared_name[0] = '\0';
    sim_thread_after(worker, sim_between(0, 10), tidy_up);
}

void sim_trainer_await_duty(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    worker->progress += !worker->is_idle;
    worker->is_idle = worker->is_waiting = false;
    if (worker->verdict.status != GW_OK) {
        sim_trainer_resign(trainer, &worker->verdict);
    } else if (gw_tenure_next_duty(&worker->tenure, &trainer->duty)) {
        sim_thread_after(worker, 0, trainer->duty.order ? sim_trainer_obey : sim_trainer_step);
    } else {
        worker->is_idle = true;
        sim_thread_block(worker, sim_trainer_await_duty);
        if (worker->tenure.next_plan)
            sim_exchange_pump(worker);
    }
}

/* The exchange does not know of a release that came before it. */
static void join(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    size_t bytes = sim_replica_bytes(&trainer->loading->model);
    trainer->saver.copy = sim_new(1, bytes);
    trainer->shared = sim_new(1, bytes);
    sim_exchange_open(worker, trainer->loading);
    if (sim_trainer_is_engaged(trainer))
        sim_trainer_await_duty(worker);
    else
        sim_trainer_resign(trainer, &trainer->resignation);
}

static void take_up_assignment(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    if (!trainer->assigned)
        return;
    trainer->loading = trainer->assigned;
    trainer->assigned = NULL;
    trainer->running_number = trainer->number;
    sim_thread_after(worker, sim_between(0, scenario.weather.spike_ms && sim_one_in(8) ? 1500 : 30),
                     join);
}

static void check_for_hang(void *context) {
    sim_trainer *trainer = context;
    if (trainer->running_number == trainer->hung_number)
        sim_crash(&trainer->worker.node.process, false);
}

static void take_release(sim_trainer *trainer, const Gw__Release *release) {
    if (!trainer->engaged || trainer->engaged->id != release->job_id)
        return;
    trainer->engaged = NULL;
    gw_error_from_fault(&trainer->resignation, release->fault);
    if (trainer->resignation.status != GW_TIMEOUT || trainer->running_number == 0 ||
        trainer->running_number == trainer->hung_number)
        return;
    trainer->hung_number = trainer->running_number;
    sim_after(STUCK_MS, &trainer->worker.node.process, &trainer->watchdog, check_for_hang, trainer);
}

static void coordinator_said(void *node, const Gw__CoordinatorMessage *message) {
    sim_trainer *trainer = node;
    sim_exchange_told(node, message);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        take_release(trainer, message->release);
    if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT)
        return;
    trainer->engaged = trainer->assigned = sim_job_with_id(message->assignment->job_id);
    trainer->number++;
    if (trainer->running_number == 0)
        take_up_assignment(&trainer->worker);
}

static void fill_registration(void *node, Gw__Register *registration) {
    sim_trainer *trainer = node;
    registration->role = GW__ROLE__ROLE_TRAINER;
    registration->job_id = trainer->registered_job_id = trainer->engaged ? trainer->engaged->id : 0;
}

static void welcomed(void *node) {
    sim_trainer *trainer = node;
    sim_exchange_join(node);
    if (trainer->registered_job_id && !trainer->engaged)
        sim_node_send_failure(node, trainer->registered_job_id, &trainer->resignation);
}

void sim_trainer_start(void) {
    static const sim_conduct conduct = {fill_registration, welcomed, coordinator_said,
                                        sim_exchange_beat, sim_exchange_cut_off};
    sim_trainer *trainer = sim_process_new(SIM_TRAINER, sizeof *trainer, sim_exchange_release);
    sim_node_start(&trainer->worker.node, &conduct);
}
