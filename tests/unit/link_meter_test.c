/* How much of a step a link's meter blames on the processor. */
#include "common/wire/link_meter.h"

#include "tests/support/check.h"

enum {
    STEP_BYTES = 4 << 20,
    WAIT_US = 1000
};

/* Of one step, in which the thread is woken for every packet and waits for a core each time. */
static uint64_t processor_us(size_t chunk_bytes) {
    const uint64_t packets = STEP_BYTES / 1024;
    Gw__Plan plan = GW__PLAN__INIT;
    Gw__Timing timing = GW__TIMING__INIT;
    gw_link_meter meter;
    gw_error error;
    assert_int_equal(gw_link_meter_init(&meter, &plan, 0, 1, 0, (gw_thread_load){0}, &error),
                     GW_OK);
    gw_link_meter_watch(&meter, 0);
    for (size_t heard = chunk_bytes; heard <= STEP_BYTES; heard += chunk_bytes)
        gw_link_meter_hear(&meter, 0, &timing, chunk_bytes, (int64_t)heard);
    gw_link_meter_count_step(&meter, STEP_BYTES);
    gw_link_meter_read(&meter, STEP_BYTES,
                       (gw_thread_load){.queued_us = packets * WAIT_US, .sleeps = packets});
    uint64_t found = gw_link_meter_take(&meter)->processor_us;
    gw_link_meter_free(&meter);
    return found;
}

TEST(a_large_chunk_is_delayed_by_one_wait) {
    assert_int_equal(processor_us(128 << 10), 32 * WAIT_US);
    assert_int_equal(processor_us(32 << 10), 128 * WAIT_US);
}

TEST(smaller_chunks_are_hardly_delayed_more) {
    assert_in_range(processor_us(8 << 10), 128 * WAIT_US, 140 * WAIT_US);
}
