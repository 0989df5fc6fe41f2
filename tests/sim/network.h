/* Ordered streams of packed messages between processes, and what can go wrong with them. stream.c
 * gives the product its own interface to them. */
#pragma once

#include "common/rpc/listener.h"
#include "common/wire/protocol.h"
#include "tests/sim/link_rates.h"

/* A message, from its sending until the receiver releases it. */
struct gw_message {
    gw_message *next;
    int64_t due_ms;
    gw_loan *loan; /* the last bytes, for as long as they have not left the sender's memory */
    bool is_last;  /* it ends the stream, and its bytes are a gw_error */
    gw_piece piece;
    uint8_t bytes[];
};

/* One process's end of a stream. It lasts as long as the world. */
struct gw_stream {
    sim_process *owner;
    gw_loop *loop; /* NULL until the call has been accepted */
    const char *method;
    const gw_stream_handler *handler;
    void *context;
    gw_stream *far, *next;    /* the latter has the same owner */
    gw_message *first, *last; /* on their way to this end */
    uint64_t counted_bytes;   /* for link_oracle.c */
    bool is_client, is_closed, is_paused, is_severed, is_due;
};

struct gw_listener {
    gw_loop *loop;
    const gw_method *methods;
    void *context;
};

typedef struct sim_network_settings {
    int64_t latency_ms, spike_ms; /* the most for any message, and for one in some dozens */
    bool has_buffers;             /* without, a message has left only once it has been read */
    sim_link link;                /* of every process, until a fault slows it */
} sim_network_settings;

void sim_network_begin(sim_network_settings settings);
int64_t sim_latency_ms(void);

gw_stream *sim_connect(gw_loop *from, sim_process *to, const char *method);

/* Sends `size` bytes, which the caller fills in, and then the payload unless that is NULL. Returns
 * NULL if nobody will read them. */
uint8_t *sim_send(gw_stream *stream, size_t size, gw_loan *payload);

/* The same, for a message of which `link_bytes` take their time on the two ends' links. */
uint8_t *sim_send_over_links(gw_stream *stream, size_t size, gw_loan *payload, size_t link_bytes);

/* Fails the run if the bytes are not such a message. */
const void *sim_unpack(gw_piece packed, const ProtobufCMessageDescriptor *type, gw_arena *arena);

void sim_pause(gw_stream *stream, bool is_paused);

/* A close comes after all that was sent; an abort may overtake some of that. */
void sim_close(gw_stream *stream, const gw_error *why);
void sim_abort(gw_stream *stream);

/* The stream loses some of what is on its way, and all that follows. Each end notices by itself. */
void sim_break(gw_stream *stream, int64_t near_delay_ms, int64_t far_delay_ms);

/* Holds up all between two processes, or without `other` all to and from one. */
void sim_partition(const sim_process *one, const sim_process *other, int64_t duration_ms);

/* Whether `to` would answer `from` now. */
bool sim_reaches(const sim_process *from, const sim_process *to);

/* Its peers notice after `silence_ms`. */
void sim_kill(sim_process *process, int64_t silence_ms);
