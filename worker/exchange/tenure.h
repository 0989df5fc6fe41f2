/* A worker's side of the protocol for a whole job: which replica it holds, and what it is to do as
 * plans come and go. A state machine without sockets, clocks or locks.
 *
 * A fixed rank takes its step along to the next plan. An elastic worker's is called off, and it
 * asks for its next duty. Either keeps the results that it has reported until it learns their fate.
 */
#pragma once

#include "worker/exchange/participant.h"
#include "worker/exchange/vigil.h"

typedef struct gw_tenure {
    uint64_t job_id, process_id; /* a fixed rank learns the first from its first plan */
    bool is_fixed;

    /* Its replica, counting a commit that it has yet to apply. */
    bool has_replica;
    uint64_t step, chain, generation;
    Gw__Commit commit; /* of `step`, unless its own is 0 */
    Gw__NonFinite non_finite;
    Gw__Report held; /* of the next step, unless its own is 0 */

    Gw__Plan *next_plan; /* that it has not adopted */
    bool is_plan_live;   /* while not, its links are to be cut */
    gw_participant participant;
    gw_vigil vigil;
    gw_residuals residuals;
    bool has_reloaded; /* since they were last of use */

    Gw__Order *next_order, *order; /* the latter is being carried out */
    bool is_order_live, is_stepping;
} gw_tenure;

/* `*tenure` must stay where it is. A `job_id` of 0 makes a fixed rank's. */
void gw_tenure_init(gw_tenure *tenure, uint64_t job_id, uint64_t process_id);
void gw_tenure_free(gw_tenure *tenure);

/* Takes a Plan, a Commit or an Order, and ignores the rest and what is another job's. */
gw_status gw_tenure_told(gw_tenure *tenure, const Gw__CoordinatorMessage *message, gw_error *error);

/* The session has ended, and with it the plan and any order. */
void gw_tenure_cut_off(gw_tenure *tenure);

/* For a Join. It points into the tenure. */
Gw__Position gw_tenure_position(gw_tenure *tenure);
void gw_tenure_fill_heartbeat(gw_tenure *tenure, Gw__Heartbeat *heartbeat);

/* Makes `next_plan` live, and hands it over for gw_wire_free, even after a failure. Nothing may be
 * waiting to be encoded, and an elastic worker must be waiting for a duty. */
gw_status gw_tenure_adopt(gw_tenure *tenure, gw_staging *staging, Gw__Plan **plan, gw_error *error);

/* After an adoption, once the last plan's chunks are no longer being encoded on any device. */
gw_status gw_tenure_keep_residuals(gw_tenure *tenure, gw_staging *staging, gw_error *error);

/* True once for each plan that a step gets to the end of. It points into the tenure. */
bool gw_tenure_take_report(gw_tenure *tenure, Gw__Report *report);

/* An elastic worker's next work: an order, or else a step that has been started. Both stay valid
 * until it asks again. */
typedef struct gw_duty {
    const Gw__Order *order;
    const gw_step *step;
} gw_duty;

/* Ends the last duty. Returns false if there is none now. */
bool gw_tenure_next_duty(gw_tenure *tenure, gw_duty *duty);

/* Whether the duty at hand is no longer of any use. */
bool gw_tenure_is_called_off(const gw_tenure *tenure);

/* What a worker has to say once it has carried an order out. */
typedef struct gw_findings {
    uint64_t restored_step; /* only after RESTORE */
    uint64_t fingerprint;
    bool validates;
    const char *digest; /* or NULL */
} gw_findings;

/* Returns false, with nothing to send, if the order was called off. */
bool gw_tenure_answer(gw_tenure *tenure, const gw_findings *findings, Gw__Position *answer);
