#include "common/artifact/piece_server.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"

/* Pieces that have been read and have not yet left, over all of the process's pullers. */
#define BUFFER_LIMIT_BYTES (16 * GW_MIB)
/* The buffers of frozen or slow pullers count separately, or a few would block all others. */
#define OVERDUE_LIMIT_BYTES (32 * GW_MIB)
/* The limit on overdue buffers when sending has stalled all the same. */
#define STALLED_LIMIT_BYTES (256 * GW_MIB)
#define DIGESTS_AT_ONCE 8192U

enum {
    PULLER_LIMIT = 8192,
    BUFFERS_AT_ONCE = 2, /* one is read while the other leaves */
    REQUEST_LIMIT = 2 * GW_WINDOW_LIMIT,
    OVERDUE_MS = 500,
    STOPPED_MS = 3000
};

typedef struct piece_request {
    uint32_t piece;
    bool is_suspect; /* it arrived damaged, so it is to be checked and offered again */
} piece_request;

struct gw_puller {
    gw_send_pool *pool;
    gw_piece_server *server; /* NULL until it has named an artifact */
    gw_puller *next;
    gw_stream *stream;           /* NULL once it has ended */
    gw_coordinator_call *upload; /* if the stream is that of an upload */
    bool has_listing, is_sending_manifest;
    uint32_t digests_sent;
    gw_loan manifest;
    piece_request requests[REQUEST_LIMIT]; /* a ring */
    uint32_t requests_taken, requests_queued, buffers;
    size_t buffer_bytes, overdue_bytes; /* its shares of the pool's */
    int64_t served_ms;                  /* when it last got a buffer */
    uint64_t last_request;              /* by the pool's `request_count` */
    gw_task turn;                       /* queued while it waits for the pool's budget */
};

/* A piece, from the read until the network has sent it. */
typedef struct send_buffer {
    gw_disk_task task;
    gw_puller *puller;
    piece_request request;
    gw_piece_buffer *memory;
    gw_loan loan;
} send_buffer;

static void free_if_unused(gw_puller *puller) {
    if (puller->stream || puller->is_sending_manifest || puller->buffers > 0 || puller->turn.queued)
        return;
    puller->pool->puller_count--;
    if (puller->server) {
        puller->server->puller_count--;
        gw_lifecycle_wake(puller->server->life);
    }
    free(puller);
}

static gw_puller **list_of(const gw_puller *puller) {
    return puller->server ? &puller->server->pullers : &puller->pool->unidentified;
}

static void attach(gw_puller *puller, gw_piece_server *server) {
    puller->server = server;
    puller->next = *list_of(puller);
    *list_of(puller) = puller;
    if (server) {
        server->puller_count++;
        gw_lifecycle_wake(server->life);
    }
}

static void detach(gw_puller *puller) {
    gw_puller **link = list_of(puller);
    while (*link != puller)
        link = &(*link)->next;
    *link = puller->next;
}

static void mark_overdue(gw_puller *puller) {
    puller->pool->buffer_bytes -= puller->buffer_bytes;
    puller->pool->overdue_bytes += puller->buffer_bytes;
    puller->overdue_bytes += puller->buffer_bytes;
    puller->buffer_bytes = 0;
}

/* With a NULL `why`, the stream ends without waiting for the puller to read what is queued. */
static void end(gw_puller *puller, const gw_error *why) {
    detach(puller);
    if (puller->pool->overdue_bytes + puller->buffer_bytes <= STALLED_LIMIT_BYTES)
        mark_overdue(puller);
    if (puller->upload || !why)
        gw_stream_abort(puller->stream);
    else
        gw_stream_close(puller->stream, why);
    if (puller->upload)
        gw_coordinator_call_ended(puller->upload, why);
    puller->stream = NULL;
    free_if_unused(puller);
}

static void deliver(gw_puller *puller, Gw__DeliveryKind kind, uint32_t piece, gw_loan *payload) {
    Gw__Delivery delivery = GW__DELIVERY__INIT;
    delivery.kind = kind;
    delivery.is_private = kind == GW__DELIVERY_KIND__DELIVERY_KIND_LISTING &&
                          puller->server->content->listing.is_private;
    delivery.piece = piece;
    if (payload == &puller->manifest)
        delivery.checksum = gw_digest(gw_reader_of(&payload->memory), 0);
    gw_stream_send(puller->stream, &delivery.base, payload);
}

