/* Proves the fused kernels on this GPU, by attention in fp32, which is never fused. */
#include <math.h>

#include "common/base/floats.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/backend/cuda/fused_kernels.h"
#include "worker/backend/cuda/internal.h"

/* There are kernels for two widths, with dropout and without. Each meets more than one block of
 * rows, grouped keys, a window and a bias. */
enum {
    VARIANTS = 4,
    CONTEXT = 136,
    WINDOW = 100,
    HEADS = 2,
    OUT_VALUES = CONTEXT * HEADS * GW_FUSED_WIDEST_HEAD,
    BIAS_VALUES = (HEADS + 2) * GW_FUSED_WIDEST_HEAD,
    QKV_VALUES = CONTEXT * BIAS_VALUES,
    VALUES = QKV_VALUES + OUT_VALUES
};

/* The inputs are qkv and d_out, and the results d_qkv and out. */
typedef struct trial {
    float inputs[VALUES], results[VALUES];
    uint16_t bf16_inputs[VALUES], bf16_results[VALUES];
    float bias[BIAS_VALUES], log_sums[CONTEXT * HEADS];
} trial;

static void fill(trial *t) {
    memset(t, 0, sizeof *t);
    for (size_t i = 0; i < VALUES; i++) {
        t->bf16_inputs[i] = gw_bf16_from_float((float)(3 * gw_random_unit(1, i) - 1.5));
        t->inputs[i] = gw_bf16_to_float(t->bf16_inputs[i]);
    }
    for (size_t i = 0; i < BIAS_VALUES; i++)
        t->bias[i] = (float)gw_random_unit(2, i) - 0.5F;
}

static void attend(gw_device *device, uint32_t variant, trial *t, void *inputs, void *results) {
    size_t qkv_bytes = QKV_VALUES * gw_activation_bytes(device);
    gw_attention a = {.sequences = 1,
                      .context = CONTEXT,
                      .heads = HEADS,
                      .kv_heads = 1,
                      .head_width = GW_FUSED_WIDEST_HEAD / (1 + variant % 2),
                      .qkv = inputs,
                      .bias = t->bias,
                      .out = (uint8_t *)results + qkv_bytes,
                      .window = WINDOW,
                      .log_sums = t->log_sums};
    if (variant / 2)
        a.dropout = (gw_dropout){.threshold = 1U << 31, .scale = 2};
    gw_cuda_attention(device, &a);
    gw_cuda_attention_backward(device, &a, (uint8_t *)inputs + qkv_bytes, results, NULL);
}

/* Rounding to bf16 explains less than 1% of the norm. A NaN does not agree. */
static bool agree(const trial *t, size_t first, size_t end) {
    double errors = 0, squares = 0;
    for (size_t i = first; i < end; i++) {
        double value = t->results[i], error = gw_bf16_to_float(t->bf16_results[i]) - value;
        errors += error * error;
        squares += value * value;
    }
    return sqrt(errors) <= 0.02 * sqrt(squares);
}

static gw_status try_variants(gw_cuda *cuda, trial *host, trial *t, gw_error *error) {
    gw_device *device = &cuda->device;
    cuda->fuses_attention = true;
    for (uint32_t variant = 0; variant < VARIANTS && cuda->fuses_attention; variant++) {
        fill(host);
        device->table->upload(device, t, host, sizeof *t);
        device->precision = GW_BF16;
        attend(device, variant, t, t->bf16_inputs, t->bf16_results);
        device->precision = GW_FP32;
        attend(device, variant, t, t->inputs, t->results);
        device->table->download(device, host, t, sizeof *t);
        GW_TRY(gw_device_finish(device, error));
        cuda->fuses_attention = agree(host, 0, QKV_VALUES) && agree(host, QKV_VALUES, VALUES);
    }
    return GW_OK;
}

gw_status gw_cuda_prove_fused_attention(gw_cuda *cuda, gw_error *error) {
    gw_device *device = &cuda->device;
    trial *host, *on_device = NULL;
    GW_TRY(GW_NEW(host, 1, error));
    gw_status status =
        gw_pool_allocate(device->memory, sizeof *host, device->stream, (void **)&on_device, error);
    if (status == GW_OK)
        status = try_variants(cuda, host, on_device, error);
    gw_device_release(device, on_device);
    free(host);
    GW_TRY(status);
    if (!cuda->fuses_attention)
        gw_log(GW_LOG_WARN,
               "fused attention gives wrong numbers on cuda:%d, so a slower kind is used",
               cuda->ordinal);
    gw_cuda_destroy_pools(cuda); /* so that the trial does not count in any job's figures */
    return gw_cuda_create_pools(cuda, error);
}
