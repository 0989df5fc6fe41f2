#include "server/coordinator/core/parts/denylist.h"

#include <string.h>

#include "common/base/memory.h"

enum {
    BACKOFF_MS = 30000,
    NEEDED_BACKOFF_MS = 1000,
    DOUBLINGS = 4,
    ENTRY_LIMIT = 1024
};

typedef struct gw_denylist_entry {
    uint64_t process_id;
    int64_t since_ms;
    uint32_t count;
    bool is_permanent;
    uint64_t busy_bytes; /* that other jobs had reserved on a busy server; or 0 */
} entry;

static entry *find(const gw_denylist *list, const gw_node *node) {
    for (size_t i = 0; i < list->count; i++)
        if (list->entries[i].process_id == node->process_id)
            return &list->entries[i];
    return NULL;
}

void gw_denylist_add(gw_denylist *list, const gw_node *node, gw_denial denial, gw_moment at) {
    entry *denied = find(list, node);
    uint32_t count = denied ? denied->count : 0;
    if (!denied && list->count == ENTRY_LIMIT)
        memmove(list->entries, list->entries + 1, --list->count * sizeof *denied);
    if (!denied && gw_reserve(&list->entries, &list->capacity, list->count + 1, sizeof *denied,
                              &at.effects->fault) == GW_OK)
        denied = &list->entries[list->count++];
    if (denied)
        *denied = (entry){node->process_id, at.now_ms, count + 1, denial == GW_DENIAL_PERMANENT,
                          denial == GW_DENIAL_BUSY ? node->memory_reserved : 0};
}

void gw_denylist_remove(gw_denylist *list, const gw_node *node) {
    entry *denied = find(list, node);
    if (denied)
        *denied = list->entries[--list->count];
}

void gw_denylist_free(gw_denylist *list) {
    free(list->entries);
    *list = (gw_denylist){0};
}

bool gw_denylist_has_busy_server(const gw_denylist *list, const gw_plan *plan) {
    for (size_t i = 0; i < list->count; i++)
        if (list->entries[i].busy_bytes && !gw_plan_find_server(plan, list->entries[i].process_id))
            return true;
    return false;
}

static bool is_denied(const gw_denylist *list, const gw_node *node, bool is_needed, gw_moment at) {
    if (node->is_hung)
        return true;
    const entry *denied = find(list, node);
    if (!denied || node->memory_reserved < denied->busy_bytes)
        return false;
    int64_t unit_ms = is_needed && !denied->busy_bytes ? NEEDED_BACKOFF_MS : BACKOFF_MS;
    return denied->is_permanent ||
           at.now_ms - denied->since_ms < unit_ms << GW_MIN(denied->count - 1, DOUBLINGS);
}

uint32_t gw_denylist_filter(const gw_denylist *list, gw_node **nodes, uint32_t count,
                            bool are_needed, gw_moment at) {
    uint32_t kept = 0, unlisted = 0;
    for (uint32_t i = 0; i < count; i++) {
        gw_node *node = nodes[i];
        if (is_denied(list, node, are_needed, at))
            continue;
        uint32_t place = find(list, node) ? kept : unlisted++;
        nodes[i] = nodes[kept];
        nodes[kept++] = nodes[place];
        nodes[place] = node;
    }
    return kept;
}
