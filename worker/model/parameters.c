#include "worker/model/parameters.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

#define DEVIATION 0.02F

/* Far beyond any model that fits a machine, and small enough that no size overflows. */
#define SIZE_LIMIT (1U << 22)
#define TENSOR_LIMIT 65536U
#define VALUE_LIMIT 0x1p48

/* Exact for GPT-2, and at least enough for the others. */
static uint64_t count_tensors(const gw_model_shape *shape) {
    uint64_t mlps = GW_MAX(shape->experts, 1);
    return 4 +
           shape->layers * (shape->family == GW_FAMILY_GPT2 ? 12 : 9 + GW_EXPERT_TENSORS * mlps);
}

static gw_status check_size(uint64_t size, const char *name, gw_error *error) {
    if (size < 1 || size > SIZE_LIMIT)
        return gw_fail(error, GW_INVALID, "the model's %s must be from 1 to %u, not %llu", name,
                       SIZE_LIMIT, (unsigned long long)size);
    return GW_OK;
}

static gw_status check_rotary_attention(const gw_model_shape *shape, gw_error *error) {
    GW_TRY(check_size(shape->kv_heads, "kv_heads", error));
    GW_TRY(check_size(shape->head_width, "head width", error));
    GW_TRY(
        check_size((uint64_t)shape->heads * shape->head_width, "heads times their width", error));
    if (shape->heads % shape->kv_heads != 0)
        return gw_fail(error, GW_INVALID, "%u kv_heads do not divide the %u heads", shape->kv_heads,
                       shape->heads);
    if (shape->head_width % 2 != 0)
        return gw_fail(error, GW_INVALID, "rotary positions need an even head width, not %u",
                       shape->head_width);
    if (!(shape->rope_theta >= 1 && shape->rope_theta <= 1e30))
        return gw_fail(error, GW_INVALID, "rope_theta must be from 1 to 1e30, not %g",
                       shape->rope_theta);
    return GW_OK;
}

static gw_status check_experts(const gw_model_shape *shape, gw_error *error) {
    if (shape->family != GW_FAMILY_MIXTRAL)
        return shape->experts || shape->experts_per_token
                   ? gw_fail(error, GW_INVALID, "only a mixtral model has experts")
                   : GW_OK;
    GW_TRY(check_size(shape->experts, "experts", error));
    if (shape->experts_per_token < 1 || shape->experts_per_token > shape->experts)
        return gw_fail(error, GW_INVALID,
                       "experts_per_token must be from 1 to the %u experts, not %u", shape->experts,
                       shape->experts_per_token);
    return GW_OK;
}

gw_status gw_model_shape_check(const gw_model_shape *shape, gw_error *error) {
    GW_TRY(check_size(shape->layers, "layers", error));
    GW_TRY(check_size(shape->heads, "heads", error));
    GW_TRY(check_size(shape->width, "width", error));
    GW_TRY(check_size(shape->hidden_width, "hidden_width", error));
    GW_TRY(check_size(shape->vocab, "vocab", error));
    GW_TRY(check_experts(shape, error));
    if (!(shape->norm_epsilon >= 0 && isfinite(shape->norm_epsilon)))
        return gw_fail(error, GW_INVALID, "the norms' epsilon must be finite and not negative");
    if (shape->family != GW_FAMILY_GPT2)
        GW_TRY(check_rotary_attention(shape, error));
    else if (shape->kv_heads || shape->head_width || shape->has_own_head)
        return gw_fail(error, GW_INVALID, "gpt2 has no kv_heads, head width or untied head to set");
    else if (shape->width % shape->heads != 0)
        return gw_fail(error, GW_INVALID, "%u heads do not divide the width of %u", shape->heads,
                       shape->width);
    if (count_tensors(shape) > TENSOR_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "the model has more than %u tensors: lower its layers or experts",
                       TENSOR_LIMIT);
    double across = 4.0 * shape->heads * gw_head_width(shape) +
                    3.0 * shape->hidden_width * GW_MAX(shape->experts, 1);
    if (across * shape->width * shape->layers > VALUE_LIMIT)
        return gw_fail(error, GW_INVALID, "the model has more than %.3g parameters", VALUE_LIMIT);
    return GW_OK;
}

/* These return the tensor's number. Its name is `owner` followed by `name`, and a suffix. */

static uint32_t add_matrix(gw_parameters *all, const char *owner, const char *name, uint64_t rows,
                           uint64_t columns, float deviation) {
    gw_parameter *tensor = &all->tensors[all->tensor_count];
    *tensor = (gw_parameter){
        .dimensions = 2, .shape = {rows, columns}, .count = rows * columns, .deviation = deviation};
    gw_format(tensor->name, sizeof tensor->name, "%s%s.weight", owner, name);
    return all->tensor_count++;
}

