/* The arguments of a device's operations. Matrices are dense and row-major, and every pointer is to
 * the device's memory. A `void *` points to activations, which have the device's precision; a name
 * that begins with d_ is the loss's gradient for the thing of that name.
 *
 * A matrix product adds no bias: the operation that reads its result does, in the same pass. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/numbers.h"
#include "worker/backend/dropout.h"

/* c[m, n] = a[m, k] * b[k, n] */
typedef struct gw_matmul {
    uint32_t m, n, k;
    const void *a, *b;
    bool a_transposed, b_transposed; /* stored as [k, m], or as [n, k] */
    void *c;
    bool c_is_float; /* whatever the precision: a gradient of weights */
    bool accumulate; /* add to what `c` holds; only if it is float */
} gw_matmul;

/* The values between rows of `a` and of `b`, as they are stored. */
static inline size_t gw_a_stride(const gw_matmul *product) {
    return product->a_transposed ? product->m : product->k;
}

static inline size_t gw_b_stride(const gw_matmul *product) {
    return product->b_transposed ? product->k : product->n;
}

/* Sequences of context + 1 tokens. Row sequence * context + position has that token as its input,
 * and the next as its target. */
typedef struct gw_tokens {
    const uint32_t *windows;
    uint32_t sequences, context;
} gw_tokens;

GW_SHARED size_t gw_token_rows(gw_tokens tokens) {
    return (size_t)tokens.sequences * tokens.context;
}

GW_SHARED uint32_t gw_input_token(gw_tokens tokens, size_t row) {
    return tokens.windows[row + (uint32_t)row / tokens.context];
}

GW_SHARED uint32_t gw_target_token(gw_tokens tokens, size_t row) {
    return tokens.windows[row + (uint32_t)row / tokens.context + 1];
}

/* As an input, this token gives its row of the token table no gradient. */
typedef struct gw_pad_token {
    bool exists;
    uint32_t token;
} gw_pad_token;

GW_SHARED bool gw_is_pad(gw_pad_token pad, uint32_t token) {
    return pad.exists && token == pad.token;
}

/* Forward, x[row] = token_table[input] + position_table[position].
 * Backward, `x` is d_x, and its rows are added to the tables' gradients in their order.
 * The position table may be NULL. */
typedef struct gw_embedding {
    gw_tokens tokens;
    uint32_t width;
    float *token_table, *position_table, *x;
    gw_pad_token pad; /* only backward */
} gw_embedding;

/* Dropout of [sequences, context, width] values, in place. */
typedef struct gw_drop {
    gw_dropout dropout;
    uint32_t sequences, context, width;
    void *values;
    bool is_float; /* whatever the precision: the residual stream */
    bool backward;
    float *bias; /* as in gw_rotation: added before, or backward, added to afterwards */
} gw_drop;

/* Adds a branch to the residual stream, and normalises the sum. */
typedef struct gw_norm {
    uint32_t rows, width;
    float epsilon;
    const float *residual;
    const void *branch;       /* NULL for none, and then `x` is `residual` */
    const float *branch_bias; /* may be NULL */
    float *x;                 /* residual + branch + branch_bias */
    const float *gain, *bias;
    void *out;
    float *moments; /* [rows, 2]: the mean, and the inverse of the deviation */
    bool is_rms;    /* the mean is taken to be 0, and `bias` is NULL */
} gw_norm;

typedef struct gw_norm_gradients {
    const void *d_out;
    float *d_x; /* added to if `accumulate`: the stream's gradient from the layers above */
    bool accumulate;
    void *d_branch;                         /* d_x as activations; may be NULL */
    float *d_gain, *d_bias, *d_branch_bias; /* added to; NULL where there is no such bias */
} gw_norm_gradients;

/* GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)). */
#define GW_GELU_LINEAR 1.5957691216057308F /* 2 * sqrt(2 / pi) */
#define GW_GELU_CUBIC (GW_GELU_LINEAR * 0.044715F)

/* out = GELU(in + bias) */
typedef struct gw_gelu {
    uint32_t rows, width;
    const void *in;
    const float *bias;
    void *out;
} gw_gelu;

/* out = gate * sigmoid(gate) * up */
typedef struct gw_swiglu {
    uint32_t rows, width;
    void *in; /* [rows, 2, width]: the gate, and then up */
    void *out;
} gw_swiglu;

/* Causal self-attention, in memory that grows linearly with the context. Each key and value head
 * serves heads / kv_heads neighbouring query heads. */
typedef struct gw_attention {
    uint32_t sequences, context, heads, kv_heads, head_width;
    void *qkv;          /* [rows, heads + 2 * kv_heads, head_width] */
    const float *bias;  /* for `qkv`; may be NULL */
    void *out;          /* [rows, heads, head_width] */
    uint32_t window;    /* unless 0, query q sees only the keys k with q - window < k <= q */
    gw_dropout dropout; /* of the weights, after the softmax; never with a cache */
    float *log_sums;    /* [rows * heads]: for the device to fill, and to read on the way back */
} gw_attention;

