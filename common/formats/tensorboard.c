#include "common/formats/tensorboard.h"

#include <string.h>
#include <tensorboard/event.pb-c.h>

#include "common/base/error.h"

/* Takes in the `size` bytes that have been written at the end, and appends their checksum: CRC-32C,
 * rotated and offset as the format has it. */
static void seal(gw_events *out, size_t size) {
    uint32_t sum = ~0U;
    for (size_t i = 0; i < size; i++) {
        sum ^= out->bytes[out->size++];
        for (int bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1) * 0x82f63b78U;
    }
    sum = (~sum >> 15 | ~sum << 17) + 0xa282ead8U;
    memcpy(out->bytes + out->size, &sum, sizeof sum);
    out->size += sizeof sum;
}

static void append(gw_events *out, double time_s, uint64_t step, Tensorboard__Event event) {
    event.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&tensorboard__event__descriptor);
    event.wall_time = time_s;
    event.step = (int64_t)step;
    uint64_t size = tensorboard__event__get_packed_size(&event);
    GW_ASSERT(sizeof size + size + 2 * sizeof(uint32_t) <= sizeof out->bytes - out->size);
    memcpy(out->bytes + out->size, &size, sizeof size);
    seal(out, sizeof size);
    seal(out, tensorboard__event__pack(&event, out->bytes + out->size));
}

gw_events gw_events_begin(double time_s, uint64_t first_step) {
    Tensorboard__SessionLog start = TENSORBOARD__SESSION_LOG__INIT;
    start.status = TENSORBOARD__SESSION_LOG__STATUS__START;
    gw_events out = {0};
    append(&out, time_s, 0,
           (Tensorboard__Event){.what_case = TENSORBOARD__EVENT__WHAT_FILE_VERSION,
                                .file_version = "brain.Event:2"});
    append(&out, time_s, first_step,
           (Tensorboard__Event){.what_case = TENSORBOARD__EVENT__WHAT_SESSION_LOG,
                                .session_log = &start});
    return out;
}

gw_events gw_events_of_step(double time_s, uint64_t step, const gw_scalar *scalars, size_t count) {
    GW_ASSERT(count <= GW_SCALAR_LIMIT);
    Tensorboard__Value values[GW_SCALAR_LIMIT], *pointers[GW_SCALAR_LIMIT];
    for (size_t i = 0; i < count; i++) {
        tensorboard__value__init(pointers[i] = &values[i]);
        values[i].tag = (char *)scalars[i].tag;
        values[i].value_case = TENSORBOARD__VALUE__VALUE_SIMPLE_VALUE;
        values[i].simple_value = (float)scalars[i].value;
    }
    Tensorboard__Summary summary = TENSORBOARD__SUMMARY__INIT;
    summary.value = pointers;
    summary.n_value = count;
    gw_events out = {0};
    append(
        &out, time_s, step,
        (Tensorboard__Event){.what_case = TENSORBOARD__EVENT__WHAT_SUMMARY, .summary = &summary});
    return out;
}
