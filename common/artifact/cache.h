/* A bounded directory of artifacts, each under its id, which any processes of one user may
 * share, also from several machines over NFS. The least recently used go first, and never one that
 * is in use.
 *
 * Format 1 lies in its subdirectory v1/: ID/ has an artifact's files, and ID.use has its size in
 * decimal. That file's time is that of the last use, and each user holds a shared lock on it.
 * A process locks .gradwire-lock while it admits or evicts an artifact. */
#pragma once

#include "common/base/files.h"

typedef struct gw_cache {
    gw_path directory;    /* created when it is first needed */
    uint64_t limit_bytes; /* 0 for half of its file system */
} gw_cache;

/* Under $XDG_CACHE_HOME or ~/.cache; or /var/tmp, for a user without a home. */
gw_status gw_cache_default_directory(gw_path *directory, gw_error *error);

gw_status gw_cache_path(const gw_cache *cache, const char *id, gw_path *path, gw_error *error);

/* Shuts other users out of what is there already. Admitting does so too. May block. */
void gw_cache_make_private(const gw_cache *cache);

/* Makes room for an artifact, and keeps its place until `*pin` is closed. May block. */
gw_status gw_cache_admit(const gw_cache *cache, const char *id, uint64_t bytes, int *pin,
                         gw_error *error);
