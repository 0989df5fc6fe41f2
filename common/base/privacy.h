/* Keeping files from the machine's other users. All of this may block. */
#pragma once

#include <sys/stat.h>

#include "common/base/file_set.h"

/* Whether every user may read this file, or list this directory, wherever its links lead. */
bool gw_path_is_public(const char *path);

/* The same for an entry whose directory is known to be public. `facts` come from stat(). */
bool gw_entry_is_public(const char *path, const struct stat *facts);

/* The same for a file or a directory with all that is in it. */
bool gw_tree_is_public(const char *path);
bool gw_file_set_is_public(const gw_file_set *set);

/* Takes all access from the group and from others. Only the owner can, and only where the file
 * system has modes: elsewhere, it warns if others have access. Ignores a path that is missing. */
void gw_path_make_private(const char *path);

/* Creates an empty file, unless it exists. Either way the file is made private. */
gw_status gw_file_create_private(const char *path, gw_error *error);

/* Creates a directory and its parents, unless it exists. Either way only the directory itself is
 * made private. */
gw_status gw_directory_create_private(const char *path, gw_error *error);

/* The same for a directory that a user has named. If it holds more than `our_names`, which ends
 * with NULL, or is a mount point or another user's, it is left as it is. */
gw_status gw_directory_claim(const char *path, const char *const *our_names, gw_error *error);
