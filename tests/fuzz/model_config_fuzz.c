#include <stdlib.h>

#include "tests/fuzz/fuzz.h"
#include "worker/huggingface/model_config.h"

/* No size has wrapped around: each tensor lies within the block, and all of them fit in it. */
static void check_parameters(const gw_model_shape *shape) {
    gw_parameters all;
    gw_error error;
    GW_ASSERT(gw_model_shape_check(shape, &error) == GW_OK);
    GW_ASSERT(gw_parameters_init(&all, shape, &error) == GW_OK);
    size_t left = all.values;
    for (const gw_parameter *tensor = all.tensors; tensor < all.tensors + all.tensor_count;
         tensor++) {
        GW_ASSERT(tensor->count > 0 && tensor->count <= left);
        GW_ASSERT(tensor->offset <= all.values - tensor->count);
        left -= tensor->count;
    }
    gw_parameters_free(&all);
}

/* A job's output can be trained further. */
static void check_round_trip(const gw_model_config *config) {
    char *text;
    size_t size;
    gw_error error;
    gw_model_config again;
    FILE *file = open_memstream(&text, &size);
    GW_ASSERT(file && gw_model_config_write(config, &config->shape, file, &error) == GW_OK);
    fclose(file);
    GW_ASSERT(gw_model_config_parse((gw_piece){(uint8_t *)text, size}, &again, &error) == GW_OK);
    const gw_model_shape *a = &config->shape, *b = &again.shape;
    GW_ASSERT(a->family == b->family && a->layers == b->layers && a->width == b->width &&
              a->heads == b->heads && a->vocab == b->vocab && a->has_own_head == b->has_own_head);
    gw_model_config_free(&again);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    gw_model_config config;
    gw_error error = {0};
    if (is_accepted(gw_model_config_parse((gw_piece){bytes, size}, &config, &error), &error)) {
        check_parameters(&config.shape);
        check_round_trip(&config);
    }
    gw_model_config_free(&config);
    return 0;
}
