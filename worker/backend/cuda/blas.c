/* Matrix products through cuBLAS. */
#include "worker/backend/cuda/internal.h"

/* What NVIDIA advises for Hopper. With a workspace of its own, cuBLAS allocates nothing later and
 * chooses the same kernels each time. */
#define WORKSPACE_BYTES (32 * GW_MIB)

static gw_status blas_status(const gw_cuda *cuda, cublasStatus_t code, gw_error *error) {
    if (code == CUBLAS_STATUS_SUCCESS)
        return GW_OK;
    gw_status status = code == CUBLAS_STATUS_ALLOC_FAILED ? GW_EXHAUSTED : GW_FAILED;
    return gw_fail(error, status, "cuda:%d failed in cuBLAS: %s", cuda->ordinal,
                   cuda->cublas->cublasGetStatusString(code));
}

gw_status gw_cuda_create_blas(gw_cuda *cuda, gw_error *error) {
    GW_TRY(gw_cuda_load_blas(&cuda->cublas, error));
    GW_TRY(gw_cuda_status(cuda, cudaMalloc(&cuda->blas_workspace, WORKSPACE_BYTES),
                          "allocating for cuBLAS", error));
    GW_TRY(blas_status(cuda, cuda->cublas->cublasCreate(&cuda->blas), error));
    GW_TRY(blas_status(cuda, cuda->cublas->cublasSetStream(cuda->blas, cuda->stream), error));
    /* Only now: setting the stream resets the workspace. */
    GW_TRY(blas_status(
        cuda, cuda->cublas->cublasSetWorkspace(cuda->blas, cuda->blas_workspace, WORKSPACE_BYTES),
        error));
    /* Sums stay fp32 even where the result is bf16, and fp32 products are not rounded to TF32. */
    return blas_status(cuda,
                       cuda->cublas->cublasSetMathMode(
                           cuda->blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
                       error);
}

void gw_cuda_destroy_blas(gw_cuda *cuda) {
    if (cuda->blas)
        cuda->cublas->cublasDestroy(cuda->blas);
    cudaFree(cuda->blas_workspace);
}

/* cuBLAS is column-major, so it sees each of our matrices transposed. Asking it for b * a therefore
 * gives our a * b. */
void gw_cuda_multiply(gw_cuda *cuda, const gw_cuda_products *products) {
    const gw_matmul *p = &products->each;
    const float one = 1, beta = p->accumulate ? 1 : 0;
    cudaDataType_t type = cuda->device.precision == GW_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    cublasStatus_t code = cuda->cublas->cublasGemmStridedBatchedEx(
        cuda->blas, p->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
        p->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, (int)p->n, (int)p->m, (int)p->k, &one, p->b,
        type, (int)products->strides[1], (long long)products->distances[1], p->a, type,
        (int)products->strides[0], (long long)products->distances[0], &beta, p->c,
        p->c_is_float ? CUDA_R_32F : type, (int)products->strides[2],
        (long long)products->distances[2], (int)products->count, CUBLAS_COMPUTE_32F,
        CUBLAS_GEMM_DEFAULT);
    gw_error error;
    if (blas_status(cuda, code, &error) != GW_OK)
        gw_device_note_fault(&cuda->device, &error);
}
