/* The exchange for an elastic worker that already has a session with the coordinator and has been
 * assigned a job: the built-in trainer. It asks for duties instead of calling gw_exchange_next; the
 * rest of a step goes through the public functions like anyone's. */
#pragma once

#include "common/session/session.h"
#include "worker/exchange/tenure.h"

/* Everything here must outlive the exchange. */
typedef struct gw_attachment {
    gw_loop *loop; /* running on its own thread */
    gw_session *session;
    gw_staging *staging; /* gradients and averages are in its kind of memory */
    uint64_t job_id, weights_digest, data_digest, steps;
    gw_security security;
} gw_attachment;

/* Joins without a replica, and does not wait. Closing it leaves the session open. */
gw_status gw_exchange_attach(const gw_attachment *attachment, const gw_tensor *manifest,
                             size_t tensor_count, gw_exchange **exchange, gw_error *error);

/* Fails once this worker has no part in the job, as at its end. The coordinator bounds the wait,
 * or says what the job is waiting for. */
gw_status gw_exchange_await_duty(gw_exchange *exchange, gw_duty *duty, gw_error *error);

/* A duty that is called off fails from then on, in these and in the step's functions. */
gw_status gw_exchange_check(gw_exchange *exchange, gw_error *error);
gw_status gw_exchange_note_progress(gw_exchange *exchange, gw_error *error);

/* Whether that is all that a duty's failure means. */
bool gw_exchange_was_called_off(gw_exchange *exchange, gw_status failure);

void gw_exchange_answer(gw_exchange *exchange, const gw_findings *findings);

/* As gw_exchange_set_loss, with the experts' load-balancing loss too. */
gw_status gw_exchange_set_losses(gw_exchange *exchange, uint32_t slot, double loss, double aux_loss,
                                 gw_error *error);

/* For the step's Report. */
gw_status gw_exchange_set_evidence(gw_exchange *exchange, uint64_t fingerprint, uint64_t compute_us,
                                   gw_error *error);

/* What a commit says beyond its gw_outcome. */
typedef struct gw_commit_extras {
    double aux_loss;
    bool is_checkpoint;
} gw_commit_extras;

/* Of the last commit, until the next duty is asked for. */
gw_commit_extras gw_exchange_extras(const gw_exchange *exchange);
