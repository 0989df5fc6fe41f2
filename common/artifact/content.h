/* What is known of an artifact's content: its manifest, its id, and which pieces this node holds.
 * Owned by the loop's thread. Any thread may read the listing, and a digest once it is added. */
#pragma once

#include "common/artifact/lifecycle.h"
#include "common/artifact/picker.h"

/* Starts as zeros. */
typedef struct gw_content {
    gw_listing listing;
    bool is_listed;
    bool has_long_manifest; /* whose memory is then taken from that of the pieces */
    int64_t listed_ms;
    gw_sha256 *digests; /* they come in order, while the source is still hashing */
    uint32_t digest_count;
    gw_sha256_text id, wanted_id; /* each is empty until it is known */

    uint64_t *held;
    uint32_t held_count;
    uint64_t bytes_held;
    gw_picker picker; /* a receiver's, for the pieces that are not held */
} gw_content;

/* Takes ownership of what `listing` holds, and starts the transfer or fails the artifact. */
void gw_content_set_listing(gw_content *content, gw_lifecycle *life, gw_listing *listing);
void gw_content_add_digest(gw_content *content, const gw_sha256 *digest);
void gw_content_expect(gw_content *content, const char *id);

/* Once all digests are there: computes the id, and fails if another one was expected. */
gw_status gw_content_identify(gw_content *content, const gw_artifact_spec *spec, const char *path,
                              gw_error *error);

/* Compares a piece with its digest. For any thread. */
gw_status gw_content_verify(const gw_content *content, uint32_t piece, const uint8_t *bytes,
                            bool *is_intact, gw_error *error);

void gw_content_hold(gw_content *content, uint32_t piece);

/* The piece is no longer offered. It still counts as held, unless it is to be fetched again. */
void gw_content_drop(gw_content *content, uint32_t piece, bool fetches_again);
void gw_content_free(gw_content *content);
