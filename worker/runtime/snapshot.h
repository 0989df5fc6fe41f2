/* A worker's state at one step, as files in memory. A snapshot never changes, so any thread may
 * read it. Only the thread that does the worker's duties holds and releases it. */
#pragma once

#include <gradwire/elastic.h>

#include "common/artifact/storage.h"
#include "common/formats/checkpoint.h"

typedef struct gw_snapshot {
    gw_memory_file files[GW_CHECKPOINT_FILE_LIMIT];
    size_t count;
    size_t companion_count; /* the first files, which a checkpoint needs and a peer does not */

    /* The files' bytes are lent by the client. It gets them back through `release`, which may be
     * NULL. `check`, unless it is NULL, can keep the snapshot from becoming a checkpoint; it runs
     * on the thread that uploads. */
    void (*release)(void *context);
    gw_status (*check)(void *context, gw_error *error);
    void *context;

    /* Copies of a program's file names. */
    char names[GW_CHECKPOINT_FILE_LIMIT][sizeof GW_TEMPLATES_DIRECTORY + GW_NAME_BYTES];
    uint64_t fingerprint; /* 0 until it has been asked for */
    unsigned holders;
} gw_snapshot;

/* Makes a snapshot without files, which the caller holds and fills in. The files' names must last
 * as long as their bytes. If this or one of the next two fails, it has called `release`. */
gw_status gw_snapshot_create(void (*release)(void *context), void *context, gw_snapshot **snapshot,
                             gw_error *error);

/* Checks a program's files, and copies their names. */
gw_status gw_snapshot_borrow(const gw_file *files, size_t count, void (*release)(void *context),
                             void *context, gw_snapshot **snapshot, gw_error *error);

/* The same, but it copies the bytes too. */
gw_status gw_snapshot_copy(const gw_file *files, size_t count, gw_snapshot **snapshot,
                           gw_error *error);

/* Makes `*place` hold `snapshot`, and releases what it held. Either may be NULL. */
void gw_snapshot_assign(gw_snapshot **place, gw_snapshot *snapshot);

/* The bytes are NULL if there is no such file. */
gw_piece gw_snapshot_file(const gw_snapshot *snapshot, const char *name);

/* A hash of the tensor files, which is never 0. */
uint64_t gw_snapshot_fingerprint(gw_snapshot *snapshot);

/* The fingerprint that a snapshot of these files would have. Neighbouring parts with the same name
 * are one file. */
gw_status gw_snapshot_fingerprint_parts(const gw_file *parts, size_t count, uint64_t *fingerprint,
                                        gw_error *error);

/* The job's digest: the SHA-256 of the weights' bytes, without their header. */
gw_status gw_snapshot_digest(const gw_snapshot *snapshot, gw_sha256_text *digest, gw_error *error);
