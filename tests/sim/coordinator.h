/* Drives the real cluster, as server/coordinator/service/coordinator.c, methods.c and clerk.c do.
 */
#pragma once

#include "tests/sim/scenario.h"

/* From whatever the disk holds. */
void sim_coordinator_start(void);

/* The latest, which may be dead. */
sim_process *sim_coordinator_process(void);

/* It will crash among the effects of an event, after passing over `spared` that have several. */
void sim_coordinator_doom(int64_t spared);

/* An operator's requests. The first two are repeated until they hold; the others may be lost. */
void sim_coordinator_submit(void *job);
void sim_coordinator_resume(void *job);
void sim_coordinator_pause(const sim_job *job);
void sim_coordinator_drain(const sim_process *node);
void sim_coordinator_ask_checkpoint(const sim_job *job);

typedef struct sim_upload {
    const sim_process *taker; /* that has accepted its label */
    uint64_t beginnings;
    bool is_moving; /* as of the last call */
} sim_upload;

/* Takes an upload a stage further. GW_UNREACHABLE asks for another call. */
gw_status sim_coordinator_upload(const sim_process *from, sim_job *job, uint64_t step,
                                 const float *replica, sim_upload *upload);

/* What all coordinators have had to do so far. */
typedef struct sim_workload {
    uint64_t messages, effects, bytes;
} sim_workload;

extern sim_workload sim_coordinator_workload;
