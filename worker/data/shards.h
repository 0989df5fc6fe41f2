/* Which files a path of data stands for. */
#pragma once

#include "worker/data/roots.h"

/* A file, a directory with all below it, or a glob; whatever exists under its own name is never a
 * glob. The files come in the bytewise order of their names, less those that describe data and
 * those in `held_out` (or NULL). Finding the files in a directory that holds a copy of the result
 * gives the same result, which is how a worker reads what was uploaded. Free `files` even after a
 * failure. */
gw_status gw_shards_find(const char *path, const gw_file_set *held_out, gw_file_set *files,
                         gw_error *error);

/* The same for a path that has been resolved in `roots` (or NULL), which no link may leave. */
gw_status gw_shards_find_within(const gw_roots *roots, const char *path,
                                const gw_file_set *held_out, gw_file_set *files, gw_error *error);
