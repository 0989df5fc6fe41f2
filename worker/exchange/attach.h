/* The exchange for an elastic worker that already has a session with the coordinator and has been
 * assigned a job. It asks for duties instead of calling gw_exchange_next; the
 * rest of a step goes through the public functions like anyone's. */
#pragma once

#include "worker/exchange/program.h"
#include "worker/exchange/tenure.h"

/* Everything here must outlive the exchange. */
typedef struct gw_attachment {
    gw_loop *loop; /* running on its own thread */
    gw_session *session;
    gw_program program;
    uint64_t job_id, weights_digest, data_digest, tokens_digest, data_stamps, steps;
    gw_security security;
} gw_attachment;

/* Finds the faults that joining would. */
gw_status gw_exchange_check_manifest(const gw_tensor *manifest, size_t count, gw_error *error);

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

/* The last step that the replica has, counting a commit that is yet to be applied. */
uint64_t gw_exchange_last_step(gw_exchange *exchange);

void gw_exchange_answer(gw_exchange *exchange, const gw_findings *findings);

/* As gw_exchange_set_loss, with the experts' load-balancing loss too. */
gw_status gw_exchange_set_losses(gw_exchange *exchange, uint32_t slot, double loss, double aux_loss,
                                 gw_error *error);

/* For the step's Report. With a `compute_us` of 0, the exchange times the step by itself. */
gw_status gw_exchange_set_evidence(gw_exchange *exchange, uint64_t fingerprint, uint64_t compute_us,
                                   gw_error *error);

/* What there is to say of a step, once it is committed. */
typedef struct gw_commit_extras {
    double loss, aux_loss;
    bool is_checkpoint;
    int64_t committed_us;                   /* when the caller was told */
    double compute_seconds, waited_seconds; /* until then */
} gw_commit_extras;

/* Of the last commit, until the next duty is asked for. */
gw_commit_extras gw_exchange_extras(const gw_exchange *exchange);
