/* A registered process, as the coordinator knows it. */
#pragma once

#include "common/base/text.h"
#include "common/codec/codec.h"
#include "common/rpc/address.h"
#include "server/coordinator/effects.h"

typedef struct gw_node {
    gw_peer peer;
    uint64_t process_id;
    Gw__Role role;
    char name[GW_NAME_BYTES];
    char label[GW_NAME_BYTES + 64]; /* for messages: "worker-3 (10.0.0.7)" */
    uint32_t codecs;                /* a bit for each */
    bool welcomed;                  /* a server is not, until it has been dialled back */
    int64_t heard_ms;

    char address[GW_ADDRESS_BYTES]; /* a server's */
    double weight;

    char device[64]; /* a worker's */
    struct gw_job *job;
    uint32_t member; /* its index there */
} gw_node;

static inline bool gw_node_knows_codec(const gw_node *node, gw_codec codec) {
    return node->codecs >> codec & 1;
}
