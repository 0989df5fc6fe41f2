/* The exchange's statistics. It is told the time, and takes no locks. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/manifest/layout.h"

typedef struct gw_meter {
    gw_statistics totals, snapshot;
    uint32_t under_way; /* chunks with the network or a server */
    uint32_t waiters;
    int64_t accounted_us, sending_us;
    int64_t *bucket_began_us; /* 0 for one that has not */
    double *bucket_seconds, *snapshot_bucket_seconds;
} gw_meter;

/* A meter starts as zeros. Every plan of a job has the same buckets. */
gw_status gw_meter_begin_plan(gw_meter *meter, uint32_t bucket_count, gw_error *error);
void gw_meter_free(gw_meter *meter);

/* A chunk of the last turn is under way until its result has come; another, until it has left. */
void gw_meter_leaving(gw_meter *meter, const gw_chunk *chunk, bool last_turn, int64_t now_us);
void gw_meter_left(gw_meter *meter, bool last_turn, int64_t now_us);
void gw_meter_result(gw_meter *meter, const gw_chunk *chunk, bool bucket_whole, int64_t now_us);

/* A chunk's or a partial sum's bytes have gone to another process. */
void gw_meter_sent(gw_meter *meter, size_t bytes);

/* The time in which any chunk was under way, since this was last asked. */
uint64_t gw_meter_take_sending_us(gw_meter *meter);

/* Whatever is under way will not arrive. */
void gw_meter_abandon(gw_meter *meter, int64_t now_us);

/* The caller begins or ends a wait. */
void gw_meter_waiting(gw_meter *meter, bool waiting, int64_t now_us);

const gw_statistics *gw_meter_read(gw_meter *meter, int64_t now_us);
