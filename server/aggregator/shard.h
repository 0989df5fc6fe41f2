/* Puts the contributions to one server's share of a plan in slot order, holding back those that
 * come early. A state machine: it has no sockets, clocks or locks, and does no arithmetic. */
#pragma once

#include "common/manifest/manifest.h"

/* The caller owns this, but must keep it alive from gw_shard_offer until it is handed back. */
typedef struct gw_contribution {
    uint64_t job_id, generation, step, weight;
    uint32_t chunk, slot, worker;
    gw_codec codec;
    gw_reader payload;
    bool is_weighted;

    /* Set when its turn has come. */
    bool first, last;
    uint64_t total_weight; /* up to and including this one */
    struct gw_contribution *next;
} gw_contribution;

typedef struct gw_shard gw_shard;

/* `server` indexes the plan's servers. Early contributions may fill `hold_bytes`, and one more
 * chunk for each worker. */
gw_status gw_shard_create(const Gw__Plan *plan, uint32_t server, uint64_t hold_bytes,
                          gw_shard **shard, gw_error *error);
void gw_shard_destroy(gw_shard *shard);

const gw_layout *gw_shard_layout(const gw_shard *shard);

/* A worker is known by its lowest slot. Returns false for a process that is not in the plan. */
bool gw_shard_find_worker(const gw_shard *shard, uint64_t process_id, uint32_t *worker);

typedef struct gw_offer_outcome {
    bool ignored;         /* it was stale or repeated, and is the caller's again */
    gw_contribution *due; /* a list to add in its order, each followed by gw_shard_added */
} gw_offer_outcome;

/* Fails for a contribution that no honest worker of this plan would send. */
gw_status gw_shard_offer(gw_shard *shard, gw_contribution *contribution, gw_offer_outcome *outcome,
                         gw_error *error);

/* Returns true if that made room for every worker, and not only for this contribution's. */
bool gw_shard_added(gw_shard *shard, const gw_contribution *contribution);

/* A worker with nothing pending may always send, so the lowest missing slot is never held up. */
bool gw_shard_has_room_for(const gw_shard *shard, uint32_t worker);

/* Hands back, as a list, all that is still early. */
gw_contribution *gw_shard_abandon(gw_shard *shard);
