#include "common/manifest/planner.h"

#include "common/base/memory.h"

#define DEFAULT_BUCKET_BYTES (25 * GW_MIB)
#define SMALL_MODEL_BUCKETS 6 /* so that even a small model has something to overlap */
#define SMALL_BUCKET_BYTES (256 * GW_KIB)

/* A sum should stay in cache, and a message should be worth its cost. */
#define MOST_CHUNK_VALUES (512 * GW_KIB)
#define LEAST_CHUNK_VALUES (16 * GW_KIB)
#define CHUNKS_PER_SERVER 4

/* The most that one early chunk from each slot may add up to. */
#define ALL_SLOTS_CHUNK_BYTES (32 * GW_MIB)

typedef struct planner {
    const gw_plan_request *request;
    gw_cuts *cuts;
    size_t chunk_capacity, bucket_capacity;
    uint64_t total_values, bucket_values; /* the latter is the most in one */
    size_t tensors_left;                  /* with `offset`, where the next chunk begins */
    uint64_t offset;
} planner;

static uint64_t most_bucket_values(const planner *p) {
    uint64_t bytes = p->request->bucket_bytes;
    if (bytes == 0)
        bytes = GW_CLAMP(4 * p->total_values / SMALL_MODEL_BUCKETS, SMALL_BUCKET_BYTES,
                         DEFAULT_BUCKET_BYTES);
    return GW_MAX(bytes / 4 / GW_BLOCK_VALUES, 1) * GW_BLOCK_VALUES;
}

static uint64_t most_chunk_values(const planner *p, gw_coding coding) {
    const gw_plan_request *request = p->request;
    gw_coding larger = gw_coding_of_mean(coding, request->slots);
    uint64_t block_bytes = gw_codec_bytes(larger, GW_BLOCK_VALUES);
    uint64_t values = GW_MIN(ALL_SLOTS_CHUNK_BYTES / request->slots / block_bytes * GW_BLOCK_VALUES,
                             p->total_values / (request->server_count * CHUNKS_PER_SERVER));
    uint64_t bytes = request->chunk_bytes ? request->chunk_bytes : GW_MOST_CHUNK_BYTES;
    return GW_MIN(GW_CLAMP(values, LEAST_CHUNK_VALUES, MOST_CHUNK_VALUES),
                  GW_MAX(bytes / block_bytes, 1) * GW_BLOCK_VALUES);
}

/* Whole tensors of one codec, while they fit. Only one that is larger than a bucket is split. */
static uint64_t measure_bucket(const planner *p, gw_coding *coding) {
    uint64_t values = 0, offset = p->offset;
    for (size_t left = p->tensors_left; left > 0; left--, offset = 0) {
        uint64_t size = p->request->tensor_values[left - 1], room = p->bucket_values - values;
        if (values == 0)
            *coding = gw_cuts_coding(p->cuts, left - 1);
        if (coding->codec != gw_cuts_coding(p->cuts, left - 1).codec)
            break;
        if (size - offset > room)
            return values + (size > p->bucket_values ? room - room % GW_BLOCK_VALUES : 0);
        values += size - offset;
    }
    return values;
}

/* Moves on by `wanted` values, or a few more to finish a block, and returns how many. */
static uint64_t advance(planner *p, uint64_t wanted) {
    uint64_t taken = 0;
    while (taken < wanted) {
        uint64_t rest = p->request->tensor_values[p->tensors_left - 1] - p->offset;
        uint64_t part = GW_MIN(rest, GW_ROUND_UP(wanted - taken, GW_BLOCK_VALUES));
        taken += part;
        p->offset += part;
        if (part == rest) {
            p->tensors_left--;
            p->offset = 0;
        }
    }
    return taken;
}

static gw_status cut_bucket(planner *p, uint64_t values, gw_coding coding, gw_error *error) {
    gw_cuts *cuts = p->cuts;
    size_t first = cuts->chunk_count;
    uint64_t chunks = GW_DIVIDE_UP(values, most_chunk_values(p, coding));
    if (first + chunks > GW_CHUNK_LIMIT)
        return gw_fail(error, GW_INVALID, "that makes over %u chunks: use larger buckets",
                       GW_CHUNK_LIMIT);
    GW_TRY(gw_reserve(&cuts->chunk_values, &p->chunk_capacity, first + chunks, 4, error));
    GW_TRY(gw_reserve(&cuts->bucket_chunks, &p->bucket_capacity, cuts->bucket_count + 1, 4, error));
    for (; values > 0 && chunks > 0; chunks--) {
        uint64_t taken = advance(p, GW_DIVIDE_UP(values, chunks));
        cuts->chunk_values[cuts->chunk_count++] = (uint32_t)taken;
        values -= taken;
    }
    cuts->bucket_chunks[cuts->bucket_count++] = (uint32_t)(cuts->chunk_count - first);
    return GW_OK;
}

/* Each chunk goes to the server that would finish it first, so every bucket is spread out too. */
static gw_status deal_chunks(gw_cuts *cuts, const double *weights, gw_error *error) {
    GW_TRY(GW_NEW(cuts->chunk_servers, cuts->chunk_count, error));
    double loads[GW_SERVER_LIMIT] = {0};
    for (size_t chunk = 0; chunk < cuts->chunk_count; chunk++) {
        double values = cuts->chunk_values[chunk];
        uint32_t best = 0;
        for (uint32_t server = 1; server < cuts->server_count; server++)
            if ((loads[server] + values) / weights[server] < (loads[best] + values) / weights[best])
                best = server;
        cuts->chunk_servers[chunk] = best;
        loads[best] += values;
    }
    return GW_OK;
}

gw_status gw_cuts_plan(const gw_plan_request *request, gw_cuts *cuts, gw_error *error) {
    GW_ASSERT(request->slots > 0 && request->server_count > 0 &&
              request->server_count <= GW_SERVER_LIMIT);
    *cuts = (gw_cuts){.coding = request->coding,
                      .slots = request->slots,
                      .tensor_count = request->tensor_count,
                      .tensor_values = request->tensor_values,
                      .server_count = request->server_count,
                      .is_exact = request->is_exact,
                      .is_magnitude = request->is_magnitude};
    planner p = {.request = request, .cuts = cuts, .tensors_left = request->tensor_count};
    for (size_t i = 0; i < request->tensor_count; i++)
        p.total_values += request->tensor_values[i];
    p.bucket_values = most_bucket_values(&p);
    gw_coding coding = request->coding;
    for (uint64_t values; (values = measure_bucket(&p, &coding)) > 0;)
        GW_TRY(cut_bucket(&p, values, coding, error));
    return deal_chunks(cuts, request->server_weights, error);
}

void gw_cuts_free(gw_cuts *cuts) {
    free(cuts->chunk_values);
    free(cuts->chunk_servers);
    free(cuts->bucket_chunks);
    *cuts = (gw_cuts){0};
}
