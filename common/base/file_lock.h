/* Locks between processes, which also hold between the clients of a network file system. NFS
 * passes a lock to its server only if it is on a regular file that is open for writing. A lock on a
 * directory succeeds there, and keeps nobody on another machine out. */
#pragma once

#include "common/base/files.h"

/* Creates the file if it is missing, for this user alone, since whoever can read it can lock it.
 * Holds it until `*descriptor` is closed. That is -1 after a failure. Trying fails with GW_TIMEOUT
 * if another process holds the file. */
gw_status gw_file_lock(const char *path, int *descriptor, gw_error *error);
gw_status gw_file_try_lock(const char *path, int *descriptor, gw_error *error);

/* Releases the lock, and leaves no file behind. Takes -1. */
void gw_file_lock_remove(const char *path, int descriptor);
