#include "server/coordinator/core/parts/slow_nodes.h"

#include <math.h>

#include "common/base/memory.h"

enum {
    ENTRY_LIMIT = 4096,
    LEAST_BACKOFF_MS = 30000,
    DOUBLINGS = 3
};

#define BACKOFF_FACTOR 50 /* to a trial's cost, which is then 2% of the job's time */
#define LONGEST_BACKOFF_MS 1e9

/* Not 0, so that such servers still share the gradient by their speeds if no other is left. */
#define LEFT_OUT_FACTOR 1e-7

gw_slow_node *gw_slow_nodes_find(const gw_slow_nodes *nodes, const gw_node *node) {
    GW_EACH_SLOW_NODE (nodes, slow)
        if (slow->process_id == node->process_id)
            return slow;
    return NULL;
}

static gw_slow_node *make_room(gw_slow_nodes *nodes, gw_moment at) {
    if (nodes->count < ENTRY_LIMIT)
        return gw_reserve(&nodes->items, &nodes->capacity, nodes->count + 1, sizeof(gw_slow_node),
                          &at.effects->fault) == GW_OK
                   ? &nodes->items[nodes->count++]
                   : NULL;
    gw_slow_node *oldest = nodes->items;
    GW_EACH_SLOW_NODE (nodes, slow)
        oldest = slow->seen_ms < oldest->seen_ms ? slow : oldest;
    return oldest;
}

gw_slow_node *gw_slow_nodes_add(gw_slow_nodes *nodes, const gw_node *node, gw_moment at) {
    gw_slow_node *slow = gw_slow_nodes_find(nodes, node);
    if (slow || !(slow = make_room(nodes, at)))
        return slow;
    *slow = (gw_slow_node){node->process_id, .is_server = node->role == GW__ROLE__ROLE_SERVER,
                           .seen_ms = at.now_ms};
    gw_format(slow->label, sizeof slow->label, "%s", node->label);
    return slow;
}

void gw_slow_nodes_free(gw_slow_nodes *nodes) {
    free(nodes->items);
    *nodes = (gw_slow_nodes){0};
}

void gw_slow_node_clear(gw_slow_node *slow) {
    slow->has_slow_link = slow->is_left_out = false;
    slow->speed = slow->drag = 0;
    slow->backoff_ms = slow->retry_ms = 0;
}

void gw_slow_node_back_off(gw_slow_node *slow, double cost_s, gw_moment at) {
    slow->strikes += slow->backoff_ms == 0;
    double wanted_ms =
        fmin(fmax(BACKOFF_FACTOR * 1e3 * cost_s, LEAST_BACKOFF_MS), LONGEST_BACKOFF_MS);
    slow->backoff_ms = (int64_t)wanted_ms << GW_MIN(slow->strikes - 1, DOUBLINGS);
    slow->retry_ms = at.now_ms + slow->backoff_ms;
}

void gw_slow_nodes_weigh_servers(const gw_slow_nodes *nodes, gw_plan *plan) {
    for (gw_plan_server *server = plan->servers; server < plan->servers + plan->server_count;
         server++) {
        const gw_slow_node *slow = gw_slow_nodes_find(nodes, server->node);
        server->speed = server->node->weight;
        if (slow && slow->speed > 0)
            server->speed *= slow->speed * (slow->is_left_out ? LEFT_OUT_FACTOR : 1);
    }
}

uint32_t gw_slow_nodes_filter(gw_slow_nodes *nodes, gw_node **workers, uint32_t count,
                              gw_moment at) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        gw_node *node = workers[i];
        gw_slow_node *slow = gw_slow_nodes_find(nodes, node);
        if (slow) {
            slow->seen_ms = at.now_ms;
            slow->is_left_out = slow->backoff_ms > 0;
        }
        if (slow && at.now_ms < slow->retry_ms)
            continue;
        workers[i] = workers[kept];
        workers[kept++] = node;
    }
    return kept;
}
