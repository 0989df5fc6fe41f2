#include "tests/sim/network.h"

#include <string.h>

#include "common/rpc/message.h"
#include "common/rpc/stream.h"
#include "tests/sim/trace.h"

typedef struct sim_packet {
    struct sim_packet *next;
    int64_t due_ms;
    bool is_last, is_tracked;
    gw_status status; /* of the last */
    size_t size;
    uint8_t bytes[];
} sim_packet;

typedef struct partition {
    const sim_process *one, *other;
    int64_t until_ms;
    struct partition *next;
} partition;

static sim_weather weather;
static partition *partitions;

void sim_network_begin(sim_weather chosen) {
    weather = chosen;
    partitions = NULL;
}

/* Keeps the first `kept` of the packets that are on their way to `end`. */
static void drop_packets(sim_end *end, int64_t kept) {
    sim_packet **link = &end->first;
    for (end->last = NULL; *link && !(*link)->is_last && kept-- > 0; link = &(*link)->next)
        end->last = *link;
    for (sim_packet *dropped; (dropped = *link); free(dropped))
        *link = dropped->next;
}

void sim_network_end(void) {
    SIM_EACH_PROCESS (process)
        for (sim_end *end = process->ends; end; end = end->next)
            drop_packets(end, 0);
}

int64_t sim_latency_ms(void) {
    return sim_between(0,
                       weather.spike_ms && sim_one_in(32) ? weather.spike_ms : weather.latency_ms);
}

static int64_t parted_for_ms(const sim_process *a, const sim_process *b) {
    int64_t until_ms = sim.now_ms;
    for (const partition *each = partitions; each; each = each->next)
        if ((each->one == a && (!each->other || each->other == b)) ||
            (each->one == b && (!each->other || each->other == a)))
            until_ms = GW_MAX(until_ms, each->until_ms);
    return until_ms - sim.now_ms;
}

void sim_partition(const sim_process *one, const sim_process *other, int64_t duration_ms) {
    partition *added = sim_new(1, sizeof *added);
    *added = (partition){one, other, sim.now_ms + duration_ms, partitions};
    partitions = added;
}

bool sim_reaches(const sim_process *from, const sim_process *to) {
    return !to->is_dead && to->frozen_until_ms <= sim.now_ms && parted_for_ms(from, to) == 0;
}

static void deliver(void *context);

static void expect_next(sim_end *end, int64_t least_ms) {
    if (end->is_due || !end->first || (end->is_paused && !end->first->is_last))
        return;
    end->is_due = true;
    sim_after(GW_MAX(end->first->due_ms - sim.now_ms, least_ms), end->owner, NULL, deliver, end);
}

/* NULL if nobody will read it. */
static sim_packet *post(sim_end *to, size_t size, int64_t delay_ms) {
    if (to->is_closed || to->is_severed)
        return NULL;
    sim_packet *packet = malloc(sizeof *packet + size);
    SIM_REQUIRE(packet, "out of memory");
    *packet = (sim_packet){.due_ms = sim.now_ms + delay_ms, .size = size};
    *(to->first ? &to->last->next : &to->first) = packet;
    to->last = packet;
    expect_next(to, 0);
    return packet;
}

static void post_last(sim_end *to, gw_status status, int64_t delay_ms) {
    sim_packet *packet = post(to, 0, delay_ms);
    to->is_severed = true;
    if (!packet)
        return;
    packet->is_last = true;
    packet->status = status;
    expect_next(to, 0);
}

static void sever(sim_end *to, int64_t delay_ms) {
    if (to->is_closed)
        return;
    drop_packets(to, to->first && sim_one_in(2) ? sim_between(1, 4) : 0);
    to->is_severed = false;
    post_last(to, GW_UNREACHABLE, delay_ms);
}

static void shut(sim_end *end) {
    end->is_closed = true;
    drop_packets(end, 0);
}

static void tell_left(void *context) {
    sim_end *end = context;
    if (!end->is_closed)
        end->handler->left(end);
}

