#include "common/rpc/stream.h"

#include <sys/socket.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/rpc/stream_state.h"

#define BEHIND_BYTES (256 * GW_KIB)

/* Waking a helper costs about as much as writing this. */
#define LEAST_HELPED_BYTES (16 * GW_KIB)

/* A trailer by which a client tells our own words from the transport's, which it shortens. */
#define OWN_STATUS_KEY "gradwire-status"

#define HANDSHAKE_LOOK_MS 50 /* a wait cannot be cancelled, and delays the loop's end */

void gw_stream_start_batch(gw_stream *stream, const grpc_op *operations, size_t count,
                           gw_operation *tag) {
    stream->batches++;
    GW_ASSERT(grpc_call_start_batch(stream->call, operations, count, tag, NULL) == GRPC_CALL_OK);
}

/* gRPC 1.51 keeps a connection for ever if its channel is destroyed before the server's greeting
 * comes. Connecting ends by itself within seconds, so the channel stays until then. Probes often
 * meet a frozen peer, so theirs is ended here, and even a loop that is ending waits once for that.
 */
static bool outwait_handshake(gw_stream *stream) {
    bool may_wait = !stream->loop->is_ending || (stream->probe_connected && !stream->has_outwaited);
    if (!stream->channel || !may_wait ||
        grpc_channel_check_connectivity_state(stream->channel, 0) != GRPC_CHANNEL_CONNECTING)
        return false;
    if (stream->probe_connected)
        gw_tcp_sockets_shut(stream->sockets);
    stream->has_outwaited = stream->loop->is_ending;
    stream->batches++;
    grpc_channel_watch_connectivity_state(stream->channel, GRPC_CHANNEL_CONNECTING,
                                          gw_rpc_deadline(gw_now_ms() + HANDSHAKE_LOOK_MS),
                                          stream->loop->queue, &stream->on_other);
    return true;
}

static void destroy_if_unused(gw_stream *stream) {
    if (stream->owned || stream->batches > 0 || outwait_handshake(stream))
        return;
    gw_limited_call_remove(&stream->limited);
    *(stream->previous ? &stream->previous->next : &stream->loop->streams) = stream->next;
    if (stream->next)
        stream->next->previous = stream->previous;
    gw_send_queue_free(&stream->backlog);
    grpc_metadata_array_destroy(&stream->initial_metadata);
    grpc_metadata_array_destroy(&stream->trailing_metadata);
    grpc_slice_unref(stream->details);
    grpc_slice_unref(stream->header.value);
    if (stream->call)
        grpc_call_unref(stream->call);
    if (stream->channel)
        grpc_channel_destroy(stream->channel);
    gw_tcp_sockets_release(stream->sockets);
    gw_credentials_release(stream->tls);
    gw_sharing_end(&stream->sharing);
    free(stream);
}

/* A frozen peer keeps gRPC from giving back the message in flight, but the others can be freed. */
static void drop_unsent(gw_stream *stream) {
    gw_send_queue_truncate(&stream->backlog, stream->writing);
}

static void stop_dialing(gw_stream *stream) {
    gw_takeover_watch_end(&stream->watch);
    if (!stream->dialer)
        return;
    GW_DROP(stream->dialer, gw_dialer_cancel);
    gw_loop_post(stream->loop, &stream->on_dialing_ended);
}

void gw_stream_break_off(gw_stream *stream, const gw_error *why) {
    stream->why = *why;
    stream->finished = true;
    if (!stream->is_client)
        drop_unsent(stream);
    stop_dialing(stream);
    if (stream->call)
        grpc_call_cancel_with_status(stream->call, gw_rpc_code(why->status), why->message, NULL);
}

static void read_next(gw_stream *stream) {
    if (stream->trust != TRUSTED || stream->reading || stream->read_all ||
        (stream->owned && stream->paused))
        return;
    stream->reading = true;
    grpc_op read = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming}};
    gw_stream_start_batch(stream, &read, 1, &stream->on_read);
}

