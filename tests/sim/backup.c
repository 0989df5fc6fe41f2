#include "tests/sim/backup.h"

#include <string.h>

#include "tests/sim/coordinator.h"
#include "tests/sim/oracle.h"

static sim_job_files copies[SIM_JOB_LIMIT];
static uint64_t generation;
static bool exists;

void sim_backup_begin(void) {
    exists = false;
}

static void *copy_of(const void *items, size_t count, size_t size) {
    return memcpy(sim_new(count, size), items, count * size);
}

/* Ranks would wait for the processes of a plan that they have long left. */
void sim_backup_take(void) {
    SIM_EACH_JOB (job)
        if (!job->files->record || job->kind == SIM_FIXED)
            return;
    SIM_EACH_JOB (job) {
        const sim_job_files *files = job->files;
        sim_job_files *copy = &copies[job - scenario.jobs];
        gw_error error;
        copy->record = gw_wire_copy(&files->record->base, &error);
        copy->checkpoints = copy_of(files->checkpoints, job->model.steps + 1, sizeof(sim_files));
        copy->lines = copy_of(files->lines, job->model.steps + 1, sizeof(sim_line));
    }
    generation = sim_disk_generation();
    exists = true;
}

void sim_backup_restore(void) {
    SIM_EACH_JOB (job)
        exists &= !sim_disk_has_ended(job) && !sim_oracle_was_ever_corrupt(job);
    if (!exists)
        return;
    exists = false;
    SIM_TRACE(NULL, "FAULT: an old copy replaces the state directory");
    SIM_EACH_JOB (job) {
        const sim_job_files *copy = &copies[job - scenario.jobs];
        job->files->record = copy->record;
        job->files->checkpoints = copy->checkpoints;
        job->files->lines = copy->lines;
        job->files->final_step = 0;
        if (copy->record->status->state == GW__JOB_STATE__JOB_STATE_PAUSED)
            sim_after(sim_between(0, 2L * SIM_LEASE_MS), NULL, NULL, sim_coordinator_resume, job);
    }
    sim_disk_set_generation(generation);
    sim_oracle_backup_restored();
}