static void offer(gw_puller *puller, uint32_t first, uint32_t count) {
    Gw__Delivery delivery = GW__DELIVERY__INIT;
    delivery.kind = GW__DELIVERY_KIND__DELIVERY_KIND_OFFER;
    delivery.piece = first / 8 * 8;
    delivery.payload = (ProtobufCBinaryData){GW_DIVIDE_UP(first + count, 8) - first / 8,
                                             (uint8_t *)puller->server->content->held + first / 8};
    gw_stream_send(puller->stream, &delivery.base, NULL);
}

static void offer_to_all(gw_piece_server *server, uint32_t first, uint32_t count) {
    for (gw_puller *puller = server->pullers; puller && count > 0; puller = puller->next)
        if (puller->has_listing)
            offer(puller, first, count);
}

void gw_piece_server_relay(gw_piece_server *server, gw_piece_buffer *buffer) {
    if (server->pullers)
        gw_piece_cache_keep(&server->cache, buffer, server->content->has_long_manifest);
    offer_to_all(server, buffer->piece, 1);
}

static void pump(void *context);

static void manifest_returned(void *context) {
    ((gw_puller *)context)->is_sending_manifest = false;
    pump(context);
}

static void lend_manifest(gw_puller *puller, Gw__DeliveryKind kind, gw_piece part) {
    puller->is_sending_manifest = true;
    puller->manifest.returned = (gw_task){manifest_returned, puller};
    gw_loan_begin(&puller->manifest, puller->server->life->context->loop, part);
    deliver(puller, kind, puller->digests_sent, &puller->manifest);
    gw_loan_end(&puller->manifest);
}

static void send_manifest(gw_puller *puller) {
    const gw_content *content = puller->server->content;
    uint32_t count = GW_MIN(content->digest_count - puller->digests_sent, DIGESTS_AT_ONCE);
    if (!content->is_listed || puller->is_sending_manifest)
        return;
    if (!puller->has_listing) {
        puller->has_listing = true;
        lend_manifest(puller, GW__DELIVERY_KIND__DELIVERY_KIND_LISTING, content->listing.packed);
        offer(puller, 0, content->listing.piece_count);
    } else if (count > 0) {
        lend_manifest(
            puller, GW__DELIVERY_KIND__DELIVERY_KIND_DIGESTS,
            (gw_piece){content->digests[puller->digests_sent].bytes, count * sizeof(gw_sha256)});
        puller->digests_sent += count;
    }
}

static void give_turns(gw_send_pool *pool) {
    for (gw_task *turn; pool->buffer_bytes < BUFFER_LIMIT_BYTES &&
                        (turn = gw_task_queue_pop(&pool->waiting_for_buffers));)
        turn->run(turn->context);
}

static void buffer_returned(void *context) {
    send_buffer *sent = context;
    gw_puller *puller = sent->puller;
    gw_send_pool *pool = puller->pool;
    size_t bytes = sent->memory->capacity;
    if (puller->overdue_bytes > 0) {
        puller->overdue_bytes -= bytes;
        pool->overdue_bytes -= bytes;
    } else {
        puller->buffer_bytes -= bytes;
        pool->buffer_bytes -= bytes;
    }
    pool->returned_ms = gw_now_ms();
    gw_piece_buffer_release(sent->memory);
    free(sent);
    give_turns(pool);
    puller->buffers--;
    pump(puller);
}

static gw_status read_piece(void *owner, gw_error *error) {
    send_buffer *buffer = owner;
    gw_local_copy *copy = buffer->puller->server->copy;
    uint32_t piece = buffer->request.piece;
    bool is_intact = true;
    GW_TRY(gw_storage_read(&copy->storage, piece, buffer->memory->bytes, error));
    if (buffer->request.is_suspect)
        GW_TRY(gw_content_verify(copy->content, piece, buffer->memory->bytes, &is_intact, error));
    if (is_intact)
        return GW_OK;
    return gw_fail(error, GW_INVALID, "in %.200s, %s changed while it was being sent",
                   copy->storage.path.text, gw_piece_label_of(&copy->content->listing, piece).text);
}

static void send_piece(void *owner, const gw_error *outcome) {
    send_buffer *buffer = owner;
    gw_puller *puller = buffer->puller;
    gw_piece_server *server = puller->server;
    uint32_t piece = buffer->request.piece;
    if (outcome->status != GW_OK)
        gw_local_copy_lose(server->copy, piece, outcome);
    bool is_open = puller->stream && !gw_lifecycle_has_stopped(server->life);
    buffer->loan.returned = (gw_task){buffer_returned, buffer};
    gw_loan_begin(&buffer->loan, server->life->context->loop,
                  (gw_piece){buffer->memory->bytes, buffer->memory->size});
    if (is_open && buffer->request.is_suspect) {
        offer(puller, piece, 1);
    } else if (is_open && outcome->status == GW_OK) {
        deliver(puller, GW__DELIVERY_KIND__DELIVERY_KIND_PIECE, piece, &buffer->loan);
        server->bytes_sent += buffer->memory->size;
        gw_artifact_context_note_progress(server->life->context);
    } else if (is_open) {
        deliver(puller, GW__DELIVERY_KIND__DELIVERY_KIND_LOST, piece, NULL);
    }
    gw_loan_end(&buffer->loan);
}

