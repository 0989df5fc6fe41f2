#include "server/coordinator/roster.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"

static size_t position_of(const gw_roster *roster, gw_peer peer) {
    size_t low = 0, high = roster->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (roster->nodes[middle]->peer < peer)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

gw_node *gw_roster_find(const gw_roster *roster, gw_peer peer) {
    size_t at = position_of(roster, peer);
    return at < roster->count && roster->nodes[at]->peer == peer ? roster->nodes[at] : NULL;
}

static gw_status check(const gw_roster *roster, const Gw__Register *asked, gw_error *error) {
    gw_address address;
    if (asked->protocol_version != GW_PROTOCOL_VERSION)
        return gw_fail(error, GW_INVALID, "it speaks protocol version %u, and the coordinator %d",
                       asked->protocol_version, GW_PROTOCOL_VERSION);
    if (asked->process_id == 0 || asked->role < GW__ROLE__ROLE_SERVER ||
        asked->role > GW__ROLE__ROLE_LIBRARY)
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
    if (roster->count >= GW_NODE_LIMIT)
        return gw_fail(error, GW_EXHAUSTED, "there are already %d nodes", GW_NODE_LIMIT);
    for (size_t i = 0; i < roster->count; i++) /* it will try again, once that lease has run out */
        if (roster->nodes[i]->process_id == asked->process_id)
            return gw_fail(error, GW_UNREACHABLE, "this process's earlier session is still open");
    return GW_OK;
}

gw_status gw_roster_add(gw_roster *roster, gw_peer peer, const char *host,
                        const Gw__Register *asked, gw_node **out, gw_error *error) {
    static const char *const stems[] = {"", "server", "worker", "client"};
    GW_TRY(check(roster, asked, error));
    GW_TRY(gw_reserve(&roster->nodes, &roster->capacity, roster->count + 1, sizeof(void *), error));
    gw_node *node;
    GW_TRY(GW_NEW(node, 1, error));
    *node = (gw_node){.peer = peer,
                      .process_id = asked->process_id,
                      .role = asked->role,
                      .weight = asked->weight};
    if (asked->name[0])
        gw_format(node->name, sizeof node->name, "%s", asked->name);
    else
        gw_format(node->name, sizeof node->name, "%s-%u", stems[node->role],
                  ++roster->named[node->role]);
    for (size_t i = 0; i < roster->count; i++) /* a name in a message must mean one node */
        if (strcmp(roster->nodes[i]->name, node->name) == 0)
            gw_format(node->name, sizeof node->name, "%.40s.%" PRIu64, roster->nodes[i]->name,
                      peer);
    gw_format(node->address, sizeof node->address, "%s", asked->address);
    gw_format(node->device, sizeof node->device, "%s", asked->device);
    gw_format(node->label, sizeof node->label, "%s (%s)", node->name,
              node->role == GW__ROLE__ROLE_SERVER ? node->address : host);
    for (size_t i = 0; i < asked->n_codecs; i++)
        if ((unsigned)asked->codecs[i] < GW_CODEC_COUNT)
            node->codecs |= 1U << asked->codecs[i];

    size_t at = position_of(roster, peer);
    memmove(roster->nodes + at + 1, roster->nodes + at, (roster->count++ - at) * sizeof(void *));
    *out = roster->nodes[at] = node;
    return GW_OK;
}

void gw_roster_remove(gw_roster *roster, gw_node *node) {
    size_t at = position_of(roster, node->peer);
    memmove(roster->nodes + at, roster->nodes + at + 1, (--roster->count - at) * sizeof(void *));
    free(node);
}

void gw_roster_free(gw_roster *roster) {
    for (size_t i = 0; i < roster->count; i++)
        free(roster->nodes[i]);
    free(roster->nodes);
    *roster = (gw_roster){0};
}

uint32_t gw_roster_available(const gw_roster *roster, Gw__Role role, gw_codec codec,
                             gw_node **out) {
    uint32_t count = 0;
    for (size_t i = 0; i < roster->count; i++) {
        gw_node *node = roster->nodes[i];
        if (node->role == role && node->welcomed && !node->job && gw_node_knows_codec(node, codec))
            out[count++] = node;
    }
    return count;
}
