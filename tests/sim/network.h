/* Ordered streams of packed messages between processes, and what can go wrong with them. */
#pragma once

#include "common/wire/protocol.h"
#include "tests/sim/world.h"

/* One process's end of a stream. */
typedef struct sim_end {
    sim_process *owner;
    const struct sim_handler *handler;
    void *context;
    struct sim_end *far, *next; /* the latter is its owner's too */
    struct sim_packet *first, *last;
    bool is_closed, is_paused, is_severed, is_due;
} sim_end;

/* None is called once its end is closed. */
typedef struct sim_handler {
    const ProtobufCMessageDescriptor *type;
    void (*received)(sim_end *end, const void *message);
    void (*ended)(sim_end *end, const gw_error *why);
    void (*left)(sim_end *end); /* the oldest of the tracked messages */
} sim_handler;

typedef struct sim_weather {
    int64_t latency_ms, spike_ms; /* the most for any message, and for one in some dozens */
    bool has_windows;             /* without, a message has left only once it has been read */
} sim_weather;

void sim_network_begin(sim_weather weather);
void sim_network_end(void);

int64_t sim_latency_ms(void);

sim_end *sim_connect(sim_process *from, sim_process *to, const sim_handler *handler, void *context);
void sim_send(sim_end *end, const ProtobufCMessage *message, bool is_tracked);
void sim_send_packed(sim_end *end, const uint8_t *bytes, size_t size);
void sim_pause(sim_end *end, bool is_paused);

/* Both take NULL. A close comes after all that was sent; an abort may overtake some of that. */
void sim_close(sim_end *end, gw_status status);
void sim_abort(sim_end *end);

/* The stream loses some of what is on its way, and all that follows. Each end notices by itself. */
void sim_break(sim_end *end, int64_t near_delay_ms, int64_t far_delay_ms);

/* Holds up all between two processes, or without `other` all to and from one. */
void sim_partition(const sim_process *one, const sim_process *other, int64_t duration_ms);

/* Whether `to` would answer `from` now. */
bool sim_reaches(const sim_process *from, const sim_process *to);

/* Its peers notice after `silence_ms`. */
void sim_kill(sim_process *process, int64_t silence_ms);