/* If memory has run out, the puller is told that the piece is lost, and asks elsewhere. */
static void serve_request(gw_puller *puller, piece_request next) {
    gw_piece_server *server = puller->server;
    const gw_listing *listing = &server->content->listing;
    gw_error error;
    gw_piece_buffer *cached = NULL, *memory = NULL;
    send_buffer *buffer;
    if (gw_bits_has(server->content->held, next.piece)) {
        cached = gw_piece_cache_find(&server->cache, next.piece, next.is_suspect);
        memory =
            cached ? cached : gw_piece_buffer_create(&server->cache, listing, next.piece, &error);
    }
    if (!memory || GW_NEW(buffer, 1, &error) != GW_OK) {
        gw_piece_buffer_release(memory);
        if (!next.is_suspect)
            deliver(puller, GW__DELIVERY_KIND__DELIVERY_KIND_LOST, next.piece, NULL);
        return;
    }
    *buffer = (send_buffer){{read_piece, send_piece, buffer}, puller, next, memory};
    puller->buffers++;
    puller->served_ms = server->life->now_ms;
    puller->buffer_bytes += memory->capacity;
    puller->pool->buffer_bytes += memory->capacity;
    if (cached)
        send_piece(buffer, &buffer->task.outcome);
    else
        gw_disk_task_start(&buffer->task, server->life, server->life->context->read_lane);
}

static void pump(void *context) {
    gw_puller *puller = context;
    if (!puller->stream || gw_lifecycle_has_stopped(puller->server->life)) {
        free_if_unused(puller);
        return;
    }
    send_manifest(puller);
    while (puller->requests_taken != puller->requests_queued && puller->buffers < BUFFERS_AT_ONCE) {
        if (puller->pool->buffer_bytes >= BUFFER_LIMIT_BYTES) {
            gw_task_queue_push(&puller->pool->waiting_for_buffers, &puller->turn);
            return;
        }
        serve_request(puller, puller->requests[puller->requests_taken++ % REQUEST_LIMIT]);
    }
}

/* On a busy link every buffer is late, but some keep coming back. If none does while other pullers
 * wait, those that hold the buffers have stopped, and are ended once the overdue limit is full. */
static void check_overdue(gw_puller *puller) {
    gw_send_pool *pool = puller->pool;
    int64_t late_ms = puller->server->life->now_ms - puller->served_ms;
    bool is_stalled =
        pool->waiting_for_buffers.first && gw_now_ms() - pool->returned_ms >= OVERDUE_MS;
    size_t limit_bytes = is_stalled ? STALLED_LIMIT_BYTES : OVERDUE_LIMIT_BYTES;
    if (late_ms < OVERDUE_MS || puller->buffers == 0)
        return;
    if (pool->overdue_bytes + puller->buffer_bytes <= limit_bytes)
        mark_overdue(puller);
    else if (is_stalled && late_ms >= STOPPED_MS && !puller->upload)
        end(puller, NULL);
}

void gw_piece_server_advance(gw_piece_server *server) {
    uint32_t checked = server->copy->pieces_checked;
    offer_to_all(server, server->pieces_offered, checked - server->pieces_offered);
    server->pieces_offered = checked;
    for (gw_puller *puller = server->pullers, *next; puller; puller = next) {
        next = puller->next;
        send_manifest(puller);
        check_overdue(puller);
    }
    give_turns(server->pool);
    if (!server->pullers && server->life->phase >= GW_ARTIFACT_WHOLE)
        gw_piece_cache_clear(&server->cache);
}

static gw_status queue_requests(gw_puller *puller, const uint32_t *pieces, size_t count,
                                bool are_suspect, gw_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (!puller->has_listing || pieces[i] >= puller->server->content->listing.piece_count)
            return gw_fail(error, GW_UNREACHABLE, "there is no piece %u", pieces[i]);
        if (puller->requests_queued - puller->requests_taken == REQUEST_LIMIT)
            return gw_fail(error, GW_UNREACHABLE, "over %d pieces were asked for at once",
                           REQUEST_LIMIT);
        puller->requests[puller->requests_queued++ % REQUEST_LIMIT] =
            (piece_request){pieces[i], are_suspect};
    }
    return GW_OK;
}

