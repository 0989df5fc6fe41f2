#include "server/coordinator/core/registry.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/digest.h"

static size_t position_of(const gw_registry *registry, gw_peer peer) {
    size_t low = 0, high = registry->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (registry->nodes[middle]->peer < peer)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

gw_node *gw_registry_find(const gw_registry *registry, gw_peer peer) {
    size_t at = position_of(registry, peer);
    return at < registry->count && registry->nodes[at]->peer == peer ? registry->nodes[at] : NULL;
}

gw_node *gw_registry_find_process(const gw_registry *registry, uint64_t process_id) {
    for (size_t i = 0; i < registry->count; i++)
        if (registry->nodes[i]->process_id == process_id)
            return registry->nodes[i];
    return NULL;
}

static gw_node *node_named(const gw_registry *registry, const char *name) {
    for (size_t i = 0; i < registry->count; i++)
        if (strcmp(registry->nodes[i]->name, name) == 0)
            return registry->nodes[i];
    return NULL;
}

gw_status gw_registry_find_named(const gw_registry *registry, const char *name, gw_node **node,
                                 gw_error *error) {
    *node = node_named(registry, name);
    if (*node)
        return GW_OK;
    gw_suggestion suggestion = {.typed = name};
    for (size_t i = 0; i < registry->count; i++)
        gw_suggestion_consider(&suggestion, registry->nodes[i]->name);
    gw_error_set(error, GW_INVALID, "there is no node named '%.80s'", name);
    if (suggestion.best)
        gw_append(error->message, sizeof error->message, "; did you mean '%s'?", suggestion.best);
    return GW_INVALID;
}

/* A name in a message must mean one node. */
static void name_node(gw_registry *registry, gw_node *node, const char *asked) {
    static const char *const stems[] = {"", "server", "worker", "client", "program"};
    gw_format(node->name, sizeof node->name, "%s", asked);
    if (asked[0] && node_named(registry, asked))
        gw_format(node->name, sizeof node->name, "%.40s.%" PRIu64, asked, node->peer);
    while (!node->name[0] || node_named(registry, node->name))
        gw_format(node->name, sizeof node->name, "%s-%u", stems[node->role],
                  ++registry->named[node->role]);
}

static gw_status check(const gw_registry *registry, const Gw__Register *asked, gw_error *error) {
    gw_address address;
    uint32_t oldest =
        asked->role == GW__ROLE__ROLE_LIBRARY ? GW_OLDEST_RANK_VERSION : GW_PROTOCOL_VERSION;
    if (asked->protocol_version < oldest || asked->protocol_version > GW_PROTOCOL_VERSION)
        return gw_fail(error, GW_INVALID, "it speaks protocol version %u, and the coordinator %d",
                       asked->protocol_version, GW_PROTOCOL_VERSION);
    if (asked->process_id == 0 || asked->role < GW__ROLE__ROLE_SERVER ||
        asked->role > GW__ROLE__ROLE_ELASTIC)
        return gw_fail(error, GW_INVALID, "a registration needs a process id and a role");
    if (asked->name[0])
        GW_TRY(gw_name_check(asked->name, error));
    if (asked->role == GW__ROLE__ROLE_SERVER) {
        GW_TRY(gw_address_parse(asked->address, &address, error));
        if (strlen(asked->address) >= GW_ADDRESS_BYTES) /* a port padded with zeros */
            return gw_fail(error, GW_INVALID, "its address is too long");
        if (!(asked->weight >= 1e-6 && asked->weight <= 1e6))
            return gw_fail(error, GW_INVALID, "a server's weight must be from 1e-6 to 1e6");
    }
    if (registry->count >= GW_NODE_LIMIT)
        return gw_fail(error, GW_EXHAUSTED, "there are already %d nodes", GW_NODE_LIMIT);
    return GW_OK;
}

static uint64_t host_of(const Gw__Register *asked, const char *origin) {
    gw_address address;
    gw_error unused;
    bool is_advertised = asked->role == GW__ROLE__ROLE_SERVER &&
                         gw_address_parse(asked->address, &address, &unused) == GW_OK;
    const char *name = asked->host[0] ? asked->host : is_advertised ? address.host : origin;
    return gw_digest_memory(name, strlen(name), 0);
}

gw_status gw_registry_add(gw_registry *registry, gw_peer peer, const char *host,
                          const Gw__Register *asked, gw_node **out, gw_error *error) {
    GW_TRY(check(registry, asked, error));
    GW_TRY(gw_reserve(&registry->nodes, &registry->capacity, registry->count + 1, sizeof(void *),
                      error));
    gw_node *node;
    GW_TRY(GW_NEW(node, 1, error));
    *node = (gw_node){.peer = peer,
                      .process_id = asked->process_id,
                      .role = asked->role,
                      .keeps_first_plan = asked->role == GW__ROLE__ROLE_LIBRARY && !asked->recovers,
                      .paces = asked->paces,
                      .host = host_of(asked, host),
                      .names_host = asked->host[0] != 0,
                      .is_draining = asked->is_draining,
                      .is_hung = asked->is_hung,
                      .away_ms = (int64_t)GW_MIN(asked->away_ms, INT32_MAX),
                      .memory_bytes = asked->memory_bytes,
                      .weight = asked->weight};
    name_node(registry, node, asked->name);
    gw_format(node->address, sizeof node->address, "%s",
              node->role == GW__ROLE__ROLE_SERVER ? asked->address : host);
    gw_format(node->device, sizeof node->device, "%s", asked->device);
    gw_format(node->label, sizeof node->label, "%s (%s)", node->name, node->address);
    for (size_t i = 0; i < asked->n_codecs; i++)
        if ((unsigned)asked->codecs[i] < GW_CODEC_COUNT)
            node->codecs |= 1U << asked->codecs[i];

    size_t at = position_of(registry, peer);
    memmove(registry->nodes + at + 1, registry->nodes + at,
            (registry->count++ - at) * sizeof(void *));
    *out = registry->nodes[at] = node;
    return GW_OK;
}

void gw_registry_remove(gw_registry *registry, gw_node *node) {
    size_t at = position_of(registry, node->peer);
    memmove(registry->nodes + at, registry->nodes + at + 1,
            (--registry->count - at) * sizeof(void *));
    gw_wire_free(node->pending_join);
    free(node);
}

void gw_registry_free(gw_registry *registry) {
    while (registry->count > 0)
        gw_registry_remove(registry, registry->nodes[registry->count - 1]);
    free(registry->nodes);
    *registry = (gw_registry){0};
}

Gw__NodeStatus gw_node_status(gw_node *node, int64_t now_ms) {
    Gw__NodeStatus status = GW__NODE_STATUS__INIT;
    status.slots = node->job ? node->member.slot_count : 0;
    status.name = node->name;
    status.role = node->role;
    status.state = node->is_draining                  ? GW__NODE_STATE__NODE_STATE_DRAINING
                   : status.slots || node->plan_count ? GW__NODE_STATE__NODE_STATE_WORKING
                   : node->job                        ? GW__NODE_STATE__NODE_STATE_JOINING
                                                      : GW__NODE_STATE__NODE_STATE_IDLE;
    status.address = node->address;
    status.silent_seconds = (double)(now_ms - node->heard_ms) / 1e3;
    status.device = node->device;
    status.compute_seconds = status.slots ? (double)node->member.compute_us / 1e6 : 0;
    status.is_slow = node->job && node->member.is_slow;
    status.send_rate = node->link.rates[GW_SENDING];
    status.receive_rate = node->link.rates[GW_RECEIVING];
    status.has_slow_link = node->link.slow_rate > 0;
    status.share = node->plan_count ? node->link.share : 0;
    status.weight = node->weight;
    status.memory_bytes = node->memory_bytes;
    status.memory_reserved = node->memory_reserved;
    return status;
}