static void start_write(gw_stream *stream, gw_outgoing *next) {
    gw_payload_copy copy = gw_sharing_prepare(&stream->sharing, &next->buffer, next->lent_bytes);
    bool is_helped = next->lent_bytes >= LEAST_HELPED_BYTES;
    gw_tcp_look_if_due();
    stream->writing = true;
    stream->batches++;
    stream->writer = (gw_writer){stream->call, &stream->on_write, next->buffer, copy};
    gw_writer_start(&stream->writer, is_helped ? gw_loop_next_helper(stream->loop) : NULL);
}

static void write_next(gw_stream *stream) {
    if (stream->trust != TRUSTED || stream->writing || stream->finished)
        return;
    gw_outgoing *next = gw_send_queue_first(&stream->backlog);
    if (next) {
        start_write(stream, next);
    } else if (stream->finishing) {
        stream->finished = true;
        grpc_op last = {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
        if (!stream->is_client) {
            stream->details = grpc_slice_from_copied_string(stream->why.message);
            stream->header.key = grpc_slice_from_static_string(OWN_STATUS_KEY);
            last.op = GRPC_OP_SEND_STATUS_FROM_SERVER;
            last.data.send_status_from_server.status =
                stream->code ? stream->code : gw_rpc_code(stream->why.status);
            last.data.send_status_from_server.status_details = &stream->details;
            last.data.send_status_from_server.trailing_metadata_count = 1;
            last.data.send_status_from_server.trailing_metadata = &stream->header;
        }
        gw_stream_start_batch(stream, &last, 1, &stream->on_other);
    }
}

static void enqueue(gw_stream *stream, grpc_byte_buffer *buffer, size_t lent_bytes) {
    gw_error error;
    if (stream->finished)
        grpc_byte_buffer_destroy(buffer);
    else if (gw_send_queue_push(&stream->backlog, buffer, lent_bytes, &error) != GW_OK)
        gw_stream_break_off(stream, &error);
    write_next(stream);
}

static void take_status(gw_stream *stream) {
    const grpc_metadata_array *trailers = &stream->trailing_metadata;
    bool is_ours = false;
    for (size_t i = 0; i < trailers->count; i++)
        is_ours |= grpc_slice_str_cmp(trailers->metadata[i].key, OWN_STATUS_KEY) == 0;
    gw_rpc_error(stream->code, stream->details, is_ours, &stream->why);
}

void gw_stream_complete_batch(gw_stream *stream) {
    if (stream->owned && stream->has_status && stream->trust != BEING_CHECKED &&
        !(stream->is_client && stream->reading)) {
        if (stream->why.status == GW_OK && stream->is_client)
            take_status(stream);
        else if (stream->why.status == GW_OK)
            gw_error_set(&stream->why, GW_UNREACHABLE, "the connection was closed");
        stream->owned = false;
        gw_takeover_watch_end(&stream->watch);
        if (stream->handler)
            stream->handler->ended(stream->context, &stream->why);
    }
    stream->batches--;
    destroy_if_unused(stream);
}

static void other_completed(void *context, bool succeeded) {
    gw_stream_complete_batch(context);
}

void gw_stream_dialing_ended(void *context) {
    gw_stream *stream = context;
    stream->finished = stream->has_status = true;
    gw_stream_complete_batch(stream);
}

void gw_stream_resume(gw_stream *stream) {
    if (stream->handler || !stream->owned)
        read_next(stream);
    write_next(stream);
}

static void report_connection(gw_stream *stream) {
    if (stream->probe_connected && stream->owned && stream->trust == TRUSTED)
        stream->probe_connected(stream->context);
}

void gw_stream_listener_checked(void *context) {
    gw_stream *stream = context;
    const gw_error *verdict = &stream->user_check.verdict;
    stream->trust = verdict->status == GW_OK ? TRUSTED : DISTRUSTED;
    if (stream->trust == DISTRUSTED)
        gw_stream_break_off(stream, verdict);
    gw_stream_resume(stream);
    report_connection(stream);
    gw_stream_complete_batch(stream);
}

/* Call only from a completion, whose own batch keeps the stream alive. */
static void check_listener(gw_stream *stream) {
    if (stream->trust != UNCHECKED)
        return;
    stream->trust = BEING_CHECKED;
    stream->batches++;
    if (gw_user_check_listener(&stream->user_check, &stream->address))
        gw_stream_listener_checked(stream);
}

/* The initial metadata has been sent only if the connection has been made. */
static void greeting_completed(void *context, bool succeeded) {
    gw_stream *stream = context;
    if (succeeded) {
        gw_tcp_sockets_fit(stream->sockets);
        check_listener(stream);
        report_connection(stream);
    }
    gw_stream_complete_batch(stream);
}

static void diagnosis_finished(void *context) {
    gw_stream *stream = context;
    take_status(stream);
    gw_diagnosis_end(stream->diagnosis, &stream->why);
    stream->diagnosis = NULL;
    stream->has_status = true;
    gw_stream_complete_batch(stream);
}

/* Without a connection, gRPC gives the channel's target, which is no numeric address. */
static void note_peer(gw_stream *stream) {
    if (!stream->owned || !stream->noted_peer)
        return;
    gw_address peer = gw_rpc_peer(stream->call);
    if (gw_address_family(&peer) != AF_UNSPEC)
        *stream->noted_peer = peer;
    stream->noted_peer = NULL;
}

static void status_completed(void *context, bool succeeded) {
    gw_stream *stream = context;
    stream->finished = true;
    note_peer(stream);
    /* Any other status is an answer, and counts only from a listener that is trusted. */
    if (stream->owned && stream->code != GRPC_STATUS_UNAVAILABLE &&
        stream->code != GRPC_STATUS_DEADLINE_EXCEEDED)
        check_listener(stream);
    if (stream->is_client && stream->owned && !stream->heard &&
        gw_rpc_was_turned_away(stream->code, stream->details))
        stream->diagnosis =
            gw_diagnosis_begin(stream->loop, stream->tls, &stream->address, &stream->on_diagnosis);
    if (stream->diagnosis)
        return;
    stream->has_status = true;
    gw_stream_complete_batch(stream);
}

static void write_completed(void *context, bool succeeded) {
    gw_stream *stream = context;
    gw_writer_finish(&stream->writer);
    gw_send_queue_pop(&stream->backlog);
    stream->writing = false;
    stream->finished |= !succeeded;
    write_next(stream);
    gw_stream_complete_batch(stream);
}

static void deliver(gw_stream *stream, gw_message *message) {
    grpc_byte_buffer *answer;
    bool is_consumed;
    gw_error error;
    if (gw_sharing_receive(&stream->sharing, message, &answer, &is_consumed, &error) != GW_OK) {
        gw_message_release(message);
        stream->read_all = true; /* what follows would have a gap before it */
        gw_stream_break_off(stream, &error);
        return;
    }
    stream->heard = true;
    stream->message_count++;
    note_peer(stream);
    gw_limited_call_received(&stream->limited);
    if (answer)
        enqueue(stream, answer, 0);
    if (is_consumed)
        gw_message_release(message);
    else
        stream->handler->received(stream->context, message);
}

static void read_completed(void *context, bool succeeded) {
    gw_stream *stream = context;
    grpc_byte_buffer *buffer = stream->incoming;
    stream->incoming = NULL;
    stream->reading = false;
    gw_message *message;
    gw_error error;
    if (!buffer) {
        stream->read_all = true;
        if (!stream->is_client && !stream->heard && stream->owned) {
            gw_error_set(&error, GW_INVALID, "the call carried no message");
            gw_stream_break_off(stream, &error);
        } else if (!stream->is_client && stream->owned && stream->handler->half_closed) {
            stream->handler->half_closed(stream->context);
        }
    } else if (!stream->owned) {
        grpc_byte_buffer_destroy(buffer);
    } else if (gw_message_wrap(stream->loop, buffer, &message, &error) != GW_OK) {
        gw_stream_break_off(stream, &error);
    } else {
        deliver(stream, message);
    }
    read_next(stream);
    gw_stream_complete_batch(stream);
}

gw_status gw_stream_create(gw_loop *loop, gw_credentials *tls, gw_stream **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_stream *stream = *out;
    *stream = (gw_stream){.loop = loop,
                          .next = loop->streams,
                          .tls = gw_credentials_hold(tls),
                          .owned = true,
                          .backlog = {&stream->limited},
                          .on_other = {other_completed, stream},
                          .on_greeting = {greeting_completed, stream},
                          .on_read = {read_completed, stream},
                          .on_write = {write_completed, stream},
                          .on_status = {status_completed, stream},
                          .on_diagnosis = {diagnosis_finished, stream},
                          .on_dialing_ended = {gw_stream_dialing_ended, stream},
                          .header.value = grpc_empty_slice(),
                          .details = grpc_empty_slice()};
    if (loop->streams)
        loop->streams->previous = stream;
    loop->streams = stream;
    return GW_OK;
}

void gw_stream_start_call(gw_stream *stream, const grpc_op *status) {
    size_t count = gw_credentials_headers(stream->tls, &stream->header);
    grpc_op greeting = {.op = GRPC_OP_SEND_INITIAL_METADATA,
                        .data.send_initial_metadata = {count, &stream->header}};
    gw_stream_start_batch(stream, &greeting, 1, &stream->on_greeting);
    gw_stream_start_batch(stream, status, 1, &stream->on_status);
}

void gw_stream_carry_payloads(gw_stream *stream, uint32_t threads) {
    gw_sharing_begin(&stream->sharing, stream->is_client);
    gw_loop_use_threads(stream->loop, threads);
}

void gw_stream_handle(gw_stream *stream, const gw_stream_handler *handler, void *context) {
    stream->handler = handler;
    stream->context = context;
    read_next(stream);
}

void gw_stream_send(gw_stream *stream, const ProtobufCMessage *message, gw_loan *payload) {
    enqueue(stream, gw_message_pack(message, payload), payload ? payload->memory.size : 0);
}

void gw_stream_send_packed(gw_stream *stream, gw_piece message) {
    grpc_slice copy = grpc_slice_from_copied_buffer((const char *)message.bytes, message.size);
    enqueue(stream, grpc_raw_byte_buffer_create(&copy, 1), 0);
    grpc_slice_unref(copy);
}

void gw_stream_send_latest(gw_stream *stream, const ProtobufCMessage *message) {
    if (stream->backlog.copied_bytes > BEHIND_BYTES)
        drop_unsent(stream);
    gw_stream_send(stream, message, NULL);
}

void gw_stream_finish_sending(gw_stream *stream) {
    stream->finishing = true;
    write_next(stream);
}

bool gw_stream_has_new_packets(gw_stream *stream) {
    uint32_t before = stream->packet_count;
    stream->packet_count = gw_tcp_sockets_count_packets(stream->sockets);
    return stream->packet_count != before;
}

uint32_t gw_stream_count_arrivals(gw_stream *stream) {
    return stream->message_count + gw_tcp_sockets_count_packets(stream->sockets);
}

void gw_stream_pause(gw_stream *stream, bool paused) {
    stream->paused = paused;
    read_next(stream);
}

void gw_stream_close(gw_stream *stream, const gw_error *why) {
    if (!stream)
        return;
    if (why)
        stream->why = *why;
    stream->owned = false;
    gw_diagnosis_cancel(stream->diagnosis);
    gw_takeover_watch_end(&stream->watch);
    gw_limited_call_closed(&stream->limited);
    gw_stream_finish_sending(stream);
    read_next(stream);
    destroy_if_unused(stream);
}

void gw_stream_abort(gw_stream *stream) {
    if (!stream)
        return;
    stream->owned = false;
    stream->finished = true;
    gw_diagnosis_cancel(stream->diagnosis);
    gw_limited_call_remove(&stream->limited);
    if (!stream->is_client)
        drop_unsent(stream);
    stop_dialing(stream);
    if (stream->call)
        grpc_call_cancel(stream->call, NULL);
    destroy_if_unused(stream);
}

/* A probe is aborted by the stream that it serves. */
void gw_stream_abort_all(gw_loop *loop, bool even_closing) {
    for (gw_stream *stream = loop->streams, *next; stream; stream = next) {
        next = stream->next;
        if (!stream->probe_connected && (stream->owned || even_closing))
            gw_stream_abort(stream);
    }
}

void gw_stream_note_peer(gw_stream *stream, gw_address *peer) {
    stream->noted_peer = peer;
}
