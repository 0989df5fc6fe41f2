/* A thread that carries out effects that may block, and requests between them, in the order in
 * which they were added. They cross in batches whose memory is reused. Owned by the loop's thread.
 */
#pragma once

#include "common/rpc/loop.h"
#include "server/coordinator/core/effects.h"

/* `work` runs on the lane and may be NULL. `finish` then runs on the loop, and may free the
 * request. With `is_cancelled` the lane is being destroyed, and it must do nothing else. */
typedef struct gw_lane_request {
    void (*work)(void *context);
    void (*finish)(void *context, bool is_cancelled);
    void *context;
    size_t position; /* among its batch's effects */
    struct gw_lane_request *next;
} gw_lane_request;

typedef struct gw_effect_lane_handler {
    /* On the lane. It fails only for lack of memory. */
    gw_status (*perform)(void *context, const gw_effect *effect, gw_piece bytes, gw_error *error);
    /* On the loop, and each may be NULL: for each effect, and then for its batch. */
    void (*performed)(void *context, const gw_effect *effect, gw_piece bytes);
    void (*batch_done)(void *context, const gw_error *outcome);
    void *context;
} gw_effect_lane_handler;

typedef struct gw_effect_lane gw_effect_lane;

gw_status gw_effect_lane_create(gw_loop *loop, const char *name, gw_effect_lane_handler handler,
                                gw_effect_lane **lane, gw_error *error);

/* Stop it, which performs the effects that are left; destroy the loop; and then destroy it. Both
 * take NULL. */
void gw_effect_lane_stop(gw_effect_lane *lane);
void gw_effect_lane_destroy(gw_effect_lane *lane);

/* Whether so much is queued that whatever can be left out must be. */
bool gw_effect_lane_is_full(const gw_effect_lane *lane);

/* The effects that wait for the next flush, for adding to. */
gw_effects *gw_effect_lane_queue(gw_effect_lane *lane);
void gw_effect_lane_flush(gw_effect_lane *lane);

/* Also flushes. */
void gw_effect_lane_request(gw_effect_lane *lane, gw_lane_request *request);
