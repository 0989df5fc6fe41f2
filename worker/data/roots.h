/* Where a worker's operator lets jobs read. Immutable once filled in, and starts as zeros. */
#pragma once

#include "common/base/file_set.h"

typedef struct gw_roots {
    gw_file_set directories; /* by their real names */
    gw_file_set paths;       /* each allowed as it is written, wherever it leads */
} gw_roots;

gw_status gw_roots_add_directory(gw_roots *roots, const char *directory, gw_error *error);
gw_status gw_roots_add_path(gw_roots *roots, const char *path, gw_error *error);
void gw_roots_free(gw_roots *roots);

bool gw_roots_have_path(const gw_roots *roots, const char *path);

/* Gives the name to open `path` by, which has no link and no "..", if that lies in a root. A
 * refusal is the same whatever exists. */
gw_status gw_roots_resolve(const gw_roots *roots, const char *path, gw_path *real, gw_error *error);

/* For an entry of a directory that lies in a root, and for all the entries of one. Both take NULL
 * `roots`, which allow everything. */
gw_status gw_roots_check_entry(const gw_roots *roots, const char *path, gw_error *error);
gw_status gw_roots_check_entries(const gw_roots *roots, const char *directory, gw_error *error);
