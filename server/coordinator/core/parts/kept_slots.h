/* Which worker has kept each slot of a step that was called off, so that it gets that slot again.
 */
#pragma once

#include "server/coordinator/core/parts/plan.h"

/* For a worker's answer to an order. */
void gw_plan_note_kept_slots(gw_plan *plan, const gw_node *node, const Gw__Position *position);

/* After the slots have been dealt: swaps them until each worker has those that it kept, as far as
 * its number of slots allows. Returns whether that changed the deal, which then suits only one
 * step. */
bool gw_plan_return_kept_slots(gw_plan *plan);
