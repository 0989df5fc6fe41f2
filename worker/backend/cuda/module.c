/* The module's entry: finding GPUs, and opening one. */
#include "worker/backend/module.h"

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/backend/cuda/internal.h"

#define BLOCKS_PER_PROCESSOR 64
#define OLDEST_CAPABILITY 8

gw_status gw_cuda_status(const gw_cuda *cuda, cudaError_t code, const char *action,
                         gw_error *error) {
    if (code == cudaSuccess)
        return GW_OK;
    gw_status status = code == cudaErrorMemoryAllocation ? GW_EXHAUSTED : GW_FAILED;
    return gw_fail(error, status, "cuda:%d failed in %s: %s", cuda->ordinal, action,
                   cudaGetErrorString(code));
}

void gw_cuda_check(gw_cuda *cuda, cudaError_t code, const char *action) {
    gw_error error;
    if (gw_cuda_status(cuda, code, action, &error) != GW_OK)
        gw_device_note_fault(&cuda->device, &error);
}

static gw_status count_devices(int *count, gw_error *error) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t code = cudaGetDeviceCount(count);
    if (code == cudaErrorInsufficientDriver && driver > 0)
        return gw_fail(error, GW_INVALID,
                       "the NVIDIA driver is for CUDA %d.%d, and this build needs %d",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (code != cudaSuccess || *count == 0)
        return gw_fail(error, GW_INVALID, "CUDA finds no GPU (%s)", cudaGetErrorString(code));
    return GW_OK;
}

static gw_status check_training(int ordinal, gw_error *error) {
    int capability = 0;
    /* A device that does not answer gives its real error when it is opened. */
    cudaError_t code =
        cudaDeviceGetAttribute(&capability, cudaDevAttrComputeCapabilityMajor, ordinal);
    if (code == cudaSuccess && capability < OLDEST_CAPABILITY)
        return gw_fail(error, GW_INVALID,
                       "cuda:%d is older than Ampere, the oldest that the trainer supports",
                       ordinal);
    const gw_cublas *cublas;
    return gw_cuda_load_blas(&cublas, error);
}

void gw_cuda_destroy(gw_device *device) {
    gw_cuda *cuda = gw_cuda_enter(device);
    if (cuda->stream)
        cudaStreamSynchronize(cuda->stream);
    gw_cuda_destroy_pools(cuda);
    gw_cuda_destroy_staging(cuda);
    gw_cuda_destroy_blas(cuda);
    for (size_t i = 0; i < GW_FENCE_COUNT; i++)
        if (cuda->fences[i])
            cudaEventDestroy(cuda->fences[i]);
    if (cuda->stream)
        cudaStreamDestroy(cuda->stream);
    free(cuda);
}

static gw_status prepare_to_compute(gw_cuda *cuda, const char *name, gw_error *error) {
    GW_TRY(gw_cuda_status(cuda,
                          cudaStreamCreateWithPriority(&cuda->stream, cudaStreamNonBlocking, 0),
                          "creating a stream", error));
    cuda->device.stream = cuda->stream;
    for (size_t i = 0; i < GW_FENCE_COUNT; i++)
        GW_TRY(gw_cuda_status(cuda, gw_cuda_create_event(&cuda->fences[i]), "creating an event",
                              error));
    GW_TRY(gw_cuda_create_blas(cuda, error));
    GW_TRY(gw_cuda_prove_fused_attention(cuda, error));
    int version = 0; /* cuBLAS promises the same bits only within one */
    cuda->cublas->cublasGetVersion(cuda->blas, &version);
    gw_format(cuda->device.kind, sizeof cuda->device.kind, "cuda/cublas-%d.%d.%d%s/%s",
              version / 10000, version / 100 % 100, version % 100,
              cuda->fuses_attention ? "" : "/unfused", name);
    return GW_OK;
}

static gw_status prepare(gw_cuda *cuda, bool computes, gw_error *error) {
    struct cudaDeviceProp facts;
    GW_TRY(gw_cuda_status(cuda, cudaSetDevice(cuda->ordinal), "starting", error));
    GW_TRY(gw_cuda_status(cuda, cudaGetDeviceProperties(&facts, cuda->ordinal), "starting", error));
    cuda->block_limit = (uint32_t)facts.multiProcessorCount * BLOCKS_PER_PROCESSOR;
    GW_TRY(gw_cuda_create_pools(cuda, error));
    if (computes)
        GW_TRY(prepare_to_compute(cuda, facts.name, error));
    return gw_cuda_create_staging(cuda, error);
}

static gw_status create(int ordinal, bool computes, gw_device **device, gw_error *error) {
    gw_cuda *cuda;
    GW_TRY(GW_NEW(cuda, 1, error));
    cuda->device.table = &gw_cuda_table;
    cuda->ordinal = ordinal;
    gw_status status = prepare(cuda, computes, error);
    if (status == GW_OK)
        *device = &cuda->device;
    else
        gw_cuda_destroy(&cuda->device);
    return status;
}

static gw_status open_device(int ordinal, gw_device **device, gw_error *error) {
    return create(ordinal, true, device, error);
}

static gw_status open_staging(int ordinal, gw_staging **staging, gw_error *error) {
    GW_KEEP_CONTEXT();
    gw_device *device;
    GW_TRY(create(ordinal, false, &device, error));
    *staging = device->staging;
    return GW_OK;
}

__attribute__((visibility("default"))) const gw_backend_module gw_module = {
    GW_VERSION,   GW_CUDA_IS_EMULATED, count_devices,         check_training,       open_device,
    open_staging, gw_cuda_follow,      gw_cuda_show_averages, gw_cuda_close_staging};
