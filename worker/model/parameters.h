/* A model's shape, and where each of its tensors lies in one flat block of values. Weights,
 * gradients and the optimizer's moments all have this arrangement. */
#pragma once

#include "common/base/error.h"
#include "worker/backend/operations.h"

/* In the order of model.family's choices. */
typedef enum gw_family {
    GW_FAMILY_GPT2,
    GW_FAMILY_LLAMA,
    GW_FAMILY_MIXTRAL,
    GW_FAMILY_MISTRAL,
    GW_FAMILY_QWEN2, /* a Llama with biases for its queries, keys and values */
    GW_FAMILY_QWEN3  /* a Llama with norms over its query and key heads */
} gw_family;

/* Slows the rotary positions by `factor`, unless that is 0. In Llama 3, a pair that makes more than
 * `high_turns` turns within the original positions keeps its speed, and one that makes between
 * `low_turns` and that many is slowed in part. Without original positions, all are slowed. */
typedef struct gw_rope_scaling {
    double factor, low_turns, high_turns;
    uint32_t original_positions;
} gw_rope_scaling;

/* From 0 to below 1. Only GPT-2 has more than attention's. */
typedef struct gw_dropout_rates {
    double attention, embedding, residual;
} gw_dropout_rates;

typedef struct gw_model_shape {
    uint32_t layers, heads, width, hidden_width, vocab, positions;
    float norm_epsilon;

    /* All zeros for GPT-2, down to the dropout. */
    gw_family family;
    uint32_t kv_heads, head_width;
    uint32_t experts, experts_per_token; /* Mixtral's */
    bool has_own_head;                   /* which is otherwise the token table */
    double rope_theta;
    gw_rope_scaling rope_scaling;
    uint32_t window;      /* of attention; 0 for none */
    uint32_t full_layers; /* the first ones, which have no window */
    gw_pad_token pad;

    gw_dropout_rates dropout;
} gw_model_shape;

gw_status gw_model_shape_check(const gw_model_shape *shape, gw_error *error);

static inline uint32_t gw_kv_heads(const gw_model_shape *shape) {
    return shape->family == GW_FAMILY_GPT2 ? shape->heads : shape->kv_heads;
}

static inline uint32_t gw_head_width(const gw_model_shape *shape) {
    return shape->family == GW_FAMILY_GPT2 ? shape->width / shape->heads : shape->head_width;
}

/* Matrix products are much faster with such a size. The extra rows of the head stay 0. */
static inline uint32_t gw_padded_vocab(const gw_model_shape *shape) {
    return GW_ROUND_UP(shape->vocab, 64U);
}

/* Tensors are numbered in the order of the forward pass, and begin with these. */
enum {
    GW_TOKEN_TABLE,
    GW_POSITION_TABLE /* only in GPT-2 */
};

typedef struct gw_parameter {
    char name[80]; /* as Hugging Face has it */
    uint32_t dimensions;
    uint64_t shape[2]; /* a block's matrices are [in, out] in GPT-2, and otherwise [out, in] */
    size_t offset, count;
    bool is_joined; /* it follows the one before with no gap, so its offset may be unaligned */
    float mean, deviation; /* of a new model's values */
} gw_parameter;

/* The matrix of one product: a tensor, and those that are joined to it. */
typedef struct gw_linear {
    uint32_t tensor, in, out;
    bool is_transposed; /* stored as [out, in] */
} gw_linear;

/* Which tensors a block has. In GPT-2, the tensor after a gain or a matrix is its bias. */
typedef struct gw_block_tensors {
    uint32_t attention_norm, mlp_norm;
    uint32_t qkv_bias;   /* 0 for none */
    uint32_t head_norms; /* the queries' gain, which the keys' follows; 0 for none */
    gw_linear qkv, attention_out, router;
    gw_linear up, down; /* the first expert's; outside GPT-2, `up` begins with the gate */
} gw_block_tensors;

#define GW_EXPERT_TENSORS 3

/* The block holds the matrices of products, then the table that is only looked up in, if there is
 * one, and then the vectors. Gaps are 0. */
typedef struct gw_parameters {
    gw_model_shape shape;
    gw_parameter *tensors;
    uint32_t tensor_count;
    gw_block_tensors *blocks; /* and one more, whose first norm is the model's last */
    gw_linear head;
    size_t matrix_values;  /* of the products */
    size_t decayed_values; /* before the vectors */
    size_t values;         /* the whole block */
} gw_parameters;

gw_status gw_parameters_init(gw_parameters *parameters, const gw_model_shape *shape,
                             gw_error *error);
void gw_parameters_free(gw_parameters *parameters);

bool gw_parameters_is_block_matrix(const gw_parameters *parameters, uint32_t tensor);

/* A tensor and those that are joined to it, and their values up to the next aligned offset. */
typedef struct gw_parameter_span {
    uint32_t first_tensor, end_tensor;
    size_t first, end;
} gw_parameter_span;

/* From the last to the first. */
void gw_parameters_visit_spans(const gw_parameters *parameters,
                               void (*visit)(void *context, gw_parameter_span span), void *context);

/* One tensor of a new model: the same bits on every machine. */
void gw_parameters_draw(const gw_parameters *parameters, uint32_t tensor, uint64_t seed,
                        float *out);
