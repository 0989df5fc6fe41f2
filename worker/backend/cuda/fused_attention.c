/* Chooses between fused attention and that of attention.c. */
#include "worker/backend/cuda/fused_kernels.h"
#include "worker/backend/cuda/internal.h"

static bool is_fused(const gw_device *device, const gw_attention *a) {
    return ((const gw_cuda *)device)->fuses_attention && device->precision == GW_BF16 &&
           a->head_width % 8 == 0 && a->head_width <= GW_FUSED_WIDEST_HEAD &&
           (uint64_t)a->context * gw_qkv_width(a) <= INT32_MAX;
}

static size_t carve(const gw_attention *a, bool has_bias, void *memory, gw_fused_gradients *g) {
    gw_carver carver = {.block = memory};
    size_t matrices = (size_t)a->sequences * a->heads;
    g->notes = gw_carve(&carver, matrices * gw_noted_rows(a), 2 * sizeof(float));
    if (has_bias) {
        g->biased_queries =
            gw_carve(&carver, matrices * a->context * a->head_width, sizeof(uint16_t));
        g->band_sums = gw_carve(&carver, gw_fused_band_count(a) * gw_qkv_width(a), sizeof(float));
    }
    return carver.used_bytes;
}

static size_t qkv_bytes(const gw_attention *a) {
    return (size_t)a->sequences * a->context * gw_qkv_width(a) * sizeof(uint16_t);
}

size_t gw_cuda_attention_bytes(gw_device *device, const gw_attention *a) {
    return is_fused(device, a) ? qkv_bytes(a) + carve(a, true, NULL, &(gw_fused_gradients){0})
                               : gw_cuda_unfused_bytes(device, a);
}

/* Where the kernels cannot take the bias, `qkv` becomes a sum with it, or NULL without memory. */
static gw_attention with_inputs(gw_cuda *cuda, const gw_attention *given) {
    gw_attention a = *given;
    if (!a.bias || !a.dropout.threshold)
        return a;
    a.bias = NULL;
    a.qkv = gw_device_allocate(&cuda->device, qkv_bytes(given));
    if (a.qkv)
        gw_cuda_check(cuda, gw_kernel_add_qkv_bias(gw_cuda_queue(cuda), *given, a.qkv),
                      "attention");
    return a;
}

void gw_cuda_attention(gw_device *device, const gw_attention *given) {
    if (!is_fused(device, given)) {
        gw_cuda_unfused_attention(device, given);
        return;
    }
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_attention a = with_inputs(cuda, given);
    if (a.qkv)
        gw_cuda_check(cuda, gw_kernel_fused_attention(gw_cuda_queue(cuda), a), "attention");
    if (a.qkv != given->qkv)
        gw_device_release(device, a.qkv);
}

static void backward(gw_cuda *cuda, const gw_attention *a, gw_fused_gradients g, float *d_bias) {
    gw_queue queue = gw_cuda_queue(cuda);
    void *memory = gw_device_allocate(&cuda->device, carve(a, a->bias || d_bias, NULL, &g));
    if (!memory)
        return;
    carve(a, a->bias || d_bias, memory, &g);
    gw_cuda_check(cuda, gw_kernel_fused_attention_backward(queue, *a, g), "attention's gradient");
    if (d_bias)
        gw_cuda_check(cuda,
                      gw_kernel_add_bands(queue, g.band_sums, gw_fused_band_count(a),
                                          (gw_totals){{d_bias}, 1, gw_qkv_width(a)}),
                      "attention's gradient");
    gw_device_release(&cuda->device, memory);
}

void gw_cuda_attention_backward(gw_device *device, const gw_attention *given, const void *d_out,
                                void *d_qkv, float *d_bias) {
    if (!is_fused(device, given)) {
        gw_cuda_unfused_backward(device, given, d_out, d_qkv, d_bias);
        return;
    }
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_attention a = with_inputs(cuda, given);
    if (a.qkv)
        backward(cuda, &a, (gw_fused_gradients){d_out, .d_qkv = d_qkv}, d_bias);
    if (a.qkv != given->qkv)
        gw_device_release(device, a.qkv);
}