static void hand_over(sim_end *end, const sim_packet *packet) {
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const void *message = gw_unpack(gw_reader_of(&(gw_piece){packet->bytes, packet->size}),
                                    end->handler->type, &arena, NULL, &error);
    SIM_REQUIRE(message, "%s", error.message);
    sim.history += packet->size;
    if (sim.is_traced)
        sim_trace_message(end->owner, end->far->owner, message);
    if (packet->is_tracked)
        sim_after(0, end->far->owner, NULL, tell_left, end->far);
    end->handler->received(end, message);
    gw_arena_clear(&arena);
}

/* A connection gives up by itself in a long partition. */
static void deliver(void *context) {
    sim_end *end = context;
    sim_packet *packet = end->first;
    end->is_due = false;
    if (!packet || (end->is_paused && !packet->is_last))
        return;
    int64_t parted_ms = parted_for_ms(end->owner, end->far->owner);
    if (parted_ms > GW_DEAD_LINK_MS && !end->is_severed) {
        sim_break(end, GW_DEAD_LINK_MS, GW_DEAD_LINK_MS);
        return;
    }
    if (packet->due_ms > sim.now_ms || parted_ms > 0) {
        expect_next(end, parted_ms);
        return;
    }
    end->first = packet->next;
    expect_next(end, 0);
    if (packet->is_last) {
        SIM_TRACE(end->owner, "finds its stream with %s ended", end->far->owner->name);
        shut(end);
        end->handler->ended(end, &(gw_error){packet->status, "the connection was closed"});
    } else {
        hand_over(end, packet);
    }
    free(packet);
}

sim_end *sim_connect(sim_process *from, sim_process *to, const sim_handler *handler,
                     void *context) {
    sim_end *ends = sim_new(2, sizeof *ends);
    ends[0] = (sim_end){from, handler, context, &ends[1], from->ends};
    ends[1] = (sim_end){to, to->callers, NULL, &ends[0], to->ends, .is_closed = to->is_dead};
    from->ends = &ends[0];
    to->ends = &ends[1];
    if (to->is_dead)
        post_last(ends, GW_UNREACHABLE, to->has_vanished ? GW_DEAD_LINK_MS : sim_latency_ms());
    return ends;
}

void sim_send(sim_end *end, const ProtobufCMessage *message, bool is_tracked) {
    sim_packet *packet =
        post(end->far, protobuf_c_message_get_packed_size(message), sim_latency_ms());
    if (packet) {
        protobuf_c_message_pack(message, packet->bytes);
        packet->is_tracked = is_tracked && !weather.has_windows;
    }
    if (is_tracked && weather.has_windows)
        sim_after(sim_latency_ms(), end->owner, NULL, tell_left, end);
}

void sim_send_packed(sim_end *end, const uint8_t *bytes, size_t size) {
    sim_packet *packet = post(end->far, size, sim_latency_ms());
    if (packet)
        memcpy(packet->bytes, bytes, size);
}

void sim_pause(sim_end *end, bool is_paused) {
    end->is_paused = is_paused;
    expect_next(end, 0);
}

void sim_close(sim_end *end, gw_status status) {
    if (!end || end->is_closed)
        return;
    shut(end);
    post_last(end->far, status, sim_latency_ms());
}

void sim_abort(sim_end *end) {
    if (!end || end->is_closed)
        return;
    shut(end);
    if (!end->far->is_severed)
        sever(end->far, sim_latency_ms());
}

void sim_break(sim_end *end, int64_t near_delay_ms, int64_t far_delay_ms) {
    sever(end, near_delay_ms);
    sever(end->far, far_delay_ms);
}

void sim_kill(sim_process *process, int64_t silence_ms) {
    process->is_dead = true;
    for (sim_end *end = process->ends; end; end = end->next) {
        if (!end->is_closed && !end->far->is_severed)
            sever(end->far, silence_ms + sim_latency_ms());
        shut(end);
    }
}
