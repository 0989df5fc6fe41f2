#include "tests/support/check.h"
#include "worker/backend/cpu/cpu.h"
#include "worker/model/decoder.h"

enum {
    LAYERS = 3,
    VALUE_LIMIT = 16384
};

static gw_parameters parameters;
static void (*real_matmul)(gw_device *device, const gw_matmul *product);
static unsigned products, products_before[64];
static uint32_t unannounced;
static float weights[VALUE_LIMIT], gradients[VALUE_LIMIT], as_announced[VALUE_LIMIT];

static void count_matmul(gw_device *device, const gw_matmul *product) {
    products++;
    real_matmul(device, product);
}

static void note_ready(void *context, uint32_t tensor) {
    const gw_parameter *ready = &parameters.tensors[tensor];
    assert_int_equal(tensor, --unannounced);
    products_before[tensor] = products;
    memcpy(as_announced + ready->offset, gradients + ready->offset, ready->count * sizeof(float));
}

TEST(each_gradient_is_announced_when_it_is_final_and_while_the_layers_below_are_still_to_run) {
    gw_device *device;
    gw_decoder *decoder;
    assert_ok(gw_cpu_create(1, &device, &error));
    gw_device_table table = *device->table;
    real_matmul = table.matmul;
    table.matmul = count_matmul;
    device->table = &table;
    assert_ok(
        gw_parameters_init(&parameters, &(gw_model_shape){LAYERS, 2, 8, 32, 64, 4, 1e-5F}, &error));
    assert_true(parameters.values <= VALUE_LIMIT);
    for (; unannounced < parameters.tensor_count; unannounced++)
        gw_parameters_draw(&parameters, unannounced, 1,
                           weights + parameters.tensors[unannounced].offset);
    assert_ok(gw_decoder_create(device, &parameters, 4, &decoder, &error));

    gw_decoder_run(decoder, &(gw_pass){.tokens = {(uint32_t[]){1, 2, 3, 4, 5}, 1, 4},
                                       .weights = weights,
                                       .product_weights = weights,
                                       .loss_sum = &(double){0},
                                       .gradients = gradients,
                                       .gradient_scale = 1,
                                       .gradient_ready = note_ready});
    assert_int_equal(unannounced, 0);
    assert_memory_equal(as_announced, gradients, sizeof gradients);
    for (uint32_t layer = 0; layer < LAYERS; layer++) /* a block's backward pass has 8 products */
        assert_int_equal(products - products_before[parameters.blocks[layer].attention_norm],
                         8 * layer);
    gw_decoder_destroy(decoder);
    gw_parameters_free(&parameters);
    gw_device_destroy(device);
}