static uint32_t add_vector(gw_parameters *all, const char *owner, const char *name,
                           const char *suffix, uint64_t size, float value) {
    gw_parameter *tensor = &all->tensors[all->tensor_count];
    *tensor = (gw_parameter){.dimensions = 1, .shape = {size}, .count = size, .mean = value};
    gw_format(tensor->name, sizeof tensor->name, "%s%s.%s", owner, name, suffix);
    return all->tensor_count++;
}

static uint32_t add_norm(gw_parameters *all, const char *owner, const char *name) {
    uint32_t gain = add_vector(all, owner, name, "weight", all->shape.width, 1);
    if (all->shape.family == GW_FAMILY_GPT2)
        add_vector(all, owner, name, "bias", all->shape.width, 0);
    return gain;
}

static gw_linear add_linear(gw_parameters *all, const char *owner, const char *name, uint32_t in,
                            uint32_t out, float deviation) {
    if (all->shape.family != GW_FAMILY_GPT2)
        return (gw_linear){add_matrix(all, owner, name, out, in, deviation), in, out, true};
    uint32_t matrix = add_matrix(all, owner, name, in, out, deviation);
    add_vector(all, owner, name, "bias", out, 0);
    return (gw_linear){matrix, in, out, false};
}

/* More outputs for the linear layer that was added last. */
static void join(gw_parameters *all, gw_linear *linear, const char *owner, const char *name,
                 uint32_t out) {
    all->tensors[add_matrix(all, owner, name, out, linear->in, DEVIATION)].is_joined = true;
    linear->out += out;
}

/* The branches that add to the residual stream start smaller in a deeper model. */
static float branch_deviation(const gw_model_shape *shape) {
    return DEVIATION / sqrtf(2 * (float)shape->layers);
}

static void list_gpt2(gw_parameters *all) {
    const gw_model_shape *shape = &all->shape;
    uint32_t width = shape->width, hidden = shape->hidden_width;
    add_matrix(all, "transformer.", "wte", shape->vocab, width, DEVIATION);
    add_matrix(all, "transformer.", "wpe", shape->positions, width, DEVIATION);
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        gw_block_tensors *b = &all->blocks[layer];
        char owner[32];
        gw_format(owner, sizeof owner, "transformer.h.%u.", layer);
        b->attention_norm = add_norm(all, owner, "ln_1");
        b->qkv = add_linear(all, owner, "attn.c_attn", width, 3 * width, DEVIATION);
        b->qkv_bias = b->qkv.tensor + 1;
        b->attention_out =
            add_linear(all, owner, "attn.c_proj", width, width, branch_deviation(shape));
        b->mlp_norm = add_norm(all, owner, "ln_2");
        b->up = add_linear(all, owner, "mlp.c_fc", width, hidden, DEVIATION);
        b->down = add_linear(all, owner, "mlp.c_proj", hidden, width, branch_deviation(shape));
    }
    all->blocks[shape->layers].attention_norm = add_norm(all, "transformer.", "ln_f");
}

static void add_gated_mlp(gw_parameters *all, gw_block_tensors *b, const char *owner,
                          const char *gate, const char *up, const char *down) {
    uint32_t width = all->shape.width, hidden = all->shape.hidden_width;
    b->up = add_linear(all, owner, gate, width, hidden, DEVIATION);
    join(all, &b->up, owner, up, hidden);
    b->down = add_linear(all, owner, down, hidden, width, branch_deviation(&all->shape));
}

static void add_experts(gw_parameters *all, gw_block_tensors *b, const char *block) {
    b->router = add_linear(all, block, "block_sparse_moe.gate", all->shape.width,
                           all->shape.experts, DEVIATION);
    for (uint32_t expert = 0; expert < all->shape.experts; expert++) {
        gw_block_tensors later;
        char owner[64];
        gw_format(owner, sizeof owner, "%sblock_sparse_moe.experts.%u.", block, expert);
        add_gated_mlp(all, expert == 0 ? b : &later, owner, "w1", "w3", "w2");
    }
}

/* What Qwen has between the product for queries, keys and values, and their rotation. */
static void add_head_vectors(gw_parameters *all, gw_block_tensors *b, const char *owner) {
    const gw_model_shape *shape = &all->shape;
    uint64_t width = shape->head_width, keys = shape->kv_heads * width;
    if (shape->family == GW_FAMILY_QWEN2) {
        b->qkv_bias = add_vector(all, owner, "self_attn.q_proj", "bias", shape->heads * width, 0);
        all->tensors[add_vector(all, owner, "self_attn.k_proj", "bias", keys, 0)].is_joined = true;
        all->tensors[add_vector(all, owner, "self_attn.v_proj", "bias", keys, 0)].is_joined = true;
    }
    if (shape->family == GW_FAMILY_QWEN3) {
        b->head_norms = add_vector(all, owner, "self_attn.q_norm", "weight", width, 1);
        add_vector(all, owner, "self_attn.k_norm", "weight", width, 1);
    }
}

