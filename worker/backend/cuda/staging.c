/* Chunks between the GPU and the wire. They are encoded and decoded on the GPU, so only encoded
 * bytes cross PCIe, and each direction has a stream that runs beside the backward pass.
 *
 *     compute:  ... gradient ─ event                      ┌ wait ─ AdamW ...
 *     outbound:                └ wait ─ encode ─ copy     │
 *     inbound:                            copy ─ decode ─ event
 *
 * A program may compute on several streams, and names each in its turn. The stream `gathered` has
 * no work of its own: it waits for each of those when the program turns from it, and for the
 * present one when a bucket is whole. So a bucket's event, recorded there, comes after all of them.
 *
 * If no kernel fits the GPU, host_codecs.c does the work instead, in the order of the same streams.
 */
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/backend/cuda/internal.h"

/* Pinned buffers for results: the network fills one while the others are copied. */
#define ARRIVAL_BUFFERS 4

/* Belongs to one thread, which alone writes its fault. */
typedef struct direction {
    cudaStream_t stream;
    uint8_t *on_device; /* one chunk is enough, since the stream keeps its uses apart */
    uint8_t *pinned;
    gw_cuda_piece *piece; /* in place of `on_device`, if no kernel fits */
    cudaEvent_t drained;
    cudaError_t fault;
} direction;

typedef struct cuda_staging {
    gw_staging table;
    gw_cuda *cuda;
    bool has_kernels;
    cudaStream_t compute;
    cudaStream_t gathered; /* NULL for a device that computes on its own stream alone */
    cudaEvent_t computed;
    direction out, in;
    size_t buffer_bytes;
    cudaEvent_t *bucket_events;
    uint32_t bucket_count;
    cudaEvent_t arrival_copied[ARRIVAL_BUFFERS];
    uint64_t arrivals;
} cuda_staging;

static cuda_staging *enter(gw_staging *table) {
    cuda_staging *staging = (cuda_staging *)table;
    gw_cuda_enter(&staging->cuda->device);
    return staging;
}

static void note(direction *way, cudaError_t code) {
    if (way->fault == cudaSuccess)
        way->fault = code;
}

static gw_queue queue_of(const cuda_staging *staging, const direction *way) {
    return (gw_queue){way->stream, .block_limit = staging->cuda->block_limit};
}

static gw_status equip(cuda_staging *staging, direction *way, size_t buffers, gw_error *error) {
    gw_device *device = &staging->cuda->device;
    way->fault = cudaSuccess;
    if (staging->has_kernels)
        GW_TRY(gw_pool_allocate(device->memory, staging->buffer_bytes, way->stream,
                                (void **)&way->on_device, error));
    else
        GW_TRY(gw_pool_allocate(device->pinned_memory, sizeof *way->piece, NULL,
                                (void **)&way->piece, error));
    return gw_pool_allocate(device->pinned_memory, buffers * staging->buffer_bytes, NULL,
                            (void **)&way->pinned, error);
}

static gw_status begin(gw_staging *table, const gw_staging_needs *needs, uint8_t **buffers,
                       gw_error *error) {
    cuda_staging *staging = enter(table);
    *buffers = NULL;
    staging->buffer_bytes = needs->buffer_bytes;
    GW_TRY(equip(staging, &staging->out, needs->buffers, error));
    GW_TRY(equip(staging, &staging->in, ARRIVAL_BUFFERS, error));
    GW_TRY(GW_NEW(staging->bucket_events, needs->buckets, error));
    for (; staging->bucket_count < needs->buckets; staging->bucket_count++)
        GW_TRY(gw_cuda_status(staging->cuda,
                              gw_cuda_create_event(&staging->bucket_events[staging->bucket_count]),
                              "creating an event", error));
    *buffers = staging->out.pinned;
    staging->out.pinned = NULL; /* the caller's from now on */
    return GW_OK;
}

static void release(gw_staging *table, uint8_t *buffers) {
    gw_pool *pinned_memory = ((cuda_staging *)table)->cuda->device.pinned_memory;
    gw_error error;
    GW_ASSERT(gw_pool_release(pinned_memory, buffers, NULL, &error) == GW_OK);
}

/* The streams may still use the caller's gradients, which it is about to free. */
static void end_direction(cuda_staging *staging, direction *way) {
    gw_device *device = &staging->cuda->device;
    gw_error error;
    cudaStreamSynchronize(way->stream);
    GW_ASSERT(gw_pool_release(device->memory, way->on_device, NULL, &error) == GW_OK);
    release(&staging->table, way->pinned);
    release(&staging->table, (uint8_t *)way->piece);
    way->on_device = way->pinned = NULL;
    way->piece = NULL;
}

