/* cuBLAS's batched product, as its manual has it: column-major, with its checks of the arguments.
 */
#include <cublas_v2.h>
#include <cuda_bf16.h>

#include <vector>

#include "emulator.h"

struct emulated_blas {
    cudaStream_t stream;
};

namespace {

/* A batch of matrices as they are stored, before any transposing. */
struct operand {
    const void *values;
    cudaDataType_t type;
    size_t rows, columns;
    long long leading, distance;

    size_t value_bytes() const {
        return type == CUDA_R_32F ? 4 : 2;
    }

    size_t index(int matrix, size_t row, size_t column) const {
        return matrix * distance + column * leading + row;
    }

    float get(size_t at) const {
        return type == CUDA_R_32F
                   ? static_cast<const float *>(values)[at]
                   : __bfloat162float(static_cast<const __nv_bfloat16 *>(values)[at]);
    }

    void set(size_t at, float value) const {
        if (type == CUDA_R_32F)
            static_cast<float *>(const_cast<void *>(values))[at] = value;
        else
            static_cast<__nv_bfloat16 *>(const_cast<void *>(values))[at] =
                __float2bfloat16_rn(value);
    }

    bool is_on_device(int count) const {
        return reinterpret_cast<uintptr_t>(values) % value_bytes() == 0 &&
               emulator::is_device_memory(values,
                                          index(count - 1, rows, columns - 1) * value_bytes());
    }
};

struct product {
    operand a, b, c;
    bool a_transposed, b_transposed;
    size_t k;
    float alpha, beta;
};

void multiply(const product &p, int matrix) {
    size_t m = p.c.rows;
    std::vector<float> a(m * p.k), column(m);
    for (size_t i = 0; i < p.k; i++)
        for (size_t row = 0; row < m; row++)
            a[i * m + row] =
                p.a.get(p.a_transposed ? p.a.index(matrix, i, row) : p.a.index(matrix, row, i));
    for (size_t j = 0; j < p.c.columns; j++) {
        std::fill(column.begin(), column.end(), 0.0F);
        for (size_t i = 0; i < p.k; i++) {
            float factor =
                p.b.get(p.b_transposed ? p.b.index(matrix, j, i) : p.b.index(matrix, i, j));
            for (size_t row = 0; row < m; row++)
                column[row] += a[i * m + row] * factor;
        }
        for (size_t row = 0; row < m; row++) { /* with a beta of 0, c need not hold numbers */
            size_t at = p.c.index(matrix, row, j);
            p.c.set(at, p.alpha * column[row] + (p.beta == 0 ? 0 : p.beta * p.c.get(at)));
        }
    }
}

cublasStatus_t reject(cublasStatus_t code, const char *why) {
    emulator::refuse(cudaErrorInvalidValue, why);
    return code;
}

cublasStatus_t check(const product &p, int count) {
    if (p.a.type != p.b.type || (p.a.type == CUDA_R_32F && p.c.type != CUDA_R_32F))
        return reject(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLAS has no product of these types");
    for (const operand &each : {p.a, p.b, p.c}) {
        if (each.leading < static_cast<long long>(each.rows))
            return reject(CUBLAS_STATUS_INVALID_VALUE, "a leading dimension is less than the rows");
        if (!each.is_on_device(count))
            return reject(CUBLAS_STATUS_EXECUTION_FAILED, "a matrix is not within device memory");
    }
    if (count > 1 && p.c.distance < static_cast<long long>(p.c.index(0, p.c.rows, p.c.columns - 1)))
        return reject(CUBLAS_STATUS_INVALID_VALUE, "the results of a batch overlap");
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m, int n, int k,
    const void *alpha, const void *a, cudaDataType_t a_type, int a_leading, long long a_distance,
    const void *b, cudaDataType_t b_type, int b_leading, long long b_distance, const void *beta,
    void *c, cudaDataType_t c_type, int c_leading, long long c_distance, int count,
    cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    std::lock_guard held(emulator::lock);
    if (m < 1 || n < 1 || k < 1 || count < 1)
        return reject(CUBLAS_STATUS_INVALID_VALUE,
                      "a size is negative, or 0 (which is not emulated)");
    bool at = a_op == CUBLAS_OP_T, bt = b_op == CUBLAS_OP_T;
    size_t rows = m, columns = n, depth = k;
    product p = {{a, a_type, at ? depth : rows, at ? rows : depth, a_leading, a_distance},
                 {b, b_type, bt ? columns : depth, bt ? depth : columns, b_leading, b_distance},
                 {c, c_type, rows, columns, c_leading, c_distance},
                 at,
                 bt,
                 depth,
                 *static_cast<const float *>(alpha),
                 *static_cast<const float *>(beta)};
    if (cublasStatus_t code = check(p, count))
        return code;
    cudaError_t queued = emulator::enqueue(handle->stream, [p, count] {
        for (int matrix = 0; matrix < count; matrix++)
            multiply(p, matrix);
    });
    return queued == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char *cublasGetStatusString(cublasStatus_t code) {
    return "the emulation refused it";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = new emulated_blas{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion(cublasHandle_t handle, int *version) {
    *version = 130102;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    std::lock_guard held(emulator::lock);
    if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0 ||
        !emulator::is_device_memory(workspace, bytes))
        return reject(CUBLAS_STATUS_INVALID_VALUE,
                      "a workspace must be device memory, aligned to 256");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    return CUBLAS_STATUS_SUCCESS;
}
