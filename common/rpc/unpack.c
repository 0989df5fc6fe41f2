/* Decoding protobuf from a peer, within a memory limit. */
#include <stdlib.h>

#include "common/rpc/message.h"

#define ARENA_LIMIT_BYTES (4 * GW_MESSAGE_LIMIT_BYTES)
#define HEADER_LIMIT_BYTES 256
#define DEPTH_LIMIT 16

struct gw_arena_block {
    alignas(16) struct gw_arena_block *next;
};

void gw_arena_init(gw_arena *arena) {
    arena->used = arena->total = 0;
    arena->blocks = NULL;
}

void gw_arena_clear(gw_arena *arena) {
    while (arena->blocks) {
        struct gw_arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
    gw_arena_init(arena);
}

static void *arena_allocate(void *context, size_t bytes) {
    gw_arena *arena = context;
    bytes = GW_ROUND_UP(GW_MIN(bytes, ARENA_LIMIT_BYTES), 16);
    if (bytes <= sizeof arena->first - arena->used) {
        arena->used += bytes;
        return arena->first + arena->used - bytes;
    }
    arena->total += bytes + 2 * sizeof(struct gw_arena_block); /* malloc has a header too */
    struct gw_arena_block *block =
        arena->total <= ARENA_LIMIT_BYTES ? malloc(sizeof *block + bytes) : NULL;
    if (!block)
        return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    return block + 1;
}

static void arena_keep(void *context, void *memory) {
}

static bool take_varint(gw_reader *in, uint64_t *value) {
    *value = 0;
    for (unsigned shift = 0; shift < 64 && in->remaining > 0; shift += 7) {
        uint8_t byte;
        gw_reader_take(in, &byte, 1);
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Steps over a field's tag and any length or varint, and says how many bytes of it are left. */
static bool take_field_start(gw_reader *in, uint64_t *tag, uint64_t *length) {
    uint64_t ignored;
    *length = 0;
    if (!take_varint(in, tag))
        return false;
    switch (*tag & 7) {
    case PROTOBUF_C_WIRE_TYPE_VARINT:
        return take_varint(in, &ignored);
    case PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED:
        return take_varint(in, length) && *length <= in->remaining;
    case PROTOBUF_C_WIRE_TYPE_64BIT:
    case PROTOBUF_C_WIRE_TYPE_32BIT:
        *length = (*tag & 7) == PROTOBUF_C_WIRE_TYPE_64BIT ? 8 : 4;
        return *length <= in->remaining;
    default:
        return false;
    }
}

/* Copies every field but the payload, wherever the sender put that. */
static bool split_payload(gw_reader in, uint8_t *header, size_t *header_bytes, gw_reader *payload) {
    *payload = (gw_reader){0};
    *header_bytes = 0;
    while (in.remaining > 0) {
        gw_reader field = in;
        uint64_t tag, length;
        if (!take_field_start(&in, &tag, &length))
            return false;
        gw_reader content = {in.piece, in.offset, length};
        gw_reader_take(&in, NULL, length);
        size_t field_bytes = field.remaining - in.remaining;
        if (tag == (GW_PAYLOAD_FIELD << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)) {
            if (payload->piece) /* a second one would be held in memory, but never counted */
                return false;
            *payload = content;
        } else if (field_bytes <= HEADER_LIMIT_BYTES - *header_bytes) {
            gw_reader_take(&field, header + *header_bytes, field_bytes);
            *header_bytes += field_bytes;
        } else {
            return false;
        }
    }
    return true;
}

/* The message that `field` has at `index`, or NULL. */
static const ProtobufCMessage *inner_message(const ProtobufCMessage *outer,
                                             const ProtobufCFieldDescriptor *field, size_t index) {
    const void *member = (const char *)outer + field->offset;
    const void *quantifier = (const char *)outer + field->quantifier_offset;
    if (field->type != PROTOBUF_C_TYPE_MESSAGE)
        return NULL;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return index < *(const size_t *)quantifier ? (*(ProtobufCMessage * *const *)member)[index]
                                                   : NULL;
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(const uint32_t *)quantifier != field->id)
        return NULL;
    return index == 0 ? *(ProtobufCMessage *const *)member : NULL;
}

/* protobuf-c takes a field numbered 0 if its tag is padded, and then refuses what it packs from
 * that. Such a message could be neither copied nor stored. */
static bool has_field_zero(const ProtobufCMessage *whole) {
    struct place {
        const ProtobufCMessage *message;
        size_t field, index;
    } path[DEPTH_LIMIT], *at = path;
    *at = (struct place){whole};
    for (;;) {
        const ProtobufCMessageDescriptor *type = at->message->descriptor;
        if (at->field < type->n_fields) {
            const ProtobufCMessage *inner =
                inner_message(at->message, &type->fields[at->field], at->index++);
            GW_ASSERT(at + 1 < path + DEPTH_LIMIT);
            if (inner)
                *++at = (struct place){inner};
            else
                *at = (struct place){at->message, at->field + 1};
            continue;
        }
        for (unsigned i = 0; i < at->message->n_unknown_fields; i++)
            if (at->message->unknown_fields[i].tag == 0)
                return true;
        if (at == path)
            return false;
        at--;
    }
}

void *gw_unpack(gw_reader bytes, const ProtobufCMessageDescriptor *type, gw_arena *arena,
                gw_reader *payload, gw_error *error) {
    ProtobufCAllocator allocator = {arena_allocate, arena_keep, arena};
    size_t size = payload ? HEADER_LIMIT_BYTES : bytes.remaining;
    uint8_t *whole = arena_allocate(arena, size);
    void *message = NULL;
    if (whole && !payload)
        gw_reader_take(&bytes, whole, size);
    if (whole && (!payload || split_payload(bytes, whole, &size, payload)))
        message = protobuf_c_message_unpack(type, &allocator, size, whole);
    if (message && has_field_zero(message))
        message = NULL;
    if (!message)
        gw_error_set(error, GW_INVALID, "a %s message is malformed or too large", type->short_name);
    return message;
}
