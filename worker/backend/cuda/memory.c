/* The pools' drivers for device and pinned memory. A pool calls them under its lock. */
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "worker/backend/cuda/internal.h"

static gw_cuda_marks *enter(void *context) {
    gw_cuda_marks *marks = context;
    gw_cuda_enter(&marks->cuda->device);
    return marks;
}

static void *allocate_on_device(void *context, size_t bytes) {
    void *memory;
    enter(context);
    return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : NULL;
}

static void release_on_device(void *context, void *memory, size_t bytes) {
    enter(context);
    cudaFree(memory);
}

static void *allocate_pinned(void *context, size_t bytes) {
    void *memory;
    enter(context);
    return cudaHostAlloc(&memory, bytes, cudaHostAllocDefault) == cudaSuccess ? memory : NULL;
}

static void release_pinned(void *context, void *memory, size_t bytes) {
    enter(context);
    cudaFreeHost(memory);
}

static void forget(void *context, void *event) {
    gw_cuda_marks *marks = context;
    gw_error error;
    if (gw_reserve(&marks->spare, &marks->capacity, marks->count + 1, sizeof(void *), &error) ==
        GW_OK)
        marks->spare[marks->count++] = event;
    else
        cudaEventDestroy(event);
}

static void *mark(void *context, gw_pool_stream stream) {
    gw_cuda_marks *marks = enter(context);
    cudaEvent_t event = marks->count > 0 ? marks->spare[--marks->count] : NULL;
    if (event || gw_cuda_create_event(&event) == cudaSuccess) {
        if (cudaEventRecord(event, stream) == cudaSuccess)
            return event;
        forget(marks, event);
    }
    cudaStreamSynchronize(stream); /* without a mark, waiting is the only safe course */
    return NULL;
}

/* After a fault nothing runs any more, so that counts as passed too. */
static bool has_passed(void *context, void *event, bool wait) {
    enter(context);
    return (wait ? cudaEventSynchronize(event) : cudaEventQuery(event)) != cudaErrorNotReady;
}

gw_status gw_cuda_create_pools(gw_cuda *cuda, gw_error *error) {
    cuda->device_marks.cuda = cuda->pinned_marks.cuda = cuda;
    gw_pool_driver on_device = {
        "device", &cuda->device_marks, allocate_on_device, release_on_device, mark, has_passed,
        forget};
    gw_pool_driver pinned = {"pinned", &cuda->pinned_marks, allocate_pinned, release_pinned,
                             mark,     has_passed,          forget};
    GW_TRY(gw_pool_create(&on_device, UINT64_MAX, &cuda->device.memory, error));
    return gw_pool_create(&pinned, gw_usable_memory_bytes() / 2, &cuda->device.pinned_memory,
                          error);
}

static void destroy_marks(gw_cuda_marks *marks) {
    while (marks->count > 0)
        cudaEventDestroy(marks->spare[--marks->count]);
    free(marks->spare);
    *marks = (gw_cuda_marks){0};
}

void gw_cuda_destroy_pools(gw_cuda *cuda) {
    GW_DROP(cuda->device.memory, gw_pool_destroy);
    GW_DROP(cuda->device.pinned_memory, gw_pool_destroy);
    destroy_marks(&cuda->device_marks);
    destroy_marks(&cuda->pinned_marks);
}
