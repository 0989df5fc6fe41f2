/* One assignment of a worker to a job, and the messages that the worker sends under it. Once the
 * assignment has ended, nothing more is sent. Any thread but the loop's may use it. */
#pragma once

#include "common/artifact/transfer.h"
#include "common/wire/values.h"
#include "worker/runtime/node.h"

typedef struct gw_assignment {
    gw_worker_node *node;
    uint64_t number;
    Gw__Assignment *message; /* for gw_wire_free; NULL if no assignment was waiting */
} gw_assignment;

/* With the node's monitor held: takes the assignment that waits there. */
gw_assignment gw_assignment_take(gw_worker_node *node);

/* Fails once the assignment has ended. The watcher gives a transfer up at that point. */
gw_status gw_assignment_check(const gw_assignment *assignment, gw_error *error);
gw_watcher gw_assignment_watcher(const gw_assignment *assignment);

/* A message may be lost with the session. The coordinator asks again for whatever it needs. */
void gw_assignment_send(const gw_assignment *assignment, const Gw__NodeMessage *message);
void gw_assignment_report(const gw_assignment *assignment, const Gw__Metrics *metrics,
                          const gw_values *values);

/* Adds a line to the job's log. `unsaved_step` is 0 unless it is about a checkpoint that failed. */
void gw_assignment_notice(const gw_assignment *assignment, uint64_t unsaved_step,
                          const char *format, ...) GW_PRINTF(3);

/* Ends the assignment, and tells the coordinator why. Returns false if it had already ended. */
bool gw_assignment_resign(const gw_assignment *assignment, const gw_error *why);
