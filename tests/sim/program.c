/* An elastic program, written against gradwire/elastic.h. */
#include "tests/sim/causes.h"
#include "tests/sim/coordinator.h"
#include "tests/sim/oracle.h"
#include "tests/sim/replica.h"
#include "tests/sim/thread.h"

typedef struct program {
    sim_worker *worker;
    gw_elastic *elastic;
    bool is_draining;
} program;

/* As in a program whose signal handler only sets a flag. */
static bool drain_if_told(void *context) {
    program *self = context;
    if (self->elastic && self->worker->node.must_drain) {
        self->worker->node.must_drain = false;
        self->is_draining = true;
        gw_elastic_drain(self->elastic);
    }
    return false;
}

static gw_status open_job(program *self, gw_error *error) {
    const sim_job *job = self->worker->started_for;
    sim_settings texts;
    sim_job_settings(job, &texts);
    gw_setting settings[GW_COUNT(texts.keys)];
    for (size_t i = 0; i < texts.count; i++)
        settings[i] = (gw_setting){texts.keys[i], texts.values[i].text};

    gw_elastic_options options = GW_ELASTIC_OPTIONS_INIT;
    options.settings = settings;
    options.setting_count = texts.count;
    options.coordinator = SIM_COORDINATOR_HOST ":1";
    options.insecure = true;
    options.connect_timeout_ms = SIM_CONNECT_TIMEOUT_MS;
    options.should_stop = drain_if_told;
    options.context = self;
    options.replays = !sim_one_in(4);
    return gw_elastic_open(&options, job->model.manifest, job->model.tensor_count, &self->elastic,
                           error);
}

static void stop_if_due(program *self) {
    const sim_job *job = self->worker->started_for;
    if (sim_job_stops_early(job) && self->worker->step == job->model.steps)
        gw_elastic_stop(self->elastic);
}

static gw_status take_step(program *self, const gw_errand *errand, gw_error *error) {
    sim_worker *worker = self->worker;
    GW_TRY(sim_replica_compute(worker, errand->exchange, errand->step, error));
    drain_if_told(self);
    if (self->is_draining && errand->step->slot_count > 0 && !scenario.is_gentle && sim_one_in(3)) {
        SIM_TRACE(&worker->node.process, "abandons its step");
        sim_cause_note(sim.running, SIM_STEP_ABANDONED, 0);
        sim_counts[SIM_SAW_STEP_ABANDONED]++;
        return GW_OK;
    }
    gw_elastic_set_fingerprint(self->elastic, sim_replica_fingerprint(&worker->computes_for->model,
                                                                      worker->replica, false));
    return sim_replica_commit(worker, errand->exchange, errand->step, error);
}

static void validate(program *self, const gw_step *step) {
    for (uint32_t i = 0; i < step->slot_count; i++) {
        uint64_t weight;
        double loss = sim_replica_validate(self->worker, step->slots[i], &weight);
        SIM_MUST(gw_elastic_set_validation(self->elastic, step->slots[i], loss, weight, &error));
    }
}

static void save(program *self, const gw_errand *errand) {
    gw_file *files = sim_replica_save(self->worker);
    if (errand->may_show && !sim_one_in(3)) {
        SIM_MUST(gw_elastic_show(self->elastic, files, SIM_STATE_FILES, &error));
        free(files);
    } else if (sim_one_in(2)) {
        SIM_MUST(gw_elastic_lend(self->elastic, files, SIM_STATE_FILES, free, files, &error));
    } else {
        SIM_MUST(gw_elastic_save(self->elastic, files, SIM_STATE_FILES, &error));
        free(files);
    }
}

static void load(program *self) {
    gw_piece weights, moments;
    weights.bytes = gw_elastic_file(self->elastic, SIM_WEIGHTS_FILE, &weights.size);
    moments.bytes = gw_elastic_file(self->elastic, SIM_MOMENTS_FILE, &moments.size);
    sim_replica_load(self->worker, weights, moments);
}

/* Returns whether the job may still need a worker in this one's place. */
static bool run_errands(program *self, const char **failure) {
    sim_worker *worker = self->worker;
    for (;;) {
        const gw_errand *errand;
        gw_error error;
        drain_if_told(self);
        if (gw_elastic_next(self->elastic, &errand, &error) != GW_OK) {
            SIM_REQUIRE(worker->may_give_up, "the program of %s fails: %s",
                        worker->node.process.name, error.message);
            return true;
        }
        switch (errand->kind) {
        case GW_ERRAND_STEP:
            if (sim_worker_fails_now(worker)) {
                *failure = "its device failed";
                return true;
            }
            take_step(self, errand, &error); /* if it fails, the next errand says how to go on */
            worker->is_stepping = false;
            stop_if_due(self);
            break;
        case GW_ERRAND_VALIDATE:
            validate(self, errand->step);
            break;
        case GW_ERRAND_SAVE:
            save(self, errand);
            break;
        case GW_ERRAND_LOAD:
            load(self);
            stop_if_due(self);
            break;
        case GW_ERRAND_DONE:
            sim_oracle_program_finished(worker, errand->digest);
            return false;
        case GW_ERRAND_DISMISSED:
            return true;
        }
    }
}

void *sim_program_main(void *context) {
    sim_worker *worker = context;
    program self = {worker};
    const char *failure = NULL;
    sim_thread_allow_hangs(true);
    sim_replica_begin(worker, worker->started_for);
    SIM_MUST(open_job(&self, &error));
    bool is_replaced = run_errands(&self, &failure);
    gw_elastic_close(self.elastic, failure);
    sim_node_exit(&worker->node, is_replaced);
    return NULL;
}
