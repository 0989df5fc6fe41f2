/* One world, from its start to the end of its jobs. */
#pragma once

#include "tests/sim/scenario.h"

/* After sim_world_begin, and once `scenario` is set: starts its processes, jobs and faults. */
void sim_run_begin(void);

/* Both fail if the jobs take longer than their faults can explain. */
void sim_run_until_step(const sim_job *job, uint64_t step);
void sim_run_to_end(void); /* which judges the results, and ends the world */
