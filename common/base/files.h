/* Files and directories. Every fault names its path. */
#pragma once

#include <fts.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/base/error.h"

#ifndef STATX_ATTR_MOUNT_ROOT /* the headers of kernels before 5.8 lack it */
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

typedef struct gw_path {
    char text[PATH_MAX];
} gw_path;

/* `name` inside `directory`, or `name` itself if it is absolute. `out` may hold either. */
gw_status gw_path_join(gw_path *out, const char *directory, const char *name, gw_error *error);

/* Resolves `name` against `base`, and that against the current directory. Neither need exist. */
gw_status gw_path_absolute(gw_path *out, const char *base, const char *name, gw_error *error);

void gw_path_parent(gw_path *out, const char *path);
bool gw_path_exists(const char *path);

/* Whether this errno is a fault of a device, a file server or the machine, and not of the input. */
bool gw_errno_may_pass(int number);

/* Reports errno as "could not VERB PATH: reason". The status is GW_EXHAUSTED for a lack of room,
 * GW_FAILED for another fault that may pass, and otherwise GW_INVALID. */
gw_status gw_fail_on_path(gw_error *error, const char *verb, const char *path);

/* Fails for what a walk that follows links could not read, and for a loop. */
gw_status gw_walk_check(const FTSENT *found, gw_error *error);

/* A regular file, mapped for reading. An empty one has NULL `bytes`. */
typedef struct gw_mapped_file {
    const uint8_t *bytes;
    size_t size;
} gw_mapped_file;

gw_status gw_file_map(gw_mapped_file *file, const char *path, gw_error *error);
void gw_file_unmap(gw_mapped_file *file);

/* Writes a new file piece by piece; closing syncs it, and reports any write that failed. */
gw_status gw_file_create(FILE **file, const char *path, gw_error *error);
gw_status gw_file_close(FILE *file, const char *path, gw_error *error);

/* Writes the text as the whole of a file that only its owner can read, durably and all at once. */
gw_status gw_file_replace(const char *path, const char *text, gw_error *error);

gw_status gw_directory_create(const char *path, gw_error *error); /* with its parents */
void gw_directory_remove(const char *path); /* with all in it; follows no links */

/* Makes the names in it outlast a power loss. */
gw_status gw_directory_sync(const char *path, gw_error *error);

/* Gives a finished directory its real name, durably and all at once. Never replaces anything. */
gw_status gw_directory_publish(const char *staged, const char *path, gw_error *error);

/* Renames what is in the way to NAME.REASON, with a number after that if it is taken. */
gw_status gw_path_move_aside(const char *path, const char *name, const char *reason,
                             gw_error *error);

static inline gw_status gw_path_set_aside(const char *path, const char *reason, gw_error *error) {
    return gw_path_move_aside(path, path, reason, error);
}

#define GW_LOCK_FILE ".gradwire-lock"

/* Holds a directory for this process until `*descriptor` is closed, by a hidden file in it.
 * Unlocking also removes that file. */
gw_status gw_directory_lock(const char *path, int *descriptor, gw_error *error);
void gw_directory_unlock(const char *path, int descriptor);
