/* gpt2_speed DEVICE fp32|bf16 [BATCH [STEPS]]
 *
 * Tokens per second for whole steps of GPT-2 124M on one device: forward, backward, clipping and
 * AdamW, without an exchange. torch_gpt2.py measures the same in PyTorch. */
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/backend/select.h"
#include "worker/model/decoder.h"
#include "worker/model/replica.h"

enum {
    WARM_UP_STEPS = 2
};

static const gw_model_shape shape = {12, 12, 768, 3072, 50257, 1024, 1e-5F};

/* Static, so that the process's end is all the tidying up that this needs. */
static gw_device *device;
static gw_parameters parameters;
static gw_replica replica;
static gw_decoder *decoder;
static uint32_t *windows;
static double *loss_sum;

static gw_status prepare(uint32_t batch, gw_error *error) {
    size_t tokens = (size_t)batch * (shape.positions + 1);
    float *values;
    GW_TRY(gw_parameters_init(&parameters, &shape, error));
    GW_TRY(gw_replica_init(&replica, device, &parameters, false, error));
    GW_TRY(gw_decoder_create(device, &parameters, (size_t)batch * shape.positions, GW_KEEP_ALL,
                             &decoder, error));
    GW_TRY(GW_NEW(values, parameters.tensors[GW_TOKEN_TABLE].count, error));
    gw_status status = GW_OK;
    for (uint32_t i = 0; i < parameters.tensor_count && status == GW_OK; i++) {
        gw_parameters_draw(&parameters, i, 1, values);
        status = gw_replica_write(&replica, replica.weights, i, values, error);
    }
    free(values);
    GW_TRY(status);
    GW_TRY(gw_pool_allocate(device->pinned_memory, tokens * sizeof *windows, NULL,
                            (void **)&windows, error));
    return gw_pool_allocate(device->memory, sizeof *loss_sum, device->stream, (void **)&loss_sum,
                            error);
}

static gw_status run_step(uint32_t batch, uint64_t step, double *loss, gw_error *error) {
    size_t tokens = (size_t)batch * (shape.positions + 1);
    uint32_t *on_device;
    for (size_t i = 0; i < tokens; i++)
        windows[i] = (uint32_t)(gw_random(step, i) % shape.vocab);
    GW_TRY(gw_pool_allocate(device->memory, tokens * sizeof *windows, device->stream,
                            (void **)&on_device, error));
    device->table->upload(device, on_device, windows, tokens * sizeof *windows);
    device->table->clear(device, loss_sum, sizeof *loss_sum);
    gw_decoder_run(decoder, &(gw_pass){.tokens = {on_device, batch, shape.positions},
                                       .weights = replica.weights,
                                       .product_weights = gw_replica_product_weights(&replica),
                                       .loss_sum = loss_sum,
                                       .gradients = replica.gradients[0],
                                       .gradient_scale = 1 / (float)(batch * shape.positions)});
    gw_device_release(device, on_device);
    gw_replica_measure_gradient(&replica);
    gw_replica_update(&replica, &(gw_update){step, 1e-4, 0.9, 0.999, 1e-8, 0.01, 1});
    device->table->download(device, loss, loss_sum, sizeof *loss);
    return gw_device_finish(device, error);
}

static gw_status measure(int count, char **arguments, gw_error *error) {
    uint32_t batch = count > 3 ? (uint32_t)strtoul(arguments[3], NULL, 10) : 16;
    uint64_t steps = count > 4 ? strtoul(arguments[4], NULL, 10) : 10;
    if (count < 3 || batch < 1 || batch > 1024 || steps < 1)
        return gw_fail(error, GW_INVALID, "usage: gpt2_speed DEVICE fp32|bf16 [BATCH [STEPS]]");
    gw_device_choice choice;
    GW_TRY(gw_device_choice_parse(arguments[1], &choice, error));
    GW_TRY(gw_device_open(choice, 1, &device, &(gw_device_survey){0}, error));
    device->precision = strcmp(arguments[2], "bf16") == 0 ? GW_BF16 : GW_FP32;
    GW_TRY(prepare(batch, error));

    double loss = 0, tokens = (double)batch * shape.positions;
    int64_t began_us = 0;
    for (uint64_t step = 1; step <= WARM_UP_STEPS + steps; step++) {
        began_us = step == WARM_UP_STEPS + 1 ? gw_now_us() : began_us;
        GW_TRY(run_step(batch, step, &loss, error));
    }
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