/* The first key that a query sees. */
GW_SHARED uint32_t gw_oldest_key(uint32_t query, uint32_t window) {
    return window != 0 && query >= window ? query - window + 1 : 0;
}

GW_SHARED uint32_t gw_qkv_width(const gw_attention *a) {
    return (a->heads + 2 * a->kv_heads) * a->head_width;
}

/* Rotary positions. In each query and key head, values i and i + head_width / 2 are a point, which
 * turns in place by an angle that depends on i and the row's position. */
typedef struct gw_rotation {
    const float *table; /* [context, 2, head_width / 2]: the angles' cosines, and then sines */
    bool backward;      /* turn the other way, as a gradient does */

    /* For all of `qkv`; may be NULL. Forward, it is added before the turn. Backward, it is the
     * bias's gradient, and every row is added to it after the turn. */
    float *bias;
} gw_rotation;

/* An RMS norm over each query and key head, in place. Backward, `qkv` holds the gradients. */
typedef struct gw_head_norm {
    float epsilon;
    const float *gains[2]; /* [head_width]: one for all query heads, and one for all key heads */
    void *inputs;          /* [rows, heads + kv_heads, head_width]: kept for the backward pass */
} gw_head_norm;

/* The keys and values of one sequence's earlier positions, with their bias. */
typedef struct gw_kv_cache {
    float *values; /* [2, kv_heads, positions, head_width] */
    uint32_t positions, known;
} gw_kv_cache;

/* Chooses each row's experts: the likeliest first, and of equals the lowest. */
typedef struct gw_routing {
    uint32_t rows, experts, chosen;
    float *chances;    /* [rows, experts]: the router's logits, which become their softmax */
    uint32_t *choices; /* [rows, chosen]: distinct experts, even for NaNs */
    float *weights;    /* [rows, chosen]: their chances, scaled to add up to 1 */
} gw_routing;

typedef struct gw_routing_gradients {
    const float *d_weights;
    const float *loads; /* [experts]: times `load_scale`, the gradient of every row's chances */
    float load_scale;
    void *d_logits;
} gw_routing_gradients;

#define GW_NO_CHOICE UINT32_MAX

/* Moves rows between their own order and places that are sorted by expert. */
typedef struct gw_mixture {
    uint32_t rows, chosen, place_count, width;
    const uint32_t *places;  /* [rows, chosen] */
    const uint32_t *sources; /* [place_count]: the inverse, or GW_NO_CHOICE for padding */
    const float *weights;    /* [rows, chosen], which scale what moves; may be NULL */
    void *unsorted;          /* [rows, width] */
    void *sorted;            /* [place_count, width] */
} gw_mixture;

typedef struct gw_cross_entropy {
    gw_tokens tokens;
    uint32_t vocab, padded_vocab; /* the logits are [rows, padded_vocab] */
    void *logits;
    float
        gradient_scale; /* unless 0, the logits become that times the gradient of the loss's sum */
    double *loss_sum;   /* added to */
    uint32_t first_row, rows; /* of the tokens, for which these are the logits */
} gw_cross_entropy;

/* One step of AdamW over a run of parameters; optimizer.h has the arithmetic. */
typedef struct gw_adamw {
    size_t count; /* a multiple of GW_PARAMETER_ALIGNMENT */
    float *weights, *first_moments, *second_moments;
    const float *gradients;
    uint16_t *bf16_weights;   /* kept in step, unless NULL */
    const double *square_sum; /* of all gradients */
    struct gw_adamw_scalars {
        float clip;  /* 0 for none */
        float decay; /* 1 - lr * weight_decay */
        float one_minus_beta1, beta2, one_minus_beta2, epsilon;
        float step_size;        /* lr / (1 - beta1^step) */
        float correction2_root; /* the square root of 1 - beta2^step */
    } scalars;
} gw_adamw;

/* out = a * x + b * y, in fp32 with each product rounded. It may begin anywhere, and `out` may be
 * `x` or `y`. */
typedef struct gw_blend {
    size_t count;
    float *out;
    float a;
    const float *x;
    float b;
    const float *y;     /* NULL for no second term */
    uint16_t *bf16_out; /* gets `out` too, unless NULL */

    /* Unless this is NULL, x is first clipped as in AdamW, or divided by the root of this. */
    const double *square_sum;
    float clip;
    bool normalises;
} gw_blend;

/* In values. Flat runs of parameters begin and end at multiples of this. */
#define GW_PARAMETER_ALIGNMENT 128
