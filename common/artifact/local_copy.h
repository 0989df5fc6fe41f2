/* This node's copy of an artifact: opens its storage, hashes the pieces that are already there, and
 * publishes the copy once it is whole. Owned by the loop's thread, and works on the disk threads.
 */
#pragma once

#include "common/artifact/content.h"

#define GW_HASH_RUN_LIMIT 16 /* pieces */

/* Consecutive pieces that one disk task hashes. */
typedef struct gw_hash_run {
    gw_disk_task task;
    struct gw_local_copy *copy;
    uint32_t first, count;
    gw_sha256 digests[GW_HASH_RUN_LIMIT]; /* zeros for a piece that was never written */
    bool is_finished;
} gw_hash_run;

typedef struct gw_local_copy {
    gw_lifecycle *life;
    gw_content *content;
    gw_storage storage;
    gw_listing scanned; /* a source's, until the content takes it */
    int cache_pin;
    uint64_t copy_id; /* once it is published */

    gw_disk_task task; /* opening or publishing */
    bool is_busy, has_tried_opening, is_open;
    int64_t retry_ms, opened_ms;

    gw_hash_run runs[GW_DISK_LANE_LIMIT]; /* a ring */
    uint32_t runs_started, runs_taken;
    uint32_t pieces_started, pieces_checked;
} gw_local_copy;

void gw_local_copy_init(gw_local_copy *copy, gw_lifecycle *life, gw_content *content);
gw_status gw_local_copy_advance(gw_local_copy *copy, gw_error *error);

/* A piece that was held has turned out to be unreadable or damaged. */
void gw_local_copy_lose(gw_local_copy *copy, uint32_t piece, const gw_error *why);

/* Only when no disk task is left. */
void gw_local_copy_close(gw_local_copy *copy);
