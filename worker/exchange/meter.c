#include "worker/exchange/meter.h"

#include <string.h>

#include "common/base/memory.h"

gw_status gw_meter_begin_plan(gw_meter *meter, uint32_t bucket_count, gw_error *error) {
    if (meter->totals.bucket_count == bucket_count)
        return GW_OK;
    if (meter->bucket_began_us)
        return gw_fail(error, GW_FAILED, "the new plan has other buckets than the last");
    GW_TRY(GW_NEW(meter->bucket_began_us, bucket_count, error));
    GW_TRY(GW_NEW(meter->bucket_seconds, bucket_count, error));
    GW_TRY(GW_NEW(meter->snapshot_bucket_seconds, bucket_count, error));
    meter->totals.bucket_count = bucket_count;
    return GW_OK;
}

void gw_meter_free(gw_meter *meter) {
    free(meter->bucket_began_us);
    free(meter->bucket_seconds);
    free(meter->snapshot_bucket_seconds);
}

/* Books the time since the last change. */
static void account(gw_meter *meter, int64_t now_us) {
    double seconds = (double)(now_us - meter->accounted_us) / 1e6;
    meter->sending_us += meter->under_way > 0 ? now_us - meter->accounted_us : 0;
    meter->accounted_us = now_us;
    if (meter->under_way > 0 || meter->waiters > 0)
        meter->totals.communication_seconds += seconds;
    if (meter->waiters > 0)
        meter->totals.exposed_seconds += seconds;
}

void gw_meter_leaving(gw_meter *meter, const gw_chunk *chunk, bool last_turn, int64_t now_us) {
    account(meter, now_us);
    meter->under_way++;
    meter->totals.bytes_raw += chunk->values * sizeof(float);
    if (last_turn && meter->bucket_began_us[chunk->bucket] == 0)
        meter->bucket_began_us[chunk->bucket] = now_us;
}

void gw_meter_sent(gw_meter *meter, size_t bytes) {
    meter->totals.bytes_sent += bytes;
}

void gw_meter_left(gw_meter *meter, bool last_turn, int64_t now_us) {
    account(meter, now_us);
    meter->under_way -= !last_turn;
}

void gw_meter_result(gw_meter *meter, const gw_chunk *chunk, bool bucket_whole, int64_t now_us) {
    account(meter, now_us);
    meter->under_way--;
    meter->totals.bytes_received += chunk->result_bytes;
    if (bucket_whole) {
        int64_t *began_us = &meter->bucket_began_us[chunk->bucket];
        meter->bucket_seconds[chunk->bucket] = (double)(now_us - *began_us) / 1e6;
        *began_us = 0;
    }
}

uint64_t gw_meter_take_sending_us(gw_meter *meter) {
    int64_t taken_us = meter->sending_us;
    meter->sending_us = 0;
    return (uint64_t)taken_us;
}

void gw_meter_abandon(gw_meter *meter, int64_t now_us) {
    account(meter, now_us);
    meter->under_way = 0;
    meter->sending_us = 0;
    for (size_t bucket = 0; bucket < meter->totals.bucket_count; bucket++)
        meter->bucket_began_us[bucket] = 0;
}

void gw_meter_waiting(gw_meter *meter, bool waiting, int64_t now_us) {
    account(meter, now_us);
    meter->waiters = waiting ? meter->waiters + 1 : meter->waiters - 1;
}

const gw_statistics *gw_meter_read(gw_meter *meter, int64_t now_us) {
    account(meter, now_us);
    gw_statistics *out = &meter->snapshot;
    *out = meter->totals;
    if (out->communication_seconds > 0) {
        out->hidden_share = 1 - out->exposed_seconds / out->communication_seconds;
        out->bytes_per_second = (double)out->bytes_sent / out->communication_seconds;
    }
    out->bucket_seconds = memcpy(meter->snapshot_bucket_seconds, meter->bucket_seconds,
                                 out->bucket_count * sizeof(double));
    return out;
}
