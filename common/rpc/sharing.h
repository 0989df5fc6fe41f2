/* Moves a stream's payloads through a gw_region if both ends are on one host. The messages still
 * pass through gRPC, which keeps their order. Owned by the loop's thread. */
#pragma once

#include "common/rpc/note.h"
#include "common/rpc/writer.h"

/* All zeros for a stream that does not take part. */
typedef struct gw_sharing {
    bool reads_notes;
    bool owes_place, awaits_offer; /* at a client */
    bool awaits_place;             /* at a server */
    gw_place place;
    gw_region *region; /* or NULL */
} gw_sharing;

void gw_sharing_begin(gw_sharing *sharing, bool is_client);
void gw_sharing_end(gw_sharing *sharing);

/* Call just before `*buffer` is written. It may replace that with one that has a note, and returns
 * the copy that must come before the write. The buffer's last `lent_bytes` are its payload. */
gw_payload_copy gw_sharing_prepare(gw_sharing *sharing, grpc_byte_buffer **buffer,
                                   size_t lent_bytes);

/* Takes any note off `message`. Sets `*answer` to a buffer for the
 * caller to send, or to NULL. `*is_consumed` says that the message was only a note. */
gw_status gw_sharing_receive(gw_sharing *sharing, gw_message *message, grpc_byte_buffer **answer,
                             bool *is_consumed, gw_error *error);
