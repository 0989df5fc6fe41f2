#include "tests/sim/disk.h"

#include <string.h>

#include "common/formats/checkpoint.h"
#include "tests/sim/oracle.h"

static uint64_t highest_generation;

void sim_disk_begin(void) {
    highest_generation = 0;
    SIM_EACH_JOB (job) {
        job->shelf = sim_new(1, sizeof(sim_shelf));
        job->shelf->checkpoints = sim_new(job->model.steps + 1, sizeof(float *));
        job->shelf->lines = sim_new(job->model.steps + 1, sizeof(sim_line));
    }
}

void sim_disk_end(void) {
    SIM_EACH_JOB (job)
        gw_wire_free(job->shelf->record);
}

void sim_disk_store(const uint8_t *bytes, size_t size) {
    Gw__JobRecord *record = gw__job_record__unpack(NULL, size, bytes);
    SIM_REQUIRE(record, "a record cannot be read");
    sim_job *job = sim_job_named(record->status->name);
    sim_oracle_storing(job, record);
    gw_wire_free(job->shelf->record);
    job->shelf->record = record;
    highest_generation = GW_MAX(highest_generation, record->generation);
}

uint64_t sim_disk_generation(void) {
    return highest_generation;
}

bool sim_disk_has_ended(const sim_job *job) {
    return job->shelf->record && gw_job_state_is_final(job->shelf->record->status->state);
}

uint64_t sim_disk_newest_checkpoint(const sim_job *job) {
    uint64_t step = job->model.steps;
    while (step > 0 && !job->shelf->checkpoints[step])
        step--;
    return step;
}

uint64_t sim_disk_last_line(const sim_job *job) {
    uint64_t step = job->model.steps;
    while (step > 0 && !job->shelf->lines[step].is_written)
        step--;
    return step;
}

gw_history *sim_disk_history(const sim_job *job) {
    gw_history *history = sim_new(1, sizeof *history);
    gw__metrics__init(&history->metrics);
    gw__validation__init(&history->validation);
    for (uint64_t step = job->model.steps; step > 0 && history->count < GW_HISTORY_LIMIT; step--) {
        if (!job->shelf->checkpoints[step])
            continue;
        gw_short_text *name = sim_new(1, sizeof *name);
        Gw__Checkpoint *found = history->checkpoints[history->count++] = sim_new(1, sizeof *found);
        gw__checkpoint__init(found);
        *name = gw_checkpoint_name(step);
        found->name = name->text;
        found->step = step;
        history->slots = job->model.slots;
    }
    history->metrics.step = sim_disk_last_line(job);
    const sim_line *line = &job->shelf->lines[history->metrics.step];
    history->metrics.loss = line->loss;
    history->validation.step = line->has_validation ? history->metrics.step : 0;
    history->validation.loss = line->validation_loss;
    return history;
}

void sim_disk_open_lines(sim_job *job, uint64_t step) {
    job->shelf->is_open = true;
    while (++step <= job->model.steps)
        job->shelf->lines[step] = (sim_line){0};
}

void sim_disk_add_line(sim_job *job, const Gw__JobStatus *status) {
    const Gw__Metrics *metrics = status->metrics;
    bool has_validation = status->validation && status->validation->step == metrics->step;
    sim_line line = {true, has_validation, metrics->loss,
                     has_validation ? status->validation->loss : 0};
    if (!job->shelf->is_open)
        return;
    sim_oracle_recording(job, metrics->step, &line);
    job->shelf->lines[metrics->step] = line;
}

void sim_disk_add_checkpoint(sim_job *job, uint64_t step, const float *replica) {
    size_t bytes = sim_replica_bytes(&job->model);
    SIM_REQUIRE(sim_model_is_replica(&job->model, replica, step),
                "the checkpoint of step %" PRIu64 " has other bits than the undisturbed run", step);
    job->shelf->checkpoints[step] = memcpy(sim_new(1, bytes), replica, bytes);
}

void sim_disk_prune(sim_job *job, uint64_t step, uint64_t keep) {
    for (uint64_t seen = 0; step > 0; step--)
        if (job->shelf->checkpoints[step] && ++seen > keep)
            job->shelf->checkpoints[step] = NULL;
}
