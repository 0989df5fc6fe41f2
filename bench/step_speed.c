/* step_speed DEVICE gpt2|qwen fp32|bf16 [BATCH [PASSES]]
 *
 * Tokens per second for whole steps on one device: forward, backward, clipping and AdamW, without
 * an exchange. The models have the shapes of GPT-2 124M and Qwen2.5 1.5B, and a sequence has 1,024
 * tokens. A step has PASSES passes of BATCH sequences. torch_gpt2.py measures the first in PyTorch.
 */
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/backend/select.h"
#include "worker/model/decoder.h"
#include "worker/model/optimizer.h"

enum {
    WARM_UP_STEPS = 2,
    TIMED_US = 2000000 /* long enough for a GPU to meet its power limit */
};

static const gw_model_shape gpt2 = {12, 12, 768, 3072, 50257, 1024, .norm_epsilon = 1e-5F};
static const gw_model_shape qwen = {28,
                                    12,
                                    1536,
                                    8960,
                                    151936,
                                    1024,
                                    1e-6F,
                                    GW_FAMILY_QWEN2,
                                    .kv_heads = 2,
                                    .head_width = 128,
                                    .rope_theta = 1e6};

/* Static, so that the process's end is all the tidying up that this needs. */
static gw_model_shape shape;
static gw_device *device;
static gw_parameters parameters;
static gw_replica replica;
static gw_decoder *decoder;
static uint32_t *windows;
static double *loss_sum;

/* Uniform values of the tensor's deviation, since normal ones would take most of the run. */
static void draw(const gw_parameter *tensor, float *values) {
    for (size_t i = 0; i < tensor->count; i++)
        values[i] = (float)(tensor->mean +
                            tensor->deviation * 3.46 * (gw_random_unit(tensor->offset, i) - 0.5));
}

static gw_status prepare(uint32_t batch, gw_error *error) {
    size_t tokens = (size_t)batch * (shape.positions + 1);
    float *values;
    GW_TRY(gw_parameters_init(&parameters, &shape, error));
    GW_TRY(gw_replica_init(&replica, device, &parameters, (gw_replica_options){1}, error));
    GW_TRY(gw_decoder_create(device, &parameters, (size_t)batch * shape.positions, GW_KEEP_ALL,
                             &decoder, error));
    GW_TRY(GW_NEW(values, parameters.tensors[GW_TOKEN_TABLE].count, error));
    gw_status status = GW_OK;
    for (uint32_t i = 0; i < parameters.tensor_count && status == GW_OK; i++) {
        draw(&parameters.tensors[i], values);
        status = gw_replica_write(&replica, replica.weights, i, values, error);
    }
    free(values);
    GW_TRY(status);
    GW_TRY(gw_pool_allocate(device->pinned_memory, tokens * sizeof *windows, NULL,
                            (void **)&windows, error));
    return gw_pool_allocate(device->memory, sizeof *loss_sum, device->stream, (void **)&loss_sum,
                            error);
}

static gw_status run_step(uint32_t batch, uint32_t passes, uint64_t step, double *loss,
                          gw_error *error) {
    size_t tokens = (size_t)batch * (shape.positions + 1);
    uint32_t *on_device;
    for (size_t i = 0; i < tokens; i++)
        windows[i] = (uint32_t)(gw_random(step, i) % shape.vocab);
    GW_TRY(gw_pool_allocate(device->memory, tokens * sizeof *windows, device->stream,
                            (void **)&on_device, error));
    device->table->upload(device, on_device, windows, tokens * sizeof *windows);
    device->table->clear(device, loss_sum, sizeof *loss_sum);
    for (uint32_t pass = 0; pass < passes; pass++)
        gw_decoder_run(decoder,
                       &(gw_pass){.tokens = {on_device, batch, shape.positions},
                                  .weights = replica.weights,
                                  .product_weights = gw_replica_product_weights(&replica),
                                  .loss_sum = loss_sum,
                                  .gradients = replica.gradients[0],
                                  .gradient_scale = 1 / (float)(passes * batch * shape.positions),
                                  .accumulate = pass > 0});
    gw_device_release(device, on_device);
    gw_replica_measure_gradient(&replica);
    gw_replica_update(&replica, &(gw_update){step, 1e-4, 0.9, 0.999, 1e-8, 0.01, 1});
    device->table->download(device, loss, loss_sum, sizeof *loss);
    return gw_device_finish(device, error);
}

static gw_status measure(int count, char **arguments, gw_error *error) {
    uint32_t batch = count > 4 ? (uint32_t)strtoul(arguments[4], NULL, 10) : 16;
    uint32_t passes = count > 5 ? (uint32_t)strtoul(arguments[5], NULL, 10) : 1;
    if (count < 4 || batch < 1 || batch > 1024 || passes < 1 || passes > 1024)
        return gw_fail(error, GW_INVALID,
                       "usage: step_speed DEVICE gpt2|qwen fp32|bf16 [BATCH [PASSES]]");
    shape = strcmp(arguments[2], "qwen") == 0 ? qwen : gpt2;
    gw_device_choice choice;
    GW_TRY(gw_device_choice_parse(arguments[1], &choice, error));
    GW_TRY(gw_device_open(choice, 1, &device, &(gw_device_survey){0}, error));
    device->precision = strcmp(arguments[3], "bf16") == 0 ? GW_BF16 : GW_FP32;
    GW_TRY(prepare(batch, error));

    double loss = 0, tokens = (double)passes * batch * shape.positions;
    for (uint64_t step = 1; step <= WARM_UP_STEPS; step++)
        GW_TRY(run_step(batch, passes, step, &loss, error));
    uint64_t steps = 0;
    int64_t began_us = gw_now_us();
    while (gw_now_us() - began_us < TIMED_US)
        GW_TRY(run_step(batch, passes, WARM_UP_STEPS + ++steps, &loss, error));
    double seconds = (double)(gw_now_us() - began_us) / 1e6 / (double)steps;
    printf("%-32s %s  %8.0f tokens/s  (%.1f GiB, loss %.3f, %s)\n", "Gradwire",
           device->precision == GW_BF16 ? "bf16" : "fp32", tokens / seconds,
           (double)gw_pool_measure(device->memory).peak_bytes / GW_GIB, loss / tokens,
           device->kind);
    return GW_OK;
}

int main(int argc, char **argv) {
    gw_error error;
    if (measure(argc, argv, &error) == GW_OK)
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
