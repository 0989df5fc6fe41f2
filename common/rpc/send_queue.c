#include "common/rpc/send_queue.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

/* Bounds the messages that were copied. Whoever lends memory bounds its own loans. */
#define BACKLOG_LIMIT_BYTES (2 * GW_MESSAGE_LIMIT_BYTES)

static gw_status make_room(gw_send_queue *queue, gw_error *error) {
    if (queue->copied_bytes > BACKLOG_LIMIT_BYTES)
        return gw_fail(error, GW_EXHAUSTED, "it has left %s of messages unread",
                       gw_bytes_text((double)queue->copied_bytes).text);
    if (queue->sent > 0 && 2 * queue->sent >= queue->queued) {
        queue->queued -= queue->sent;
        memmove(queue->items, queue->items + queue->sent, queue->queued * sizeof(gw_outgoing));
        queue->sent = 0;
    }
    return gw_reserve(&queue->items, &queue->capacity, queue->queued + 1, sizeof(gw_outgoing),
                      error);
}

gw_status gw_send_queue_push(gw_send_queue *queue, grpc_byte_buffer *buffer, size_t lent_bytes,
                             gw_error *error) {
    if (make_room(queue, error) != GW_OK) {
        grpc_byte_buffer_destroy(buffer);
        return GW_EXHAUSTED;
    }
    size_t copied_bytes = sizeof *buffer + grpc_byte_buffer_length(buffer) - lent_bytes;
    queue->items[queue->queued++] = (gw_outgoing){buffer, copied_bytes, lent_bytes};
    queue->copied_bytes += copied_bytes;
    gw_limited_call_queued(queue->limited, copied_bytes);
    return GW_OK;
}

gw_outgoing *gw_send_queue_first(gw_send_queue *queue) {
    return queue->sent < queue->queued ? &queue->items[queue->sent] : NULL;
}

static void drop(gw_send_queue *queue, const gw_outgoing *gone, bool was_read) {
    grpc_byte_buffer_destroy(gone->buffer);
    queue->copied_bytes -= gone->copied_bytes;
    gw_limited_call_dequeued(queue->limited, gone->copied_bytes, was_read);
}

void gw_send_queue_pop(gw_send_queue *queue) {
    drop(queue, &queue->items[queue->sent++], true);
}

void gw_send_queue_truncate(gw_send_queue *queue, size_t kept) {
    while (queue->queued > queue->sent + kept)
        drop(queue, &queue->items[--queue->queued], false);
}

void gw_send_queue_free(gw_send_queue *queue) {
    for (size_t i = queue->sent; i < queue->queued; i++)
        grpc_byte_buffer_destroy(queue->items[i].buffer);
    free(queue->items);
}
