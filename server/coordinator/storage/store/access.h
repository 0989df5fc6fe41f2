/* One thread's access to the store, for one term of the coordinator. Everything here blocks.
 *
 * Whatever the store refuses may be mended while a job waits, be it even a permission. So each of
 * its faults is GW_FAILED, and GW_INVALID is left for what an output holds. */
#pragma once

#include "common/base/files.h"
#include "server/coordinator/storage/store/keys.h"
#include "server/coordinator/storage/store/lease_keeper.h"

typedef struct gw_store_access {
    gw_s3 s3;
    gw_lease_keeper *lease;
    uint64_t term;
    const atomic_bool *is_cancelled;
    const char *scratch; /* the directory that has the local copies of metrics and logs */
} gw_store_access;

/* Gives a copy of `model` a connection of its own. Closing takes one that failed to open. */
gw_status gw_store_access_open(gw_store_access *access, const gw_store_access *model,
                               gw_error *error);
void gw_store_access_close(gw_store_access *access);

/* As GW_TRY, for a request to the store. */
#define GW_TRY_STORE(call)                                                                         \
    do {                                                                                           \
        if ((call) != GW_OK)                                                                       \
            return error->status = GW_FAILED;                                                      \
    } while (0)

/* Call it before each request that changes the store. A coordinator that was frozen or cut off must
 * not go on with its work there. */
gw_status gw_store_confirm(const gw_store_access *access, gw_error *error);

/* These confirm the lease themselves. */
gw_status gw_store_put_text(const gw_store_access *access, const char *key, const char *text,
                            gw_error *error);
gw_status gw_store_delete_if_ours(const gw_store_access *access, const char *key, gw_error *error);
gw_status gw_store_copy(const gw_store_access *access, const char *from, const char *to,
                        gw_error *error);

/* Writes each file below a directory that has changed since that time, and is not hidden. */
gw_status gw_store_put_tree(const gw_store_access *access, const char *directory, const char *key,
                            struct timespec since, gw_error *error);

/* Aborts the uploads to exactly that key. */
gw_status gw_store_abort_uploads(const gw_store_access *access, const char *key, gw_error *error);

/* Aborts the uploads below a directory of the store, and deletes those objects there that are ours.
 * MinIO lists no uploads below a directory, so first abort those whose keys are known. */
gw_status gw_store_delete_tree(const gw_store_access *access, const char *key, gw_error *error);

/* The listing is for gw_s3_listing_free, even after a failure. */
gw_status gw_store_list(const gw_store_access *access, const char *prefix, gw_s3_listing *listing,
                        gw_error *error);
const gw_s3_entry *gw_store_find(const gw_s3_listing *listing, const char *key); /* or NULL */

static inline bool gw_time_precedes(struct timespec a, struct timespec b) {
    return a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec < b.tv_nsec);
}
