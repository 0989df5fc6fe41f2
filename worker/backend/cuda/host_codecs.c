/* The codecs for a GPU that none of our kernels fits. A run crosses PCIe a piece at a time, and the
 * CPU's codec works on the copy, which gives the bytes that the kernels would. */
#include "common/base/numbers.h"
#include "worker/backend/cuda/internal.h"

static cudaError_t copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                        cudaStream_t stream) {
    cudaError_t code = cudaMemcpyAsync(to, from, bytes, kind, stream);
    return code == cudaSuccess ? cudaStreamSynchronize(stream) : code;
}

static size_t value_bytes(const gw_run *run) {
    return run->values ? sizeof *run->values : sizeof *run->halves;
}

static void *values_from(const gw_run *run, size_t first) {
    return run->values ? (void *)(run->values + first) : run->halves + first;
}

/* The piece of `run` that begins at `first`, with its memory on the host. */
static gw_run piece_of(const gw_run *run, size_t first, gw_cuda_piece *host) {
    gw_run piece = *run;
    piece.count = GW_MIN(run->count - first, GW_COUNT(host->values));
    piece.first_block += first / GW_BLOCK_VALUES;
    piece.values = run->values ? host->values : NULL;
    piece.halves = run->halves ? host->halves : NULL;
    piece.residual = run->residual ? host->residual : NULL;
    piece.next_residual = run->next_residual ? host->next_residual : NULL;
    return piece;
}

cudaError_t gw_cuda_encode_on_host(cudaStream_t stream, gw_cuda_piece *host, gw_coding coding,
                                   const gw_run *run, uint8_t *bytes) {
    cudaError_t code = cudaSuccess;
    for (size_t first = 0; first < run->count && !code; first += GW_COUNT(host->values)) {
        gw_run piece = piece_of(run, first, host);
        size_t residual_bytes = piece.count * sizeof(float);
        if (gw_run_has_memory(run))
            code = copy(host->values, values_from(run, first), piece.count * value_bytes(run),
                        cudaMemcpyDeviceToHost, stream);
        if (run->residual && !code)
            code = copy(host->residual, run->residual + first, residual_bytes,
                        cudaMemcpyDeviceToHost, stream);
        gw_codec_encode(coding, &piece, bytes);
        bytes += gw_codec_bytes(coding, piece.count);
        if (run->next_residual && !code)
            code = copy(run->next_residual + first, host->next_residual, residual_bytes,
                        cudaMemcpyHostToDevice, stream);
    }
    return code;
}

cudaError_t gw_cuda_decode_on_host(cudaStream_t stream, gw_cuda_piece *host, gw_coding coding,
                                   gw_reader *bytes, const gw_run *run) {
    cudaError_t code = cudaSuccess;
    for (size_t first = 0; first < run->count; first += GW_COUNT(host->values)) {
        gw_run piece = piece_of(run, first, host);
        gw_codec_decode(coding, bytes, &piece); /* also after a fault, to consume the bytes */
        if (gw_run_has_memory(run) && !code)
            code = copy(values_from(run, first), host->values, piece.count * value_bytes(run),
                        cudaMemcpyHostToDevice, stream);
    }
    return code;
}