/* A fixed rank's next plan encodes the buckets that were ready, with no events to wait for. */
static void end(gw_staging *table) {
    cuda_staging *staging = enter(table);
    end_direction(staging, &staging->out);
    end_direction(staging, &staging->in);
    while (staging->bucket_count > 0) {
        cudaEventSynchronize(staging->bucket_events[--staging->bucket_count]);
        cudaEventDestroy(staging->bucket_events[staging->bucket_count]);
    }
    free(staging->bucket_events);
    staging->bucket_events = NULL;
}

static gw_status allocate(gw_staging *table, size_t count, float **values, gw_error *error) {
    cuda_staging *staging = enter(table);
    direction *out = &staging->out;
    GW_TRY(gw_pool_allocate(staging->cuda->device.memory, count * sizeof(float), out->stream,
                            (void **)values, error));
    note(out, cudaMemsetAsync(*values, 0, count * sizeof(float), out->stream));
    return GW_OK;
}

static void free_values(gw_staging *table, float *values) {
    cuda_staging *staging = enter(table);
    gw_error error;
    GW_ASSERT(gw_pool_release(staging->cuda->device.memory, values, staging->out.stream, &error) ==
              GW_OK);
}

static void gather(cuda_staging *staging) {
    gw_cuda_check(staging->cuda, cudaEventRecord(staging->computed, staging->compute),
                  "recording an event on the program's stream");
    gw_cuda_check(staging->cuda, cudaStreamWaitEvent(staging->gathered, staging->computed, 0),
                  "waiting for the program's stream");
}

/* A later slot may record the event again before the encoder has come to it; that only waits more.
 */
static void bucket_ready(gw_staging *table, uint32_t bucket) {
    cuda_staging *staging = enter(table);
    if (staging->gathered)
        gather(staging);
    cudaStream_t stream = staging->gathered ? staging->gathered : staging->compute;
    gw_cuda_check(staging->cuda, cudaEventRecord(staging->bucket_events[bucket], stream),
                  "recording an event");
}

static void encode(gw_staging *table, uint32_t bucket, gw_coding coding, const gw_run *runs,
                   size_t run_count, uint8_t *buffer) {
    cuda_staging *staging = enter(table);
    direction *out = &staging->out;
    size_t done = 0;
    note(out, cudaStreamWaitEvent(out->stream, staging->bucket_events[bucket], 0));
    for (const gw_run *run = runs; run < runs + run_count; run++) {
        uint8_t *to = out->on_device + done;
        size_t bytes = gw_codec_bytes(coding, run->count);
        if (!gw_run_has_memory(run) && !run->residual)
            note(out, cudaMemsetAsync(to, 0, bytes, out->stream));
        else if (run->values && coding.codec == GW_CODEC_NONE)
            note(out,
                 cudaMemcpyAsync(to, run->values, bytes, cudaMemcpyDeviceToDevice, out->stream));
        else
            note(out, gw_kernel_encode(queue_of(staging, out), coding, *run, to));
        done += bytes;
    }
    note(out, cudaMemcpyAsync(buffer, out->on_device, done, cudaMemcpyDeviceToHost, out->stream));
}

static void encode_on_host(gw_staging *table, uint32_t bucket, gw_coding coding, const gw_run *runs,
                           size_t run_count, uint8_t *buffer) {
    cuda_staging *staging = enter(table);
    direction *out = &staging->out;
    note(out, cudaStreamWaitEvent(out->stream, staging->bucket_events[bucket], 0));
    for (const gw_run *run = runs; run < runs + run_count; run++) {
        note(out, gw_cuda_encode_on_host(out->stream, out->piece, coding, run, buffer));
        buffer += gw_codec_bytes(coding, run->count);
    }
}

static gw_status encoded(gw_staging *table, gw_error *error) {
    cuda_staging *staging = enter(table);
    note(&staging->out, cudaEventRecord(staging->out.drained, staging->out.stream));
    note(&staging->out, cudaEventSynchronize(staging->out.drained));
    return gw_cuda_status(staging->cuda, staging->out.fault, "encoding gradients", error);
}

/* This needs no wait for the compute streams: a result exists only once our own contribution has
 * been encoded, which came after every earlier use of that memory. */
static void decode(gw_staging *table, gw_coding coding, gw_reader *bytes, const gw_run *runs,
                   size_t run_count) {
    cuda_staging *staging = enter(table);
    direction *in = &staging->in;
    size_t turn = staging->arrivals++ % ARRIVAL_BUFFERS, size = bytes->remaining;
    uint8_t *pinned = in->pinned + turn * staging->buffer_bytes, *from = in->on_device;
    note(in, cudaEventSynchronize(staging->arrival_copied[turn]));
    gw_reader_take(bytes, pinned, size);
    note(in, cudaMemcpyAsync(from, pinned, size, cudaMemcpyHostToDevice, in->stream));
    note(in, cudaEventRecord(staging->arrival_copied[turn], in->stream));
    for (const gw_run *run = runs; run < runs + run_count; run++) {
        size_t run_bytes = gw_codec_bytes(coding, run->count);
        if (run->values && coding.codec == GW_CODEC_NONE)
            note(in, cudaMemcpyAsync(run->values, from, run_bytes, cudaMemcpyDeviceToDevice,
                                     in->stream));
        else if (gw_run_has_memory(run))
            note(in, gw_kernel_decode(queue_of(staging, in), coding, from, *run));
        from += run_bytes;
    }
}

