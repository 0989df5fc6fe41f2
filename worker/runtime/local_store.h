/* Local checkpoints: steps that a worker keeps on its own disk, because it may be killed before
 * they have been uploaded. Any processes of one user may share the store. All of this may block.
 *
 * It lies in the cache's local-checkpoints/, and docs/checkpoints.md describes the format. */
#pragma once

#include <stdatomic.h>

#include "common/artifact/cache.h"
#include "common/artifact/storage.h"
#include "common/formats/checkpoint.h"

#define GW_LOCAL_CHECKPOINT_LIMIT 16

typedef struct gw_local_checkpoint {
    uint64_t job_id;
    uint64_t step, chain, generation; /* of the replica, as in a Position */
    uint64_t process_id;              /* of the worker that wrote it */
    uint64_t bytes;
    bool is_whole; /* it was written to the end; only reading shows whether it is still intact */
} gw_local_checkpoint;

typedef struct gw_local_list {
    gw_local_checkpoint items[GW_LOCAL_CHECKPOINT_LIMIT];
    size_t count;
} gw_local_list;

/* The directory that has the checkpoint's files. */
gw_path gw_local_store_path(const gw_cache *cache, const gw_local_checkpoint *local);

/* Lists the store, the newest first. Removes what is too old, or beyond the limit. */
void gw_local_store_list(const gw_cache *cache, gw_local_list *list);

/* Writes and syncs `files` as a checkpoint with this identity. Leaves nothing behind if it fails,
 * which it does soon after `*is_cancelled` has been set. */
gw_status gw_local_store_write(const gw_cache *cache, const gw_local_checkpoint *local,
                               const gw_checkpoint *identity, const gw_memory_file *files,
                               size_t count, const atomic_bool *is_cancelled, gw_error *error);

void gw_local_store_remove(const gw_cache *cache, const gw_local_checkpoint *local);

typedef struct gw_local_files gw_local_files;

/* Opens a checkpoint, and checks every file against its digest. GW_INVALID means that it is
 * damaged.
 */
gw_status gw_local_store_read(const gw_cache *cache, const gw_local_checkpoint *local,
                              gw_local_files **files, gw_error *error);

/* One of the state's files. The bytes are NULL if there is no such file. */
gw_piece gw_local_files_find(const gw_local_files *files, const char *name);
void gw_local_files_close(gw_local_files *files); /* takes NULL */
