/* A copy of a program's state, as the files that it saved. It never changes, so any thread may read
 * it; one thread holds and releases it. */
#pragma once

#include <gradwire/elastic.h>

#include "common/artifact/storage.h"
#include "common/formats/checkpoint.h"

typedef struct gw_bundle {
    gw_memory_file files[GW_CHECKPOINT_FILE_LIMIT];
    size_t count;
    uint64_t fingerprint; /* of its tensor files; not 0 */
    unsigned holders;
} gw_bundle;

/* Checks and copies the files. The caller holds the result. */
gw_status gw_bundle_create(const gw_file *files, size_t count, gw_bundle **bundle, gw_error *error);

/* Makes `*place` hold `bundle`, and releases what it held. Either may be NULL. */
void gw_bundle_put(gw_bundle **place, gw_bundle *bundle);

gw_piece gw_bundle_file(const gw_bundle *bundle, const char *name); /* NULL bytes if it has none */

/* As a job's `digest`: of the weights' bytes, without their header. */
gw_status gw_bundle_digest(const gw_bundle *bundle, gw_sha256_text *digest, gw_error *error);