static gw_status identify(gw_puller *puller, const char *name, gw_error *error) {
    gw_piece_server *found = puller->pool->servers;
    while (found && (strcmp(found->life->spec.name, name) != 0 || !found->life->spec.is_shared ||
                     gw_lifecycle_has_stopped(found->life)))
        found = found->next;
    if (!found)
        return gw_fail(error, GW_UNREACHABLE, "it is not sharing %.100s", name);
    detach(puller);
    attach(puller, found);
    return GW_OK;
}

static gw_status take_request(gw_puller *puller, const Gw__PullRequest *request, gw_error *error) {
    if (!puller->server)
        GW_TRY(identify(puller, request->name, error));
    puller->last_request = ++puller->pool->request_count;
    if (puller->upload)
        gw_coordinator_call_answered(puller->upload);
    GW_TRY(queue_requests(puller, request->pieces, request->n_pieces, false, error));
    return queue_requests(puller, request->suspects, request->n_suspects, true, error);
}

static void received(void *context, gw_message *message) {
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__PullRequest *request =
        gw_unpack(gw_message_reader(message), &gw__pull_request__descriptor, &arena, NULL, &error);
    gw_message_release(message);
    if (request && take_request(context, request, &error) == GW_OK)
        pump(context);
    else
        end(context, &error);
    gw_arena_clear(&arena);
}

static void ended(void *context, const gw_error *why) {
    ((gw_puller *)context)->stream = NULL;
    end(context, why);
}

/* Ends the puller that has asked for nothing for longest. If it still wants pieces it calls again.
 */
static void make_room(gw_send_pool *pool) {
    gw_puller *idlest = NULL;
    for (gw_piece_server *server = pool->servers; server; server = server->next)
        for (gw_puller *puller = server->pullers; puller; puller = puller->next)
            if (!puller->upload && (!idlest || puller->last_request < idlest->last_request))
                idlest = puller;
    if (idlest)
        end(idlest, NULL);
}

static gw_status add_puller(gw_send_pool *pool, gw_piece_server *server, gw_stream *stream,
                            gw_coordinator_call *upload, gw_error *error) {
    static const gw_stream_handler handler = {received, ended};
    gw_puller *puller;
    if (pool->puller_count >= PULLER_LIMIT)
        make_room(pool);
    if (pool->puller_count >= 2 * PULLER_LIMIT) /* the network still holds those that have ended */
        return gw_fail(error, GW_UNREACHABLE, "it is serving %u others", pool->puller_count);
    GW_TRY(GW_NEW(puller, 1, error));
    *puller = (gw_puller){pool, .stream = stream, .upload = upload,
                          .last_request = ++pool->request_count, .turn = {pump, puller}};
    pool->puller_count++;
    attach(puller, server);
    gw_stream_handle(stream, &handler, puller);
    return GW_OK;
}

void gw_piece_server_upload(gw_piece_server *server, gw_coordinator_call *call) {
    gw_error error;
    if (add_puller(server->pool, server, call->stream, call, &error) != GW_OK) {
        gw_stream_abort(call->stream);
        gw_coordinator_call_ended(call, &error);
    }
}

void gw_piece_server_accept(gw_piece_server *server, gw_stream *stream) {
    gw_error error = server->life->fault;
    if (gw_lifecycle_has_stopped(server->life) ||
        add_puller(server->pool, server, stream, NULL, &error))
        gw_stream_close(stream, &error);
}

void gw_send_pool_accept(void *pool, gw_stream *stream) {
    gw_error error;
    if (add_puller(pool, NULL, stream, NULL, &error) != GW_OK)
        gw_stream_close(stream, &error);
}

static void end_all(gw_puller *list, const gw_error *why) {
    for (gw_puller *next; list; list = next) {
        next = list->next;
        end(list, why);
    }
}

void gw_send_pool_close(gw_send_pool *pool) {
    end_all(pool->unidentified, &(gw_error){GW_UNREACHABLE, "it shut down"});
}

void gw_piece_server_open(gw_piece_server *server, gw_send_pool *pool, gw_local_copy *copy) {
    *server = (gw_piece_server){pool, copy->life, copy->content, copy, pool->servers};
    pool->servers = server;
}

void gw_piece_server_close(gw_piece_server *server, const gw_error *why) {
    gw_piece_server **link = &server->pool->servers;
    while (*link && *link != server)
        link = &(*link)->next;
    if (*link)
        *link = server->next;
    end_all(server->pullers, why);
}
