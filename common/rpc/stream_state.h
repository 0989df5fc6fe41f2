/* A stream's state, and what stream.c offers to the files that open and accept calls. */
#pragma once

#include "common/rpc/credentials.h"
#include "common/rpc/diagnosis.h"
#include "common/rpc/dialer.h"
#include "common/rpc/send_queue.h"
#include "common/rpc/sharing.h"
#include "common/rpc/stream.h"
#include "common/rpc/takeover.h"
#include "common/rpc/user_check.h"

/* No message is sent to a listener, or taken from it, until it is trusted. */
typedef enum trust {
    TRUSTED,
    NOT_FOUND, /* there is no channel or call. The dialer counts as a batch */
    UNCHECKED,
    BEING_CHECKED, /* the check counts as a batch */
    DISTRUSTED
} trust;

struct gw_stream {
    gw_loop *loop;
    gw_stream *previous, *next;
    bool is_client;
    grpc_channel *channel;   /* NULL at a server */
    gw_tcp_sockets *sockets; /* the channel's, or NULL */
    uint32_t packet_count;   /* that had arrived when the owner last asked */
    grpc_call *call;
    gw_credentials *tls; /* or NULL */
    const gw_stream_handler *handler;
    void *context;

    /* The stream is freed once its owner has let go and gRPC has completed every batch. */
    bool owned;
    unsigned batches;
    gw_operation on_other, on_greeting, on_read, on_write, on_status;

    grpc_byte_buffer *incoming;
    bool reading, paused, heard, read_all;

    gw_send_queue backlog;
    bool writing, finishing, finished;
    gw_limited_call limited; /* only at a server */
    gw_writer writer;
    gw_sharing sharing;

    grpc_metadata header;         /* that a client sends, if its credentials have one */
    char bearer[GW_BEARER_BYTES]; /* that a server was sent */
    grpc_metadata_array initial_metadata, trailing_metadata;
    grpc_status_code code; /* at a server, set only if `why` cannot express it */
    grpc_slice details;
    int cancelled;
    bool has_status;
    gw_error why; /* a server's answer, or a fault of our own that ended the call */

    /* For a client whose connection was closed at once. The diagnosis counts as a batch. */
    gw_address address;
    gw_diagnosis *diagnosis;
    gw_task on_diagnosis;

    gw_address *noted_peer; /* or NULL */

    /* For a client. With a list or a name, `address` becomes the one that has answered. */
    gw_address wanted;
    gw_security security;
    const char *method;
    int64_t deadline_ms;
    gw_dialer *dialer;
    gw_task on_dialing_ended;
    gw_takeover_watch watch;
    uint32_t message_count;
    void (*probe_connected)(void *context); /* NULL unless it is a probe */
    bool has_outwaited;

    /* For a client, in plain text on loopback. */
    trust trust;
    gw_user_check user_check;
};

/* The stream has no call yet. */
gw_status gw_stream_create(gw_loop *loop, gw_credentials *tls, gw_stream **out, gw_error *error);

/* Sends the call's initial metadata, and waits for its end with the operation `status`. */
void gw_stream_start_call(gw_stream *stream, const grpc_op *status);

void gw_stream_start_batch(gw_stream *stream, const grpc_op *operations, size_t count,
                           gw_operation *tag);

/* The last thing that each completion does. A client hears every message before the end. */
void gw_stream_complete_batch(gw_stream *stream);

/* Starts what has waited for a listener that is trusted. */
void gw_stream_resume(gw_stream *stream);

/* Ends the call for a fault found here. The owner is told when gRPC has finished the call. */
void gw_stream_break_off(gw_stream *stream, const gw_error *why);

/* Completions of a client, whose context is the stream. */
void gw_stream_dialing_ended(void *context);
void gw_stream_listener_checked(void *context);
