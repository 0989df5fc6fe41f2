/* The files of a checkpoint or a replica, in memory. */
#pragma once

#include "common/artifact/transfer.h"

typedef struct sim_files {
    const gw_memory_file *items;
    size_t count;
} sim_files;

/* The copy lasts as long as the world, and has a NUL after each file. */
sim_files sim_files_copy(sim_files files);

/* NULL bytes if there is none of that name. */
gw_piece sim_files_find(sim_files files, const char *name);