static void decode_on_host(gw_staging *table, gw_coding coding, gw_reader *bytes,
                           const gw_run *runs, size_t run_count) {
    direction *in = &enter(table)->in;
    for (const gw_run *run = runs; run < runs + run_count; run++)
        note(in, gw_cuda_decode_on_host(in->stream, in->piece, coding, bytes, run));
}

/* An event that has never been recorded holds nothing up. */
static void await_averages(cuda_staging *staging) {
    gw_cuda_check(staging->cuda, cudaStreamWaitEvent(staging->compute, staging->in.drained, 0),
                  "waiting for the averages");
}

void gw_cuda_show_averages(gw_staging *table) {
    cuda_staging *staging = enter(table);
    gw_cuda_check(staging->cuda, cudaEventRecord(staging->in.drained, staging->in.stream),
                  "recording an event");
    await_averages(staging);
}

/* After the commit, so the network thread has nothing to decode. The host does not wait. */
static gw_status decoded(gw_staging *table, gw_error *error) {
    cuda_staging *staging = (cuda_staging *)table;
    gw_cuda_show_averages(table);
    GW_TRY(gw_device_take_fault(&staging->cuda->device, error));
    return gw_cuda_status(staging->cuda, staging->in.fault, "decoding averages", error);
}

/* Its small kernels go ahead of the backward pass's, whenever a processor comes free. */
static cudaError_t open_direction(direction *way) {
    int least, greatest;
    note(way, cudaDeviceGetStreamPriorityRange(&least, &greatest));
    if (way->fault == cudaSuccess)
        note(way, cudaStreamCreateWithPriority(&way->stream, cudaStreamNonBlocking, greatest));
    note(way, gw_cuda_create_event(&way->drained));
    return way->fault;
}

static cudaError_t prepare_to_gather(cuda_staging *staging) {
    cudaError_t code = cudaStreamCreateWithPriority(&staging->gathered, cudaStreamNonBlocking, 0);
    return code == cudaSuccess ? gw_cuda_create_event(&staging->computed) : code;
}

static void choose_codecs(cuda_staging *staging) {
    cudaError_t code = gw_kernel_find_codecs();
    staging->has_kernels = code == cudaSuccess;
    if (staging->has_kernels)
        return;
    staging->table.encode = encode_on_host;
    staging->table.decode = decode_on_host;
    gw_log(GW_LOG_WARN,
           "gradients pass through host memory, since no kernel of this build fits cuda:%d (%s)",
           staging->cuda->ordinal, cudaGetErrorString(code));
}

gw_status gw_cuda_create_staging(gw_cuda *cuda, gw_error *error) {
    cuda_staging *staging;
    GW_TRY(GW_NEW(staging, 1, error));
    staging->table = (gw_staging){false,        begin,  end,     release, allocate, free_values,
                                  bucket_ready, encode, encoded, decode,  decoded};
    staging->cuda = cuda;
    staging->compute = cuda->stream;
    cuda->device.staging = &staging->table;
    choose_codecs(staging);
    for (size_t i = 0; i < ARRIVAL_BUFFERS; i++)
        note(&staging->in, gw_cuda_create_event(&staging->arrival_copied[i]));
    if (!cuda->stream)
        GW_TRY(gw_cuda_status(cuda, prepare_to_gather(staging), "creating a stream", error));
    GW_TRY(gw_cuda_status(cuda, open_direction(&staging->in), "creating a stream", error));
    return gw_cuda_status(cuda, open_direction(&staging->out), "creating a stream", error);
}

void gw_cuda_follow(gw_staging *table, void *stream) {
    if (((cuda_staging *)table)->compute == stream)
        return;
    cuda_staging *staging = enter(table);
    gather(staging);
    staging->compute = stream;
    await_averages(staging);
}

void gw_cuda_close_staging(gw_staging *table) {
    gw_cuda_destroy(&((cuda_staging *)table)->cuda->device);
}

static void close_direction(direction *way) {
    if (way->drained)
        cudaEventDestroy(way->drained);
    if (way->stream)
        cudaStreamDestroy(way->stream);
}

void gw_cuda_destroy_staging(gw_cuda *cuda) {
    cuda_staging *staging = (cuda_staging *)cuda->device.staging;
    if (!staging)
        return;
    for (size_t i = 0; i < ARRIVAL_BUFFERS; i++)
        if (staging->arrival_copied[i])
            cudaEventDestroy(staging->arrival_copied[i]);
    if (staging->computed)
        cudaEventDestroy(staging->computed);
    if (staging->gathered)
        cudaStreamDestroy(staging->gathered);
    close_direction(&staging->in);
    close_direction(&staging->out);
    free(staging);
}
