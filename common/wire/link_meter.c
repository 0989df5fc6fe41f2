#include "common/wire/link_meter.h"

#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"

enum {
    READING_US = 900000 /* a little under the time between two of the coordinator's reviews */
};

#define CLOCK_DRIFT 2e-4 /* between two machines, at the most */

/* A stream with few bytes may have fitted in the burst that a traffic shaper allows. */
#define TELLING_SHARE (1.0 / 16) /* of the streams' mean */

typedef struct transfer {
    double bytes, transit_us;
} transfer;

typedef struct gw_metered_stream {
    bool is_watched, is_paused;
    double offset_us;  /* the least of this end's time of arrival minus the other's of sending */
    double heard_us;   /* when the last message arrived, or 0 */
    double arrived_us; /* when the last payload did */
    double resumed_us;
    transfer all_sent, all_received; /* the first as the other end last told it */
    transfer sent, received;         /* since the last reading; the second if no pause held it */
} metered_stream;

gw_status gw_link_meter_init(gw_link_meter *meter, const Gw__Plan *plan, uint32_t position,
                             uint32_t stream_count, int64_t now_us, gw_thread_load load,
                             gw_error *error) {
    *meter = (gw_link_meter){.began_us = now_us, .began_load = load};
    GW_TRY(GW_NEW(meter->streams, stream_count, error));
    meter->stream_count = stream_count;
    gw__link_reading__init(&meter->reading);
    meter->reading.job_id = plan->job_id;
    meter->reading.generation = plan->generation;
    meter->reading.position = position;
    return GW_OK;
}

void gw_link_meter_free(gw_link_meter *meter) {
    free(meter->streams);
    *meter = (gw_link_meter){0};
}

void gw_link_meter_watch(gw_link_meter *meter, uint32_t stream) {
    if (stream < meter->stream_count)
        meter->streams[stream].is_watched = true;
}

static metered_stream *find(const gw_link_meter *meter, uint32_t stream) {
    return stream < meter->stream_count && meter->streams[stream].is_watched
               ? &meter->streams[stream]
               : NULL;
}

/* A peer may have sent any numbers. */
static uint64_t whole(double value) {
    return (uint64_t)fmin(fmax(value, 0), 0x1p62);
}

Gw__Timing *gw_link_meter_stamp(const gw_link_meter *meter, uint32_t stream, int64_t now_us,
                                Gw__Timing *storage) {
    const metered_stream *own = find(meter, stream);
    if (!own)
        return NULL;
    gw__timing__init(storage);
    storage->sent_us = (uint64_t)now_us;
    storage->received_bytes = whole(own->all_received.bytes);
    storage->transit_us = whole(own->all_received.transit_us);
    storage->arrived_us = whole(own->arrived_us - own->offset_us);
    return storage;
}

/* When the list is full, the two earliest periods become one that is as long as both. */
static void add_period(gw_link_direction *direction, gw_period added) {
    gw_period *periods = direction->periods;
    uint32_t end = direction->period_count;
    while (end > 0 && periods[end - 1].from_us > added.to_us)
        end--;
    uint32_t first = end;
    for (; first > 0 && periods[first - 1].to_us >= added.from_us; first--)
        added = (gw_period){fmin(added.from_us, periods[first - 1].from_us),
                            fmax(added.to_us, periods[first - 1].to_us)};
    memmove(periods + first + 1, periods + end, (direction->period_count - end) * sizeof added);
    periods[first] = added;
    direction->period_count = direction->period_count + 1 - (end - first);
    if (direction->period_count <= GW_BUSY_PERIOD_LIMIT)
        return;
    periods[1].from_us -= periods[0].to_us - periods[0].from_us;
    memmove(periods, periods + 1, --direction->period_count * sizeof added);
}

static void add_transfer(transfer *total, transfer added) {
    total->bytes += added.bytes;
    total->transit_us += added.transit_us;
}

static void take_totals(gw_link_meter *meter, metered_stream *own, const Gw__Timing *timing) {
    transfer all = {(double)timing->received_bytes, (double)timing->transit_us};
    transfer added = {all.bytes - own->all_sent.bytes, all.transit_us - own->all_sent.transit_us};
    if (added.bytes <= 0 || added.transit_us < 0)
        return;
    own->all_sent = all;
    add_transfer(&own->sent, added);
    double arrived_us = (double)timing->arrived_us;
    add_period(&meter->sent, (gw_period){arrived_us - added.transit_us, arrived_us});
    meter->sent.bytes += added.bytes;
}

