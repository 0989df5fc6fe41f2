/* The steps that only leaving workers hold: which workers know that, and where on their own disks
 * those steps are. */
#pragma once

#include "server/coordinator/core/parts/checkpoints.h"

typedef struct gw_handover {
    const gw_checkpoints *checkpoints;
    uint64_t step, chain; /* of the replica that is at stake; the step is 0 if none is */
    int64_t since_ms;
    bool is_kept;               /* on the disk of at least one worker */
    char place[GW_CAUSE_BYTES]; /* whose disk that is, and where; or why not; or empty */
} gw_handover;

void gw_handover_take_join(gw_node *node, const Gw__Join *join);

/* Looks at who holds the replica, and tells draining workers whether steps depend on them. Returns
 * true once the last of them has gone with its steps unsaved, and then describes that in `loss`. */
bool gw_handover_follow(gw_handover *handover, gw_moment at, gw_error *loss);

/* Whether the leaving workers have waited long enough for the step that they are computing. */
bool gw_handover_is_step_overdue(const gw_handover *handover, gw_moment at);

/* Returns whether this holder has yet to be ordered to write the replica to its disk, once. */
bool gw_handover_claim_local_save(const gw_handover *handover, gw_node *node);

void gw_handover_take_local_checkpoint(gw_handover *handover, const gw_node *node,
                                       const Gw__LocalCheckpoint *local);

/* Returns, once, whether the last upload took longer than this member's grace period. */
bool gw_handover_claim_warning(const gw_handover *handover, gw_node *node);
