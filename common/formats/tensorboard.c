#include "common/formats/tensorboard.h"

#include <string.h>

#include "common/base/error.h"

/* A field's number and wire type, in tensorflow's Event, SessionLog, Summary and Summary.Value. */
enum {
    EVENT_WALL_TIME = 1 << 3 | 1,
    EVENT_STEP = 2 << 3,
    EVENT_FILE_VERSION = 3 << 3 | 2,
    EVENT_SUMMARY = 5 << 3 | 2,
    EVENT_SESSION_LOG = 7 << 3 | 2,
    SESSION_STATUS = 1 << 3,
    SESSION_STARTED = 1,
    SUMMARY_VALUE = 1 << 3 | 2,
    VALUE_TAG = 1 << 3 | 2,
    VALUE_SIMPLE = 2 << 3 | 5
};

static void put(gw_events *out, const void *bytes, size_t size) {
    GW_ASSERT(size <= sizeof out->bytes - out->size);
    memcpy(out->bytes + out->size, bytes, size);
    out->size += size;
}

static void put_varint(gw_events *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        put(out, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    put(out, &(uint8_t){(uint8_t)value}, 1);
}

static void put_field(gw_events *out, unsigned field, const void *bytes, size_t size) {
    put_varint(out, field);
    if ((field & 7) == 2)
        put_varint(out, size);
    put(out, bytes, size);
}

/* CRC-32C, rotated and offset as the format has it. */
static void put_checked(gw_events *out, const void *bytes, size_t size) {
    uint32_t sum = ~0U;
    for (size_t i = 0; i < size; i++) {
        sum ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1) * 0x82f63b78U;
    }
    sum = (~sum >> 15 | ~sum << 17) + 0xa282ead8U;
    put(out, bytes, size);
    put(out, &sum, sizeof sum);
}

static void put_event(gw_events *out, double time_s, uint64_t step, unsigned field,
                      const void *content, size_t size) {
    gw_events event = {0};
    put_field(&event, EVENT_WALL_TIME, &time_s, sizeof time_s);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, step);
    put_field(&event, field, content, size);
    put_checked(out, &(uint64_t){event.size}, sizeof(uint64_t));
    put_checked(out, event.bytes, event.size);
}

gw_events gw_events_begin(double time_s, uint64_t first_step) {
    static const char version[] = "brain.Event:2";
    static const uint8_t started[] = {SESSION_STATUS, SESSION_STARTED};
    gw_events out = {0};
    put_event(&out, time_s, 0, EVENT_FILE_VERSION, version, strlen(version));
    put_event(&out, time_s, first_step, EVENT_SESSION_LOG, started, sizeof started);
    return out;
}

gw_events gw_events_of_step(double time_s, uint64_t step, const gw_scalar *scalars, size_t count) {
    gw_events out = {0}, summary = {0};
    for (size_t i = 0; i < count; i++) {
        gw_events value = {0};
        put_field(&value, VALUE_TAG, scalars[i].tag, strlen(scalars[i].tag));
        put_field(&value, VALUE_SIMPLE, &(float){(float)scalars[i].value}, sizeof(float));
        put_field(&summary, SUMMARY_VALUE, value.bytes, value.size);
    }
    put_event(&out, time_s, step, EVENT_SUMMARY, summary.bytes, summary.size);
    return out;
}
