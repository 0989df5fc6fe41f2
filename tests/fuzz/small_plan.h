/* The plan of the targets that have one: three tensors, in two buckets and four chunks. */
#pragma once

#include "common/manifest/manifest.h"
#include "tests/fuzz/script.h"

enum {
    JOB = 100,
    WORKER = 101 /* with slots 0 and 2, unless it is a rank */
};

/* The low bits of `variant` are the codec, with 32 from int4 on. With 4 the cuts are others, and
 * with 8 it is for ranks.
 */
static inline Gw__Plan small_plan(uint8_t variant) {
    static uint64_t workers[] = {WORKER, WORKER + 1, WORKER}, tensors[] = {300, 0, 700};
    static uint32_t values[2][4] = {{256, 444, 256, 44}, {512, 188, 256, 44}}, buckets[] = {2, 2};
    static uint32_t owners[2][4] = {{0, 1, 0, 0}, {1, 0, 1, 0}};
    static Gw__PlannedServer server = GW__PLANNED_SERVER__INIT, *servers[] = {&server, &server};
    Gw__Plan plan = GW__PLAN__INIT;
    plan.job_id = JOB;
    plan.generation = plan.step = 1;
    plan.codec = (Gw__Codec)(variant & 32 ? GW_CODEC_INT4 + variant % 2 : variant % 4);
    plan.kept = variant & 64 ? 40 : 5;
    plan.in_flight = 1;
    plan.slot_workers = workers;
    plan.n_slot_workers = variant & 8 ? 2 : 3;
    plan.tensor_values = tensors;
    plan.n_tensor_values = GW_COUNT(tensors);
    plan.chunk_values = values[variant >> 2 & 1];
    plan.chunk_servers = owners[variant >> 2 & 1];
    plan.n_chunk_values = plan.n_chunk_servers = 4;
    plan.servers = servers;
    plan.bucket_chunks = buckets;
    plan.n_servers = plan.n_bucket_chunks = 2;
    return plan;
}

/* Changes can only add to a list, so with 16 in `variant` the lists are theirs alone. */
static inline const Gw__Plan *changed_plan(Gw__Plan plan, uint8_t variant, gw_piece changes) {
    if (variant & 16)
        plan.n_tensor_values = plan.n_chunk_values = plan.n_chunk_servers = plan.n_bucket_chunks =
            0;
    return changed(&plan, changes);
}

/* Up to 4 KiB of one of several patterns: zeros, ordinary values, the largest, and NaNs. */
static inline ProtobufCBinaryData some_payload(uint8_t pattern, size_t size) {
    static uint8_t bytes[4096];
    memset(bytes, (uint8_t[]){0, 0x3c, 0x7f, 0xff}[pattern % 4], sizeof bytes);
    return (ProtobufCBinaryData){GW_MIN(size, sizeof bytes), bytes};
}