/* And every other family with rotary positions. */
static void list_llama(gw_parameters *all) {
    const gw_model_shape *shape = &all->shape;
    uint32_t width = shape->width, queries = shape->heads * shape->head_width,
             keys = shape->kv_heads * shape->head_width;
    add_matrix(all, "model.", "embed_tokens", shape->vocab, width, DEVIATION);
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        gw_block_tensors *b = &all->blocks[layer];
        char owner[32];
        gw_format(owner, sizeof owner, "model.layers.%u.", layer);
        b->attention_norm = add_norm(all, owner, "input_layernorm");
        b->qkv = add_linear(all, owner, "self_attn.q_proj", width, queries, DEVIATION);
        join(all, &b->qkv, owner, "self_attn.k_proj", keys);
        join(all, &b->qkv, owner, "self_attn.v_proj", keys);
        add_head_vectors(all, b, owner);
        b->attention_out =
            add_linear(all, owner, "self_attn.o_proj", queries, width, branch_deviation(shape));
        b->mlp_norm = add_norm(all, owner, "post_attention_layernorm");
        if (shape->experts)
            add_experts(all, b, owner);
        else
            add_gated_mlp(all, b, owner, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
    }
    all->blocks[shape->layers].attention_norm = add_norm(all, "model.", "norm");
    if (shape->has_own_head)
        all->head.tensor = add_matrix(all, "", "lm_head", shape->vocab, width, DEVIATION);
}

/* The parts of the flat block, in their order. */
typedef enum section {
    PRODUCTS,
    LOOKUPS,
    VECTORS
} section;

static section section_of(const gw_parameters *all, uint32_t index) {
    if (all->tensors[index].dimensions == 1)
        return VECTORS;
    bool is_table = index < all->blocks[0].attention_norm;
    return is_table && index != all->head.tensor ? LOOKUPS : PRODUCTS;
}

/* Returns where the section ends. */
static size_t place(gw_parameters *all, section which, size_t end) {
    for (uint32_t i = 0; i < all->tensor_count; i++) {
        gw_parameter *tensor = &all->tensors[i];
        if (section_of(all, i) != which)
            continue;
        tensor->offset = tensor->is_joined ? end : GW_ROUND_UP(end, GW_PARAMETER_ALIGNMENT);
        end = tensor->offset +
              (i == all->head.tensor ? (size_t)all->head.out * all->head.in : tensor->count);
    }
    return GW_ROUND_UP(end, GW_PARAMETER_ALIGNMENT);
}

gw_status gw_parameters_init(gw_parameters *all, const gw_model_shape *shape, gw_error *error) {
    *all = (gw_parameters){.shape = *shape};
    GW_TRY(gw_model_shape_check(shape, error));
    if (GW_NEW(all->tensors, count_tensors(shape), error) ||
        GW_NEW(all->blocks, shape->layers + 1, error)) {
        gw_parameters_free(all);
        return GW_EXHAUSTED;
    }
    all->head = (gw_linear){GW_TOKEN_TABLE, shape->width, gw_padded_vocab(shape), true};
    if (shape->family == GW_FAMILY_GPT2)
        list_gpt2(all);
    else
        list_llama(all);
    all->matrix_values = place(all, PRODUCTS, 0);
    all->decayed_values = place(all, LOOKUPS, all->matrix_values);
    all->values = place(all, VECTORS, all->decayed_values);
    return GW_OK;
}

void gw_parameters_free(gw_parameters *parameters) {
    free(parameters->tensors);
    free(parameters->blocks);
    parameters->tensors = NULL;
    parameters->blocks = NULL;
}

bool gw_parameters_is_block_matrix(const gw_parameters *all, uint32_t tensor) {
    return all->tensors[tensor].dimensions == 2 && tensor >= all->blocks[0].attention_norm &&
           tensor < all->blocks[all->shape.layers].attention_norm;
}

void gw_parameters_visit_spans(const gw_parameters *all,
                               void (*visit)(void *context, gw_parameter_span span),
                               void *context) {
    for (uint32_t end = all->tensor_count, first; end > 0; end = first) {
        const gw_parameter *last = &all->tensors[first = end - 1];
        while (all->tensors[first].is_joined)
            first--;
        visit(context,
              (gw_parameter_span){first, end, all->tensors[first].offset,
                                  GW_ROUND_UP(last->offset + last->count, GW_PARAMETER_ALIGNMENT)});
    }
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
