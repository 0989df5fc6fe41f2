/* What the decoder's files and the generator share. */
#pragma once

#include "worker/model/decoder.h"

/* What a norm keeps for the backward pass. */
typedef struct gw_normed {
    float *x;       /* [rows, width]: the residual stream as the norm saw it */
    float *moments; /* [rows, 2] */
    void *out;      /* [rows, width] */
} gw_normed;

/* One block's activations. An MLP works on places: a dense one has a place for each row, and
 * experts one for each choice. With GW_KEEP_INPUTS, all blocks have the same memory, but for the
 * first norm's `x` and the router's results. */
typedef struct gw_block {
    gw_normed before_attention;
    void *qkv;       /* [rows, heads + 2 * kv_heads, head_width] */
    void *attended;  /* [rows, heads, head_width] */
    void *unnormed;  /* [rows, heads + kv_heads, head_width], if heads have norms */
    float *log_sums; /* [rows * heads] */
    gw_normed before_mlp;
    void *hidden;    /* [places, hidden_width], or twice as wide with a gate */
    void *activated; /* [places, hidden_width] */

    /* With experts. */
    gw_routing routing; /* but for its rows */
    uint32_t *places;   /* [rows, chosen], and right after them the sources */
    void *results;      /* [places, width]; later, the gradients of these and of the inputs */
} gw_block;

/* In pinned memory, where the host sorts the rows by expert. */
typedef struct gw_sorting {
    void *memory;
    uint32_t *choices, *places; /* one block's, as the device has them */
    uint32_t *starts;           /* [layers, experts + 1]: of each expert's places */
    uint32_t *next;             /* [experts] */
    uint64_t *totals;           /* [experts]: how often the pass has chosen each */
    float *loads;               /* [experts] */
} gw_sorting;

struct gw_decoder {
    gw_device *device;
    const gw_parameters *parameters;
    gw_keeping keeping;
    void *memory;
    gw_block *blocks; /* and one more, of which only the first norm exists: the model's last */
    float *rotations; /* [positions, head_width]; NULL for GPT-2 */
    void *branch;     /* [rows, width]: on its way into the stream; later, its gradient */
    void *logits;     /* [logit_rows, padded vocab]; later, their gradient */
    uint32_t logit_rows;
    float *d_x;     /* [rows, width] */
    void *d_narrow; /* of a norm's or attention's output */
    void *d_wide;   /* of qkv, or of an MLP's activated values */

    /* With experts. */
    gw_sorting sorting;
    void *sorted;          /* [places, width]: their inputs */
    float *loads;          /* [experts] */
    float *d_weights;      /* [rows, chosen] */
    void *d_router_logits; /* [rows, experts] */

    /* Of the pass that is running. */
    const gw_pass *pass;
    uint32_t rows, unannounced;
};

/* For sequences of up to `positions` tokens, of which a pass may hold a part. */
gw_status gw_decoder_create_for(gw_device *device, const gw_parameters *parameters, size_t rows,
                                size_t positions, gw_keeping keeping, gw_decoder **decoder,
                                gw_error *error);

/* Runs all but the head, and returns its input. With `caches`, which has each layer's in turn, the
 * pass continues their sequence. */
const void *gw_decoder_run_blocks(gw_decoder *decoder, const gw_pass *pass,
                                  const gw_kv_cache *caches);

static inline size_t gw_cache_values(const gw_model_shape *shape, uint32_t positions) {
    return (size_t)2 * gw_kv_heads(shape) * positions * gw_head_width(shape);
}

static inline float *gw_weight(const gw_decoder *d, uint32_t tensor) {
    return (float *)d->pass->weights + d->parameters->tensors[tensor].offset;
}

static inline float *gw_gradient(const gw_decoder *d, uint32_t tensor) {
    return d->pass->gradients + d->parameters->tensors[tensor].offset;
}

static inline void *gw_row_of(const gw_decoder *d, const void *activations, size_t row,
                              size_t width) {
    return (uint8_t *)activations + row * width * gw_activation_bytes(d->device);
}

/* Says that the gradients of all tensors from `lowest` up are complete. */
static inline void gw_announce(gw_decoder *d, uint32_t lowest) {
    for (; d->unannounced > lowest; d->unannounced--)
        if (d->pass->gradient_ready)
            d->pass->gradient_ready(d->pass->context, d->unannounced - 1);
}

/* dropout.c. The first is for layer 0 alone; the last two are for the branches' outputs. */
typedef enum gw_dropout_site {
    GW_DROP_EMBEDDING,
    GW_DROP_WEIGHTS,
    GW_DROP_ATTENTION,
    GW_DROP_MLP
} gw_dropout_site;

gw_dropout gw_dropout_at(const gw_decoder *d, uint32_t layer, gw_dropout_site site);

/* Completes `drop` for the pass's [rows, width] values, and runs it if the site has dropout. */
void gw_drop_at(const gw_decoder *d, uint32_t layer, gw_dropout_site site, gw_drop drop);

/* linear.c. A span may be empty. */
typedef struct gw_span {
    uint32_t first, count;
} gw_span;

static inline gw_span gw_all_rows(const gw_decoder *d) {
    return (gw_span){0, d->rows};
}

void gw_linear_forward(const gw_decoder *d, gw_linear linear, gw_span rows, void *out,
                       const void *in);
void gw_linear_to_floats(const gw_decoder *d, gw_linear linear, uint32_t rows, float *out,
                         const void *in);
void gw_linear_backward(const gw_decoder *d, gw_linear linear, gw_span rows, void *d_in,
                        const void *d_out, const void *in);

/* attention.c. Forward goes from the block's `qkv` to `attended`, and backward from `d_narrow` to
 * `d_wide`. `caches` is as for gw_decoder_run_blocks. */
void gw_attend(const gw_decoder *d, uint32_t layer, const gw_kv_cache *caches);
void gw_attend_backward(const gw_decoder *d, uint32_t layer);

/* head.c. For how many of so many rows the logits exist at once. */
size_t gw_logit_rows(const gw_model_shape *shape, size_t rows);

/* Adds up the loss. If the pass has gradients, it goes back to `d_narrow` too. */
void gw_head_run(gw_decoder *d, const void *in);

/* mlp.c. Forward goes from the block's second norm to `branch`, and backward to `d_narrow`. */
void gw_mlp_forward(gw_decoder *d, uint32_t layer);
void gw_mlp_recompute(gw_decoder *d, uint32_t layer); /* only what the backward pass reads */
void gw_mlp_backward(gw_decoder *d, uint32_t layer, const void *d_branch);

/* router.c. The most places that so many rows take. */
size_t gw_place_limit(const gw_model_shape *shape, size_t rows);

/* Chooses the block's experts, and sorts the rows. Layers must come in their order. */
void gw_router_forward(gw_decoder *d, uint32_t layer);
gw_span gw_expert_places(const gw_decoder *d, uint32_t layer, uint32_t expert);
gw_mixture gw_mixture_at(const gw_decoder *d, uint32_t layer, const void *unsorted, void *sorted,
                         const float *weights);

/* The load-balancing loss, once every block has run. */
void gw_router_balance(gw_decoder *d);

/* From `d_weights` and the loads, to `d_narrow`. */
void gw_router_backward(gw_decoder *d, uint32_t layer);
