/* What the host's side of the CUDA backend shares. */
#pragma once

#include <cublas_v2.h>

#include "worker/backend/cuda/kernels.h"
#include "worker/backend/device.h"

typedef struct gw_cuda gw_cuda;

/* The functions of cuBLAS that we call, under their own names. */
#define GW_CUBLAS_FUNCTIONS(EACH)                                                                  \
    EACH(cublasCreate)                                                                             \
    EACH(cublasDestroy)                                                                            \
    EACH(cublasGemmStridedBatchedEx)                                                               \
    EACH(cublasGetStatusString)                                                                    \
    EACH(cublasGetVersion) EACH(cublasSetMathMode) EACH(cublasSetStream) EACH(cublasSetWorkspace)
#define GW_CUBLAS_POINTER(name) __typeof__(name) *(name);

typedef struct gw_cublas {
    GW_CUBLAS_FUNCTIONS(GW_CUBLAS_POINTER)
} gw_cublas;

/* Events that a pool has used as marks, kept so that a warm step creates none. */
typedef struct gw_cuda_marks {
    gw_cuda *cuda;
    cudaEvent_t *spare;
    size_t count, capacity;
} gw_cuda_marks;

struct gw_cuda {
    gw_device device;
    int ordinal;
    uint32_t block_limit;
    cudaStream_t stream;
    cudaEvent_t fences[GW_FENCE_COUNT];
    const gw_cublas *cublas;
    cublasHandle_t blas;
    void *blas_workspace;
    bool fuses_attention;
    gw_cuda_marks device_marks, pinned_marks;
};

/* CUDA keeps a current GPU for each thread, so every way into the backend begins with this. */
static inline gw_cuda *gw_cuda_enter(gw_device *device) {
    gw_cuda *cuda = (gw_cuda *)device;
    cudaSetDevice(cuda->ordinal); /* if that fails, so does the next call */
    return cuda;
}

/* A program that calls the library finds its current GPU as it was, once this scope has ended. */
#define GW_KEEP_CONTEXT()                                                                          \
    __attribute__((cleanup(gw_cuda_restore_context), unused)) void *const kept_context =           \
        gw_cuda_current_context()

void *gw_cuda_current_context(void);
void gw_cuda_restore_context(void *const *context);

static inline gw_queue gw_cuda_queue(const gw_cuda *cuda) {
    return (gw_queue){cuda->stream, cuda->block_limit, cuda->device.precision == GW_BF16};
}

/* Words a failure of `action`, unless `code` is cudaSuccess. */
gw_status gw_cuda_status(const gw_cuda *cuda, cudaError_t code, const char *action,
                         gw_error *error);

/* The same, but kept as the device's fault. Only on the thread that drives the device. */
void gw_cuda_check(gw_cuda *cuda, cudaError_t code, const char *action);

/* An event that a waiting thread sleeps on. */
static inline cudaError_t gw_cuda_create_event(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDisableTiming | cudaEventBlockingSync);
}

gw_status gw_cuda_create_pools(gw_cuda *cuda, gw_error *error);
void gw_cuda_destroy_pools(gw_cuda *cuda);

gw_status gw_cuda_create_staging(gw_cuda *cuda, gw_error *error);
void gw_cuda_destroy_staging(gw_cuda *cuda);

/* As the module's `follow`, `show_averages` and `close_staging`. */
void gw_cuda_follow(gw_staging *table, void *stream);
void gw_cuda_show_averages(gw_staging *table);
void gw_cuda_close_staging(gw_staging *table);

/* Pinned memory for a piece of a run, which is a whole number of blocks. */
enum {
    GW_CUDA_PIECE_VALUES = 64 * GW_BLOCK_VALUES
};

typedef struct gw_cuda_piece {
    union {
        float values[GW_CUDA_PIECE_VALUES];
        uint16_t halves[GW_CUDA_PIECE_VALUES];
    };
    float residual[GW_CUDA_PIECE_VALUES], next_residual[GW_CUDA_PIECE_VALUES];
} gw_cuda_piece;

/* As the codecs' kernels, but by the CPU, and with `bytes` on the host. Both wait for `stream`. */
cudaError_t gw_cuda_encode_on_host(cudaStream_t stream, gw_cuda_piece *host, gw_coding coding,
                                   const gw_run *run, uint8_t *bytes);
cudaError_t gw_cuda_decode_on_host(cudaStream_t stream, gw_cuda_piece *host, gw_coding coding,
                                   gw_reader *bytes, const gw_run *run);

/* On any thread. The library stays loaded for good. */
gw_status gw_cuda_load_blas(const gw_cublas **cublas, gw_error *error);

gw_status gw_cuda_create_blas(gw_cuda *cuda, gw_error *error);
void gw_cuda_destroy_blas(gw_cuda *cuda);

/* `count` products of parts of larger matrices. Strides and distances are in values. */
typedef struct gw_cuda_products {
    gw_matmul each;
    size_t strides[3];   /* between the rows of a, b and c */
    size_t distances[3]; /* between one product's a, b and c, and the next's */
    size_t count;
} gw_cuda_products;

void gw_cuda_multiply(gw_cuda *cuda, const gw_cuda_products *products);

/* Memory for sums over `rows`; then, once a kernel has filled it, adds it up and releases it. */
float *gw_cuda_begin_sums(gw_cuda *cuda, size_t rows, const gw_totals *totals);
void gw_cuda_finish_sums(gw_cuda *cuda, size_t rows, const gw_totals *totals, float *band_sums);

/* Attention for any precision and shape, whose scores pass through memory. */
size_t gw_cuda_unfused_bytes(gw_device *device, const gw_attention *attention);
void gw_cuda_unfused_attention(gw_device *device, const gw_attention *attention);
void gw_cuda_unfused_backward(gw_device *device, const gw_attention *attention, const void *d_out,
                              void *d_qkv, float *d_bias);

/* Sets `fuses_attention` if the fused kernels agree with that on this GPU. */
gw_status gw_cuda_prove_fused_attention(gw_cuda *cuda, gw_error *error);

size_t gw_cuda_attention_bytes(gw_device *device, const gw_attention *attention);
void gw_cuda_attention(gw_device *device, const gw_attention *attention);
void gw_cuda_cached_attention(gw_device *device, const gw_attention *attention,
                              const gw_kv_cache *cache);
void gw_cuda_attention_backward(gw_device *device, const gw_attention *attention, const void *d_out,
                                void *d_qkv, float *d_bias);

extern const gw_device_table gw_cuda_table;
void gw_cuda_destroy(gw_device *device);
