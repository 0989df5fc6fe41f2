#include "tests/sim/files.h"

#include <string.h>

#include "tests/sim/memory.h"

static void *copy_with_nul(const void *bytes, size_t size) {
    return memcpy(sim_new(size + 1, 1), bytes, size);
}

sim_files sim_files_copy(sim_files files) {
    gw_memory_file *copies = sim_new(files.count, sizeof *copies);
    for (size_t i = 0; i < files.count; i++) {
        const gw_memory_file *file = &files.items[i];
        copies[i].path = copy_with_nul(file->path, strlen(file->path));
        copies[i].content =
            (gw_piece){copy_with_nul(file->content.bytes, file->content.size), file->content.size};
    }
    return (sim_files){copies, files.count};
}

gw_piece sim_files_find(sim_files files, const char *name) {
    for (size_t i = 0; i < files.count; i++)
        if (strcmp(files.items[i].path, name) == 0)
            return files.items[i].content;
    return (gw_piece){0};
}
