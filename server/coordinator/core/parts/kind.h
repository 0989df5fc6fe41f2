/* The two kinds of job, and all that depends on what a job's workers are. */
#pragma once

#include "common/wire/protocol.h"

typedef enum gw_job_kind {
    GW_JOB_ELASTIC, /* workers come and go, and the coordinator deals slots and saves checkpoints */
    GW_JOB_FIXED    /* each rank is one slot, and the job needs all of them */
} gw_job_kind;

typedef struct gw_job_rules {
    gw_job_kind kind;
    Gw__Role role;              /* of the nodes that may work for it */
    bool is_founded_by_workers; /* and only they work for it. Other jobs queue for idle trainers */
    bool starts_alike;          /* all workers build the same first weights from the settings */
    bool updates_alike;         /* the optimizer gives the same bits on every kind of device */
    bool counts_tokens;         /* a slot's weight is its tokens, and so a measure of its work */
    bool has_steady_steps;      /* a step that takes far longer than the others has hung */
    bool commits_non_finite;    /* because the workers may have a loss scaler */
    const char *description, *batch_name, *local_steps_name, *drift_suspect; /* for messages */
} gw_job_rules;

extern const gw_job_rules gw_trainer_rules, gw_program_rules, gw_rank_rules;
