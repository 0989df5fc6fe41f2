/* Shows that the emulation catches what it is there to catch. Each sin is committed in a process
 * of its own, since a fault is sticky, and must be noticed; the same code without it must not be.
 */
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "common/base/floats.h"

extern double2 gw_shared_memory[];

namespace {

constexpr unsigned THREADS = 64;
constexpr size_t BYTES = THREADS * sizeof(unsigned);

cudaStream_t stream, other_stream;
unsigned *values, *pinned;

template <typename... Arguments>
cudaError_t launch(unsigned threads, void (*kernel)(Arguments...), Arguments... arguments) {
    cudaLaunchConfig_t config = {dim3(1), dim3(threads), BYTES, stream};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

void mirror(unsigned *out, bool skip_barrier, unsigned shift) {
    auto *shared = reinterpret_cast<unsigned *>(gw_shared_memory) + shift;
    shared[threadIdx.x] = THREADS - 1 - threadIdx.x;
    if (!skip_barrier)
        __syncthreads();
    out[threadIdx.x] = shared[THREADS - 1 - threadIdx.x];
}

void shuffle(bool diverge) {
    if (!diverge || threadIdx.x % 2)
        __shfl_xor_sync(0xffffffffU, 1, 1);
}

bool counts_up(cudaStream_t reader) {
    bool right = !cudaMemcpyAsync(pinned, values, BYTES, cudaMemcpyDeviceToHost, reader) &&
                 !cudaStreamSynchronize(reader);
    for (unsigned i = 0; i < THREADS; i++)
        right &= pinned[i] == i;
    return right;
}

bool crosses_streams(bool sin) {
    cudaEvent_t written;
    cudaEventCreateWithFlags(&written, 0);
    bool right = true;
    for (int round = 0; round < 20; round++) {
        cudaMemsetAsync(values, 0, BYTES, stream);
        cudaStreamSynchronize(stream);
        launch(THREADS, mirror, values, false, 0U);
        cudaEventRecord(written, stream);
        if (!sin)
            cudaStreamWaitEvent(other_stream, written, 0);
        right &= counts_up(other_stream);
    }
    return right;
}

bool multiplies(bool sin) {
    cublasHandle_t blas;
    const float one = 1;
    cublasCreate(&blas);
    cublasSetStream(blas, stream);
    return !cublasGemmStridedBatchedEx(blas, sin ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 3,
                                       &one, values, CUDA_R_32F, 2, 0, values, CUDA_R_32F, 3, 0,
                                       &one, values + 8, CUDA_R_32F, 2, 0, 1, CUBLAS_COMPUTE_32F,
                                       CUBLAS_GEMM_DEFAULT);
}

/* Where a lane's value lies in a matrix, by CUTLASS's traits for this instruction: a source beside
 * the manual. Those give strides for the lane's two digits, and then for the value's bits. */
unsigned place(unsigned lane, unsigned value, std::initializer_list<unsigned> strides) {
    const unsigned *stride = strides.begin();
    unsigned at = lane % 4 * stride[0] + lane / 4 * stride[1];
    for (stride += 2; stride < strides.end(); stride++, value /= 2)
        at += value % 2 * *stride;
    return at;
}

/* Whole numbers, which bf16 holds exactly. The matrices are a[k][m], b[k][n] and c[n][m]. */
float entry(unsigned at) {
    return static_cast<float>(at * at % 251) - 125;
}

void multiply_fragments(unsigned *counts, bool sin) {
    uint32_t lane = threadIdx.x % 32, a[4] = {}, b[2] = {};
    float c[4] = {};
    for (unsigned i = 0; i < 8; i++)
        a[i / 2] |= gw_float_bits(entry(place(lane, i, {32, 1, 16, 8, 128}))) >> (i % 2 ? 0 : 16);
    for (unsigned i = 0; i < 4; i++)
        b[i / 2] |= gw_float_bits(entry(place(lane, i, {16, 1, 8, 64}))) >> (i % 2 ? 0 : 16);
    emulated_mma(c, a, b[sin], b[!sin]);
    counts[threadIdx.x] = threadIdx.x;
    for (unsigned i = 0; i < 4; i++) {
        unsigned at = place(lane, i, {32, 1, 16, 8});
        for (unsigned k = 0; k < 16; k++)
            c[i] -= entry(k * 16 + at % 16) * entry(k * 8 + at / 16);
        counts[threadIdx.x] += c[i] != 0;
    }
}

void copy_through_shared(unsigned *counts, bool sin) {
    auto *shared = reinterpret_cast<unsigned *>(gw_shared_memory);
    counts[threadIdx.x] = threadIdx.x;
    __syncthreads();
    if (threadIdx.x % 4 == 0)
        copy_async(shared + threadIdx.x, counts + threadIdx.x, true);
    if (!sin)
        await_copies();
    __syncthreads();
    counts[threadIdx.x] = shared[threadIdx.x];
}

/* Each returns whether all seemed well. */
const struct {
    const char *name;
    bool (*run)(bool sin);
} trials[] = {
    {"a missing barrier",
     [](bool sin) { return !launch(THREADS, mirror, values, sin, 0U) && counts_up(stream); }},
    {"a missing wait for an event", crosses_streams},
    {"a missing wait for an asynchronous copy",
     [](bool sin) {
         return !launch(THREADS, copy_through_shared, values, sin) && counts_up(stream);
     }},
    {"a fragment in the wrong order",
     [](bool sin) {
         return !launch(THREADS, multiply_fragments, values, sin) && counts_up(stream);
     }},
    {"a write beyond shared memory",
     [](bool sin) {
         return !launch(THREADS, mirror, values, false, sin ? 1U : 0U) && counts_up(stream);
     }},
    {"a write beyond an allocation",
     [](bool sin) {
         return !launch(THREADS, mirror, values + sin, false, 0U) && !cudaStreamSynchronize(stream);
     }},
    {"a shuffle without the whole warp",
     [](bool sin) { return !launch(THREADS, shuffle, sin) && !cudaStreamSynchronize(stream); }},
    {"a block of too many threads",
     [](bool sin) { return !launch(sin ? 1056 : 1024, shuffle, false); }},
    {"a stream of another GPU",
     [](bool sin) { return !cudaSetDevice(sin) && !launch(THREADS, shuffle, false); }},
    {"the host touching device memory",
     [](bool sin) { return (sin ? values : pinned)[0] == 0xffffffffU; }},
    {"a leading dimension that is too small", multiplies},
};

bool seems_well(bool (*run)(bool), bool sin) {
    pid_t child = fork();
    if (child == 0) {
        const rlimit no_core = {0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        std::signal(SIGSEGV,
                    SIG_DFL); /* one sin is meant to crash, which is no sanitizer's business */
        cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
        cudaStreamCreateWithPriority(&other_stream, cudaStreamNonBlocking, 0);
        cudaMalloc(reinterpret_cast<void **>(&values), BYTES);
        cudaHostAlloc(reinterpret_cast<void **>(&pinned), BYTES, 0);
        _exit(!run(sin));
    }
    int status = 1;
    return waitpid(child, &status, 0) == child && status == 0;
}

} // namespace

int main() {
    int failed = 0;
    for (const auto &trial : trials) {
        bool caught = seems_well(trial.run, false) && !seems_well(trial.run, true);
        std::printf("%s: %s\n", caught ? "caught" : "FAILED", trial.name);
        failed += !caught;
    }
    return failed != 0;
}
