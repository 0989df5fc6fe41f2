/* A worker for submitted jobs. It is the product's own, with its assignments and its watchdog, but
 * for gw_train: that is a client of the runtime here too, with the simulator's model. */
#include "worker/trainer/trainer.h"

#include "common/identity/identity.h"
#include "tests/sim/causes.h"
#include "tests/sim/fake.h"
#include "tests/sim/faults.h"
#include "tests/sim/node_faults.h"
#include "tests/sim/replica.h"
#include "tests/sim/thread.h"
#include "worker/runtime/runtime.h"
#include "worker/trainer/worker.h"

typedef struct trainer {
    sim_worker *worker;
    gw_settings settings;
    gw_checkpoint identity;
    gw_runtime runtime;
} trainer;

static gw_status take_step(trainer *self, const gw_work *work, gw_error *error) {
    sim_worker *worker = self->worker;
    if (sim_worker_fails_now(worker))
        return gw_fail(error, GW_FAILED, "its device failed");
    GW_TRY(sim_replica_compute(worker, work->exchange, &work->step, error));
    gw_runtime_set_fingerprint(&self->runtime, sim_replica_fingerprint(&worker->computes_for->model,
                                                                       worker->replica, false));
    return sim_replica_commit(worker, work->exchange, &work->step, error);
}

static void validate(trainer *self, const gw_step *step) {
    for (uint32_t i = 0; i < step->slot_count; i++) {
        uint64_t weight;
        double loss = sim_replica_validate(self->worker, step->slots[i], &weight);
        gw_runtime_report_validation(&self->runtime, step->slots[i], loss, weight);
    }
}

static gw_status save(trainer *self, gw_error *error) {
    gw_snapshot *snapshot;
    gw_file *files = sim_replica_save(self->worker);
    GW_TRY(gw_snapshot_borrow(files, SIM_STATE_FILES, free, files, &snapshot, error));
    gw_runtime_set_snapshot(&self->runtime, snapshot);
    gw_snapshot_assign(&snapshot, NULL);
    return GW_OK;
}

static void load(trainer *self, gw_state_source source) {
    if (source == GW_STATE_START)
        sim_replica_begin(self->worker, self->worker->computes_for);
    else
        sim_replica_load(self->worker, gw_runtime_file(&self->runtime, SIM_WEIGHTS_FILE),
                         gw_runtime_file(&self->runtime, SIM_MOMENTS_FILE));
}

static void inspect(trainer *self) {
    const sim_worker *worker = self->worker;
    const sim_model *model = &worker->computes_for->model;
    sim_sleep(sim_between(0, 5));
    if (worker->step == model->steps)
        gw_runtime_set_inspection(&self->runtime, 0, sim_replica_digest(model, worker->replica));
    else
        gw_runtime_set_inspection(&self->runtime,
                                  sim_replica_fingerprint(model, worker->replica, true),
                                  (gw_sha256_text){""});
}

static gw_status perform(trainer *self, const gw_work *work, gw_error *error) {
    if (work->action == GW_ACTION_STEP)
        return take_step(self, work, error);
    if (work->action == GW_ACTION_SAVE)
        return save(self, error);
    if (work->action == GW_ACTION_VALIDATE)
        validate(self, &work->step);
    else if (work->action == GW_ACTION_LOAD)
        load(self, work->source);
    else
        inspect(self);
    return GW_OK;
}

/* This ends only by failing: at the latest, with the news that the job has ended. */
static gw_status serve(trainer *self, gw_error *error) {
    const sim_model *model = &self->worker->computes_for->model;
    Gw__Join *join;
    GW_TRY(gw_join_complete((Gw__Join)GW__JOIN__INIT, model->manifest, model->tensor_count, &join,
                            error));
    gw_status status = gw_runtime_join(&self->runtime, *join, error);
    gw_wire_free(join);
    while (status == GW_OK) {
        const gw_work *work;
        GW_TRY(gw_runtime_next(&self->runtime, &work, error));
        status = perform(self, work, error);
        self->worker->is_stepping = false;
        if (status != GW_OK && gw_runtime_recover(&self->runtime, error))
            status = GW_OK;
    }
    return status;
}

FAKE(gw_train);
gw_status fake_gw_train(const gw_worker_resources *resources, const gw_assignment *assignment,
                        gw_error *device_fault) {
    const Gw__Assignment *message = assignment->message;
    const sim_job *job = sim_job_with_id(message->job_id);
    trainer self = {sim_as_worker(sim.running)};
    sim_thread_allow_hangs(true);
    sim_sleep(sim_between(0, scenario.network.spike_ms && sim_one_in(8) ? 1500
                                                                        : 30)); /* for its inputs */
    sim_replica_begin(self.worker, job);
    SIM_MUST(gw_settings_from_list(&self.settings, message->settings, message->n_settings, &error));
    SIM_MUST(gw_identity_begin(&self.identity, message->settings, message->n_settings,
                               &self.settings, &error));
    gw_runtime_init(&self.runtime, &(gw_runtime_client){assignment,
                                                        &self.settings,
                                                        &self.identity,
                                                        {&gw_host_staging},
                                                        GW_MIB,
                                                        .replays = true,
                                                        .validates = job->eval_every > 0});

    gw_error why;
    if (sim_worker_loads(self.worker, &why) == GW_OK)
        serve(&self, &why);
    gw_assignment_resign(assignment, &why);
    gw_runtime_free(&self.runtime);
    self.worker->has_replica = false; /* it may have loaded one after its release */
    gw_checkpoint_free(&self.identity);
    sim_thread_allow_hangs(false);
    return GW_OK;
}

static void gave_up(void *context, const gw_error *why) {
    sim_process *process = context;
    SIM_REQUIRE(sim_cause_between(SIM_WORKER_HANGS, sim.now_ms, sim.now_ms), "%s gives up: %s",
                process->name, why->message);
    sim_crash(process, false);
}

void *sim_trainer_main(void *context) {
    static gw_device device = {.kind = "simulated"};
    sim_node *node = context;
    gw_worker_options options = {sim_node_options(), .grace_ms = 60000};
    gw_worker *worker;
    SIM_MUST(gw_worker_start(
        &options, &device, (gw_node_events){NULL, gave_up, node, sim_node_stop}, &worker, &error));
    while (sim_node_await_drain(node))
        gw_worker_hand_over(worker);
    gw_worker_check_saved(worker, &(gw_error){GW_OK});
    if (gw_worker_stop(worker)) {
        sim_node_exit(node, true);
    } else {
        gave_up(node, &(gw_error){GW_FAILED, "its computation does not stop"});
    }
    return NULL;
}