static void take_payload(gw_link_meter *meter, metered_stream *own, double due_us, double bytes) {
    double now_us = own->heard_us, held_until_us = own->is_paused ? now_us : own->resumed_us;
    double from_us = fmin(fmax(fmax(due_us, own->arrived_us), held_until_us), now_us);
    transfer added = {bytes, now_us - from_us};
    own->arrived_us = now_us;
    add_transfer(&own->all_received, added);
    if (!own->is_paused && due_us >= own->resumed_us)
        add_transfer(&own->received, added);
    add_period(&meter->received, (gw_period){from_us, now_us});
    meter->received.bytes += bytes;
    meter->chunks++;
}

void gw_link_meter_hear(gw_link_meter *meter, uint32_t stream, const Gw__Timing *timing,
                        size_t payload_bytes, int64_t now_us) {
    metered_stream *own = find(meter, stream);
    if (!own || !timing)
        return;
    double offset_us = (double)now_us - (double)timing->sent_us;
    double drifted_us = own->offset_us + CLOCK_DRIFT * ((double)now_us - own->heard_us);
    own->offset_us = own->heard_us > 0 ? fmin(offset_us, drifted_us) : offset_us;
    own->heard_us = (double)now_us;
    take_totals(meter, own, timing);
    if (payload_bytes > 0)
        take_payload(meter, own, (double)timing->sent_us + own->offset_us, (double)payload_bytes);
}

void gw_link_meter_pause(gw_link_meter *meter, uint32_t stream, bool is_paused, int64_t now_us) {
    metered_stream *own = find(meter, stream);
    if (!own)
        return;
    own->resumed_us = own->is_paused && !is_paused ? (double)now_us : own->resumed_us;
    own->is_paused = is_paused;
}

bool gw_link_meter_count_step(gw_link_meter *meter, int64_t now_us) {
    meter->steps++;
    return meter->streams && now_us - meter->began_us >= READING_US;
}

static double rate_of(transfer done) {
    return 1e6 * done.bytes / fmax(done.transit_us, 1);
}

static transfer *transfer_of(const gw_link_meter *meter, uint32_t stream, bool is_sent) {
    return is_sent ? &meter->streams[stream].sent : &meter->streams[stream].received;
}

/* Returns the rate, and starts the direction anew. */
static double take_rate(gw_link_meter *meter, bool is_sent) {
    gw_link_direction *direction = is_sent ? &meter->sent : &meter->received;
    transfer together = {direction->bytes};
    for (uint32_t i = 0; i < direction->period_count; i++)
        together.transit_us += direction->periods[i].to_us - direction->periods[i].from_us;
    double rate = rate_of(together), mean_bytes = 0;
    for (uint32_t i = 0; i < meter->stream_count; i++)
        mean_bytes += transfer_of(meter, i, is_sent)->bytes / meter->stream_count;
    for (uint32_t i = 0; i < meter->stream_count; i++) {
        transfer *alone = transfer_of(meter, i, is_sent);
        rate = alone->bytes >= TELLING_SHARE * mean_bytes ? fmax(rate, rate_of(*alone)) : rate;
        *alone = (transfer){0};
    }
    direction->period_count = 0;
    direction->bytes = 0;
    return rate;
}

/* A thread that is woken for every packet waits for a core each time, and yet delays a chunk only
 * by the last of those waits. Every wait after a preemption delays it. Small chunks travel close
 * together, so that one wait serves several. */
static double processor_us(const gw_link_meter *meter, double bytes, gw_thread_load now) {
    double chunks = fmin((double)meter->chunks, bytes / (32 * GW_KIB) + 8 * (double)meter->steps);
    const gw_thread_load *then = &meter->began_load;
    double sleeps = (double)now.sleeps - (double)then->sleeps;
    double preemptions = (double)now.preemptions - (double)then->preemptions;
    double delaying = preemptions + fmin(sleeps, chunks);
    double queued_us = (double)now.queued_us - (double)then->queued_us;
    return (double)now.running_us - (double)then->running_us +
           queued_us * delaying / fmax(sleeps + preemptions, 1);
}

void gw_link_meter_read(gw_link_meter *meter, int64_t now_us, gw_thread_load load) {
    Gw__LinkReading *reading = &meter->reading;
    double steps = (double)GW_MAX(meter->steps, 1);
    double bytes = meter->received.bytes;
    reading->sent_bytes = whole(meter->sent.bytes / steps);
    reading->received_bytes = whole(meter->received.bytes / steps);
    reading->send_rate = whole(take_rate(meter, true));
    reading->receive_rate = whole(take_rate(meter, false));
    reading->processor_us = whole(processor_us(meter, bytes, load) / steps);
    meter->has_reading = true;
    meter->steps = meter->chunks = 0;
    meter->began_us = now_us;
    meter->began_load = load;
}

Gw__LinkReading *gw_link_meter_take(gw_link_meter *meter) {
    bool has_reading = meter->has_reading;
    meter->has_reading = false;
    return has_reading ? &meter->reading : NULL;
}
