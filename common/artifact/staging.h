/* Makes a directory appear all at once. Its files grow in a hidden one beside it, which holds
 * nothing else: what an interrupted transfer left there is judged by its digests alone. */
#pragma once

#include "common/artifact/storage.h"

/* The real, absolute name of `directory`, whose parents are created. Refuses a place that no
 * directory could be renamed to. */
gw_status gw_target_resolve(const char *directory, gw_path *target, gw_error *error);

/* Where a resolved target is staged. */
gw_status gw_target_staging(const char *target, gw_path *staging, gw_error *error);

/* The file beside a staging directory that its owner keeps locked. */
void gw_staging_lock_path(const gw_path *staging, gw_path *lock);

typedef struct gw_staging_request {
    const gw_listing *listing;
    const char *directory;
    bool repairs; /* it is a place in a cache, so whatever is wrong in it may be mended */
    bool is_busy; /* set if the failure is only that another process is receiving it */
} gw_staging_request;

/* Opens a staged directory with all of the listing's files at their sizes; or the directory itself,
 * if it seems to hold them already. Refuses one that holds anything else. */
gw_status gw_staging_open(gw_storage *storage, gw_staging_request *request, gw_error *error);

/* Syncs what was written, and gives it its real name. */
gw_status gw_staging_publish(gw_storage *storage, gw_error *error);

/* Words the fault of a target that differs from the artifact in `path`. */
gw_status gw_fail_on_occupied(gw_error *error, const char *target, const char *path);

/* Tells a published directory from any other, on any machine. */
uint64_t gw_staging_copy_id(const gw_storage *storage);
