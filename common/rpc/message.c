/* Between gRPC's byte buffers and protobuf messages, without copying payloads. */
#include <string.h>

#include "common/base/memory.h"
#include "common/rpc/internal.h"

struct gw_message {
    gw_loop *loop;
    gw_message *next_spare;
    grpc_byte_buffer *buffer;
    gw_piece *pieces;
    size_t piece_capacity;
    gw_reader reader;
    gw_region *region; /* holds the last piece, or is NULL */
    gw_region_span span;
};

gw_status gw_message_wrap(gw_loop *loop, grpc_byte_buffer *buffer, gw_message **out,
                          gw_error *error) {
    gw_message *message = loop->spare_messages;
    if (message) {
        loop->spare_messages = message->next_spare;
    } else if (GW_NEW(message, 1, error) != GW_OK) {
        grpc_byte_buffer_destroy(buffer);
        return GW_EXHAUSTED;
    }
    message->loop = loop;
    message->buffer = buffer;
    message->region = NULL;
    grpc_slice_buffer *slices = &buffer->data.raw.slice_buffer;
    if (gw_reserve(&message->pieces, &message->piece_capacity, slices->count + 1, sizeof(gw_piece),
                   error) != GW_OK) {
        gw_message_release(message);
        return GW_EXHAUSTED;
    }
    for (size_t i = 0; i < slices->count; i++)
        message->pieces[i] = (gw_piece){GRPC_SLICE_START_PTR(slices->slices[i]),
                                        GRPC_SLICE_LENGTH(slices->slices[i])};
    message->reader = (gw_reader){.piece = message->pieces, .remaining = slices->length};
    *out = message;
    return GW_OK;
}

void gw_message_skip(gw_message *message, size_t bytes) {
    gw_reader_take(&message->reader, NULL, bytes);
}

gw_status gw_message_append_shared(gw_message *message, gw_region *region, gw_region_span span,
                                   gw_error *error) {
    gw_piece *last = &message->pieces[message->buffer->data.raw.slice_buffer.count];
    GW_TRY(gw_region_find(region, span, last, error));
    message->reader.remaining += last->size;
    message->region = gw_region_hold(region);
    message->span = span;
    return GW_OK;
}

void gw_message_release(gw_message *message) {
    if (!message)
        return;
    if (message->region)
        gw_region_free(message->region, message->span);
    gw_region_release(message->region);
    grpc_byte_buffer_destroy(message->buffer);
    message->next_spare = message->loop->spare_messages;
    message->loop->spare_messages = message;
}

void gw_message_free_spares(gw_loop *loop) {
    while (loop->spare_messages) {
        gw_message *message = loop->spare_messages;
        loop->spare_messages = message->next_spare;
        free(message->pieces);
        free(message);
    }
}

gw_reader gw_message_reader(const gw_message *message) {
    return message->reader;
}

static void end_loan(void *loan) {
    GW_NOTE_HANDOVER(acquire, loan);
    gw_loan_end(loan);
}

grpc_byte_buffer *gw_message_pack(const ProtobufCMessage *message, gw_loan *payload) {
    uint8_t prefix[11] = {GW_PAYLOAD_FIELD << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED};
    size_t prefix_bytes = 0, slice_count = 1;
    grpc_slice slices[2];
    if (payload) {
        size_t length = payload->memory.size;
        for (prefix_bytes = 1; length >= 0x80; length >>= 7)
            prefix[prefix_bytes++] = (uint8_t)(length | 0x80);
        prefix[prefix_bytes++] = (uint8_t)length;
        atomic_fetch_add(&payload->holders, 1);
        GW_NOTE_HANDOVER(release, payload);
        slices[slice_count++] = grpc_slice_new_with_user_data(
            (void *)payload->memory.bytes, payload->memory.size, end_loan, payload);
    }
    slices[0] = grpc_slice_malloc(protobuf_c_message_get_packed_size(message) + prefix_bytes);
    uint8_t *start = GRPC_SLICE_START_PTR(slices[0]);
    memcpy(start + protobuf_c_message_pack(message, start), prefix, prefix_bytes);
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(slices, slice_count);
    for (size_t i = 0; i < slice_count; i++)
        grpc_slice_unref(slices[i]);
    return buffer;
}
