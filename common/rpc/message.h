/* A received message, still in the pieces in which it arrived. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdalign.h>

#include "common/base/numbers.h"
#include "common/rpc/loop.h"

#define GW_MESSAGE_LIMIT_BYTES (32 * GW_MIB)

/* The number of the `bytes` field that is sent and received without copying. */
#define GW_PAYLOAD_FIELD 15

typedef struct gw_message gw_message;

/* Call on the loop's thread. Until then any thread may read the message. */
void gw_message_release(gw_message *message);
gw_reader gw_message_reader(const gw_message *message);

/* Holds unpacked messages. Small ones need no allocation, and no message can take more than a
 * fixed amount, however many tiny fields it has. Call gw_arena_init, and always gw_arena_clear. */
typedef struct gw_arena {
    size_t used, total;
    struct gw_arena_block *blocks;
    alignas(16) uint8_t first[2048];
} gw_arena;

void gw_arena_init(gw_arena *arena);
void gw_arena_clear(gw_arena *arena);

/* NULL, with `error` set, if the bytes are not such a message. With `payload`, the payload field is
 * left out of the result and `*payload` reads it in place. */
void *gw_unpack(gw_reader bytes, const ProtobufCMessageDescriptor *type, gw_arena *arena,
                gw_reader *payload, gw_error *error);
