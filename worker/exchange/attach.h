/* The exchange for a program that already has a session with the coordinator and has been assigned
 * a job: the built-in trainer. Its steps go through the public functions like anyone's. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/codec/staging.h"
#include "common/session/session.h"

/* Everything here must outlive the exchange. */
typedef struct gw_attachment {
    gw_loop *loop; /* running on its own thread */
    gw_session *session;
    gw_staging *staging; /* gradients and averages are in its kind of memory */
    uint64_t job_id, weights_digest, data_digest;
    uint64_t step, steps; /* as in Join */
    bool insecure;
} gw_attachment;

/* Like gw_exchange_open. Closing it leaves the session open. */
gw_status gw_exchange_attach(const gw_attachment *attachment, const gw_tensor *manifest,
                             size_t tensor_count, gw_exchange **exchange, gw_error *error);

/* Work that pushes nothing is still progress. Returns the job's failure, if it has failed. */
gw_status gw_exchange_note_progress(gw_exchange *exchange, gw_error *error);

/* As gw_exchange_set_loss, with the experts' load-balancing loss too. */
gw_status gw_exchange_set_losses(gw_exchange *exchange, uint32_t slot, double loss, double aux_loss,
                                 gw_error *error);

/* What a commit says beyond its gw_outcome. */
typedef struct gw_commit_extras {
    double aux_loss;
    bool is_checkpoint;
} gw_commit_extras;

/* Of the last commit, between steps. */
gw_commit_extras gw_exchange_extras(const gw_exchange *exchange);
