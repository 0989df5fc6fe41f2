/* A small plan for driving the state machines by hand. */
#pragma once

#include "common/wire/protocol.h"

enum {
    WORKER_A = 101, /* slots 0 and 2 */
    WORKER_B = 102, /* slot 1 */
    CHUNK_VALUES = 256,
    CHUNK_BYTES = 1024
};

/* Three tensors of 512 values, each a bucket of two chunks: bucket 0 is tensor 2. Even chunks are
 * server 0's, and odd ones server 1's. */
static inline Gw__Plan small_plan(void) {
    static uint64_t slot_workers[] = {WORKER_A, WORKER_B, WORKER_A}, tensors[] = {512, 512, 512};
    static uint32_t values[] = {256, 256, 256, 256, 256, 256}, servers[] = {0, 1, 0, 1, 0, 1};
    static uint32_t buckets[] = {2, 2, 2};
    Gw__Plan plan = GW__PLAN__INIT;
    plan.job_id = 7;
    plan.generation = 3;
    plan.step = 1;
    plan.in_flight = 2;
    plan.n_servers = 2;
    plan.slot_workers = slot_workers;
    plan.tensor_values = tensors;
    plan.bucket_chunks = buckets;
    plan.n_slot_workers = plan.n_tensor_values = plan.n_bucket_chunks = 3;
    plan.chunk_values = values;
    plan.chunk_servers = servers;
    plan.n_chunk_values = plan.n_chunk_servers = 6;
    return plan;
}
