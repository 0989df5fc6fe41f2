/* A file that only takes up room, and gives it back bit by bit when the database has no other. So
 * jobs can still recover, end and be deleted on a full disk. Owned by the database's thread. */
#pragma once

#include "common/base/files.h"

#define GW_RESERVE_FILE "reserve"

/* Grows the file to its full size, if the disk has ample room for that. */
void gw_reserve_file_fill(const char *path);

/* Frees a part of it. Returns false if nothing was left. */
bool gw_reserve_file_draw(const char *path);
