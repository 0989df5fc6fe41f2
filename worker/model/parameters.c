#include "worker/model/parameters.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

#define DEVIATION 0.02F

gw_status gw_model_shape_check(const gw_model_shape *shape, gw_error *error) {
    if (shape->width % shape->heads != 0)
        return gw_fail(error, GW_INVALID, "%u heads do not divide the width of %u", shape->heads,
                       shape->width);
    return GW_OK;
}

static void add_matrix(gw_parameters *all, const char *owner, const char *name, uint64_t rows,
                       uint64_t columns, float deviation) {
    gw_parameter *tensor = &all->tensors[all->tensor_count++];
    *tensor = (gw_parameter){
        .dimensions = 2, .shape = {rows, columns}, .count = rows * columns, .deviation = deviation};
    gw_format(tensor->name, sizeof tensor->name, "transformer.%s%s.weight", owner, name);
}

static void add_vector(gw_parameters *all, const char *owner, const char *name, const char *kind,
                       uint64_t size, float value) {
    gw_parameter *tensor = &all->tensors[all->tensor_count++];
    *tensor = (gw_parameter){.dimensions = 1, .shape = {size}, .count = size, .mean = value};
    gw_format(tensor->name, sizeof tensor->name, "transformer.%s%s.%s", owner, name, kind);
}

static void add_norm(gw_parameters *all, const char *owner, const char *name) {
    add_vector(all, owner, name, "weight", all->shape.width, 1);
    add_vector(all, owner, name, "bias", all->shape.width, 0);
}

static void add_linear(gw_parameters *all, const char *owner, const char *name, uint64_t in,
                       uint64_t out, float deviation) {
    add_matrix(all, owner, name, in, out, deviation);
    add_vector(all, owner, name, "bias", out, 0);
}

static void list_tensors(gw_parameters *all) {
    const gw_model_shape *shape = &all->shape;
    uint64_t width = shape->width, hidden = shape->hidden_width;
    /* The branches that add to the residual stream start smaller in a deeper model. */
    float branch_deviation = DEVIATION / sqrtf(2 * (float)shape->layers);
    add_matrix(all, "", "wte", shape->vocab, width, DEVIATION);
    add_matrix(all, "", "wpe", shape->positions, width, DEVIATION);
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        char block[16];
        gw_format(block, sizeof block, "h.%u.", layer);
        add_norm(all, block, "ln_1");
        add_linear(all, block, "attn.c_attn", width, 3 * width, DEVIATION);
        add_linear(all, block, "attn.c_proj", width, width, branch_deviation);
        add_norm(all, block, "ln_2");
        add_linear(all, block, "mlp.c_fc", width, hidden, DEVIATION);
        add_linear(all, block, "mlp.c_proj", hidden, width, branch_deviation);
    }
    add_norm(all, "", "ln_f");
}

static void place(gw_parameters *all, uint32_t index) {
    gw_parameter *tensor = &all->tensors[index];
    size_t room = index == GW_TOKEN_TABLE ? (size_t)gw_padded_vocab(&all->shape) * all->shape.width
                                          : tensor->count;
    tensor->offset = all->values;
    all->values += GW_ROUND_UP(room, GW_PARAMETER_ALIGNMENT);
}

gw_status gw_parameters_init(gw_parameters *all, const gw_model_shape *shape, gw_error *error) {
    *all = (gw_parameters){.shape = *shape};
    GW_TRY(gw_model_shape_check(shape, error));
    GW_TRY(GW_NEW(all->tensors, gw_block_tensor(shape->layers, 2), error));
    list_tensors(all);
    for (uint32_t i = 0; i < all->tensor_count; i++)
        if (all->tensors[i].dimensions == 2 && i != GW_POSITION_TABLE)
            place(all, i);
    all->matrix_values = all->values;
    place(all, GW_POSITION_TABLE);
    all->decayed_values = all->values;
    for (uint32_t i = 0; i < all->tensor_count; i++)
        if (all->tensors[i].dimensions == 1)
            place(all, i);
    return GW_OK;
}

void gw_parameters_free(gw_parameters *parameters) {
    free(parameters->tensors);
    parameters->tensors = NULL;
}

void gw_parameters_draw(const gw_parameters *parameters, uint32_t index, uint64_t seed,
                        float *out) {
    const gw_parameter *tensor = &parameters->tensors[index];
    uint64_t key = gw_random(gw_random(seed, GW_RANDOM_WEIGHTS), index);
    double pair[2] = {0, 0};
    for (size_t i = 0; i < tensor->count; i++) {
        if (i % 2 == 0 && tensor->deviation != 0)
            gw_random_normal_pair(key, i / 2, pair);
        out[i] = (float)(tensor->mean + tensor->deviation * pair[i % 2]);
    }
}
