/* Chooses between fused attention and that of attention.c, and proves the first by the second. */
#include <math.h>

#include "common/base/floats.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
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

/* The trial has more than one block of either width, grouped keys, a window and a bias. */
enum {
    CONTEXT = 136,
    WINDOW = 100,
    HEADS = 2,
    OUT_VALUES = CONTEXT * HEADS * GW_FUSED_WIDEST_HEAD,
    BIAS_VALUES = (HEADS + 2) * GW_FUSED_WIDEST_HEAD,
    QKV_VALUES = CONTEXT * BIAS_VALUES
};

typedef struct trial {
    uint16_t qkv[QKV_VALUES], d_out[OUT_VALUES];
    float bias[BIAS_VALUES], log_sums[CONTEXT * HEADS];
    struct outcome {
        uint16_t out[OUT_VALUES], d_qkv[QKV_VALUES];
    } outcomes[2]; /* unfused and fused */
} trial;

static float random_value(uint64_t key, size_t index) {
    return (float)(3 * gw_random_unit(key, index) - 1.5);
}

static void fill(trial *t) {
    for (size_t i = 0; i < QKV_VALUES; i++)
        t->qkv[i] = gw_bf16_from_float(random_value(1, i));
    for (size_t i = 0; i < OUT_VALUES; i++)
        t->d_out[i] = gw_bf16_from_float(random_value(2, i));
    for (size_t i = 0; i < BIAS_VALUES; i++)
        t->bias[i] = random_value(3, i) / 4;
}

/* Rounding to bf16 explains about 0.5% of the norm. A NaN does not agree. */
static bool agree(const uint16_t *expected, const uint16_t *values, size_t count) {
    double errors = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double value = gw_bf16_to_float(expected[i]), error = gw_bf16_to_float(values[i]) - value;
        errors += error * error;
        squares += value * value;
    }
    return sqrt(errors) <= 0.02 * sqrt(squares);
}

/* There are kernels for two widths, with dropout and without. */
enum {
    VARIANTS = 4
};

static gw_status try_variant(gw_cuda *cuda, uint32_t variant, trial *host, trial *t,
                             gw_error *error) {
    uint32_t width = GW_FUSED_WIDEST_HEAD / (1 + variant % 2);
    gw_dropout dropout =
        variant / 2 ? (gw_dropout){.threshold = 1U << 31, .scale = 2} : (gw_dropout){0};
    gw_device *device = &cuda->device;
    device->table->upload(device, t, host, sizeof *t);
    for (size_t fused = 0; fused < 2; fused++) {
        gw_attention a = {.sequences = 1,
                          .context = CONTEXT,
                          .heads = HEADS,
                          .kv_heads = 1,
                          .head_width = width,
                          .window = WINDOW,
                          .dropout = dropout,
                          .qkv = t->qkv,
                          .bias = t->bias,
                          .out = t->outcomes[fused].out,
                          .log_sums = t->log_sums};
        cuda->fuses_attention = fused;
        gw_cuda_attention(device, &a);
        gw_cuda_attention_backward(device, &a, t->d_out, t->outcomes[fused].d_qkv, NULL);
    }
    device->table->download(device, host->outcomes, t->outcomes, sizeof t->outcomes);
    GW_TRY(gw_device_finish(device, error));
    const struct outcome *both = host->outcomes;
    cuda->fuses_attention = agree(both[0].out, both[1].out, OUT_VALUES) &&
                            agree(both[0].d_qkv, both[1].d_qkv, QKV_VALUES);
    return GW_OK;
}

gw_status gw_cuda_prove_fused_attention(gw_cuda *cuda, gw_error *error) {
    gw_device *device = &cuda->device;
    trial *host, *on_device = NULL;
    GW_TRY(GW_NEW(host, 1, error));
    fill(host);
    device->precision = GW_BF16;
    gw_status status =
        gw_pool_allocate(device->memory, sizeof *host, device->stream, (void **)&on_device, error);
    cuda->fuses_attention = true;
    for (uint32_t i = 0; i < VARIANTS && status == GW_OK && cuda->fuses_attention; i++)
        status = try_variant(cuda, i, host, on_device, error);
    device->precision = GW_FP32;
    gw_device_release(device, on_device);
    free(host);
    GW_TRY(status);
    if (!cuda->fuses_attention)
        gw_log(GW_LOG_WARN,
               "fused attention gives wrong numbers on cuda:%d, so a slower kind is used",
               cuda->ordinal);
    GW_TRY(gw_device_finish(device, error));
    gw_pool_trim(device->memory);
    return GW_OK;
}
