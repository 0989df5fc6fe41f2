/* How the two ends of a stream agree on shared memory, and refer to it.
 *
 * The ends talk in notes, each of which is the first field of a message:
 *   1. The client's first message says where the client is. Other servers ignore that field.
 *   2. A server in the same place offers a region, in a message that holds nothing else.
 *   3. Once the client has opened it, either end may cut a message off before its payload's bytes,
 *      and say where in the region those are. */
#pragma once

#include "common/rpc/region.h"

/* Containers and network namespaces stand for hosts of their own, so they share nothing. */
typedef struct gw_place {
    char boot_id[36];
    uint32_t namespace_device, namespace_inode;
} gw_place;

typedef enum gw_note_kind {
    GW_NOTE_PLACE = 1,
    GW_NOTE_OFFER,
    GW_NOTE_SPAN
} gw_note_kind;

/* As it is on the wire: field 20, of type bytes. Only ends on one machine read its numbers. */
typedef struct gw_note {
    uint8_t tag_and_length[3];
    uint8_t kind;
    union {
        gw_place place;
        gw_region_offer offer;
        gw_region_span span;
    };
} gw_note;

static inline gw_note gw_note_of(gw_note_kind kind) {
    return (gw_note){{0xa2, 0x01, sizeof(gw_note) - 3}, (uint8_t)kind};
}
