/* Files that belong together, named from one directory. Starts as zeros. */
#pragma once

#include "common/base/files.h"

typedef struct gw_file_set {
    gw_path directory;
    char **names;
    size_t count, capacity;
    bool is_one_file; /* it was named by itself, and not by its directory */
} gw_file_set;

gw_status gw_file_set_add(gw_file_set *set, const char *name, gw_error *error);
gw_status gw_file_set_of_one(gw_file_set *set, const char *path, gw_error *error);
void gw_file_set_free(gw_file_set *set);
