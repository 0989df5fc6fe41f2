/* Puts the contributions to some chunks of a plan in slot order, holding back those that come
 * early, and says where in the tree each belongs. A state machine: it has no sockets, clocks or
 * locks, and does no arithmetic. */
#pragma once

#include "common/manifest/manifest.h"

/* What is added up. A server adds all slots of its chunks, and makes their means. A summing worker
 * adds its host's slots of all chunks, and makes a partial sum of each subtree among them. */
typedef struct gw_shard_scope {
    uint32_t server; /* an index into the plan's servers */
    uint64_t summer; /* or, unless 0, the summing worker's process */
} gw_shard_scope;

/* One slot, or the partial sum of a subtree. The caller owns this, but must keep it alive from
 * gw_shard_offer until it is handed back. */
typedef struct gw_contribution {
    uint64_t job_id, generation, step, weight;
    uint32_t chunk, slot, worker;
    gw_codec codec;
    gw_reader payload;
    bool is_weighted;
    uint32_t slot_count, bytes; /* the latter of the whole payload, which adding consumes */
    bool is_non_finite;         /* a partial sum is, from `origin` on */
    Gw__NonFinite origin;

    /* Set when its turn has come. */
    bool first, last;
    gw_range sum_slots;    /* of the mean or the partial sum that it goes into */
    uint64_t total_weight; /* of that, up to and including this one */
    struct gw_contribution *next;
} gw_contribution;

gw_contribution gw_contribution_of(const Gw__Contribution *header, gw_reader payload,
                                   uint32_t worker);

/* Whether a chunk's partial sums are packed. Otherwise they are fp32. */
static inline bool gw_chunk_is_packed(const gw_chunk *chunk) {
    return gw_codec_folds_weight(chunk->coding.codec);
}

typedef struct gw_shard gw_shard;

/* Early contributions may fill `hold_bytes`, and one more chunk for each worker. */
gw_status gw_shard_create(const Gw__Plan *plan, gw_shard_scope scope, uint64_t hold_bytes,
                          gw_shard **shard, gw_error *error);
void gw_shard_destroy(gw_shard *shard);

const gw_layout *gw_shard_layout(const gw_shard *shard);

typedef struct gw_shard_size {
    uint32_t chunks, most_values; /* the latter in one chunk */
    uint32_t workers, levels;     /* that contribute, and of the highest stack of partial sums */
    uint64_t most_sum_bytes;      /* of one chunk's partial sum */
    uint64_t most_early_bytes;    /* of all that may be held back */
} gw_shard_size;

gw_shard_size gw_shard_measure(const gw_shard *shard);

/* A worker is known by the lowest slot that it sends here. Returns false if it sends none. */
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
