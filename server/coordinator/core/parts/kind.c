#include "server/coordinator/core/parts/kind.h"

const gw_job_rules gw_trainer_rules = {.kind = GW_JOB_ELASTIC,
                                       .role = GW__ROLE__ROLE_TRAINER,
                                       .starts_alike = true,
                                       .updates_alike = true,
                                       .counts_tokens = true,
                                       .has_steady_steps = true,
                                       .description = "the built-in trainer's",
                                       .batch_name = "train.batch",
                                       .local_steps_name = "train.local_steps ",
                                       .drift_suspect = "the hardware"};

const gw_job_rules gw_program_rules = {
    .kind = GW_JOB_ELASTIC,
    .role = GW__ROLE__ROLE_ELASTIC,
    .is_founded_by_workers = true,
    .commits_non_finite = true,
    .description = "an elastic program's",
    .batch_name = "batch",
    .local_steps_name = "local_steps=",
    .drift_suspect = "the program, which must change every replica alike, or the hardware"};

const gw_job_rules gw_rank_rules = {.kind = GW_JOB_FIXED,
                                    .role = GW__ROLE__ROLE_LIBRARY,
                                    .is_founded_by_workers = true,
                                    .commits_non_finite = true,
                                    .description = "a job of fixed ranks",
                                    .batch_name = "batch",
                                    .drift_suspect = "the hardware"};
