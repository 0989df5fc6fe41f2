/* The heap. Every block belongs to the process that allocated it, so a process that exits can be
 * checked for leaks, and the memory of one that was killed is freed with the world. */
#pragma once

#include <stddef.h>

struct sim_process;

/* Both belong to no process, and last until free() or the end of the world. The first is zeroed. */
void *sim_new(size_t count, size_t item_bytes);
void *sim_allocate(size_t bytes);

/* Makes the running process responsible for freeing a block from sim_allocate. */
void sim_memory_adopt(void *memory);

void sim_memory_require_freed(const struct sim_process *process);

void sim_memory_begin(void);
void sim_memory_end(void);
