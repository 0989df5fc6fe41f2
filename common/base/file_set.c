#include "common/base/file_set.h"

#include <string.h>

#include "common/base/memory.h"

gw_status gw_file_set_add(gw_file_set *set, const char *name, gw_error *error) {
    GW_TRY(gw_reserve(&set->names, &set->capacity, set->count + 1, sizeof(char *), error));
    set->names[set->count] = gw_duplicate(name, strlen(name) + 1, 1, error);
    if (!set->names[set->count])
        return GW_EXHAUSTED;
    set->count++;
    return GW_OK;
}

gw_status gw_file_set_of_one(gw_file_set *set, const char *path, gw_error *error) {
    const char *slash = strrchr(path, '/');
    gw_path_parent(&set->directory, path);
    set->is_one_file = true;
    return gw_file_set_add(set, slash ? slash + 1 : path, error);
}

void gw_file_set_free(gw_file_set *set) {
    for (size_t i = 0; i < set->count; i++)
        free(set->names[i]);
    free(set->names);
    *set = (gw_file_set){0};
}
