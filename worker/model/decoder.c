/* The model, from top to bottom. GPT-2 has a position table, biases and centred norms, where the
 * others have rotary positions and RMS norms; attention.c and mlp.c have the rest of their
 * differences. */
#include "common/base/trace.h"
#include "worker/model/decoder_state.h"

typedef enum norm_place {
    BEFORE_ATTENTION,
    BEFORE_MLP
} norm_place;

static bool is_gpt2(const gw_decoder *d) {
    return d->parameters->shape.family == GW_FAMILY_GPT2;
}

/* For the tensors that only GPT-2 has. */
static float *gpt2_weight(const gw_decoder *d, uint32_t tensor) {
    return is_gpt2(d) ? gw_weight(d, tensor) : NULL;
}

static float *gpt2_gradient(const gw_decoder *d, uint32_t tensor) {
    return is_gpt2(d) ? gw_gradient(d, tensor) : NULL;
}

static uint32_t bias_of(uint32_t tensor) {
    return tensor + 1;
}

static uint32_t gain_at(const gw_decoder *d, uint32_t layer, norm_place place) {
    const gw_block_tensors *t = &d->parameters->blocks[layer];
    return place == BEFORE_MLP ? t->mlp_norm : t->attention_norm;
}

static bool drops_branches(const gw_decoder *d) {
    return gw_dropout_at(d, 0, GW_DROP_MLP).threshold != 0;
}

/* For the branch before a norm. */
static void drop_branch(const gw_decoder *d, uint32_t layer, norm_place place, gw_drop drop) {
    if (place == BEFORE_MLP)
        gw_drop_at(d, layer, GW_DROP_ATTENTION, drop);
    else
        gw_drop_at(d, layer - 1, GW_DROP_MLP, drop);
}

/* A norm first adds the branch before it to the stream; only the very first norm has none. That
 * branch's bias is the tensor just before the norm's gain; where the branch has dropout, that adds
 * the bias instead. */
static gw_norm norm_at(const gw_decoder *d, uint32_t layer, norm_place place) {
    const gw_block *b = &d->blocks[layer];
    const gw_normed *own = place == BEFORE_MLP ? &b->before_mlp : &b->before_attention;
    uint32_t gain = gain_at(d, layer, place);
    bool has_branch = layer > 0 || place == BEFORE_MLP;
    return (gw_norm){
        .rows = d->rows,
        .width = d->parameters->shape.width,
        .epsilon = d->parameters->shape.norm_epsilon,
        .residual = place == BEFORE_MLP || !has_branch ? b->before_attention.x : b[-1].before_mlp.x,
        .branch = has_branch ? d->branch : NULL,
        .branch_bias = has_branch && !drops_branches(d) ? gpt2_weight(d, gain - 1) : NULL,
        .x = own->x,
        .gain = gw_weight(d, gain),
        .bias = gpt2_weight(d, bias_of(gain)),
        .out = own->out,
        .moments = own->moments,
        .is_rms = !is_gpt2(d)};
}

/* `branch` is NULL if the norm's `x` has it already. */
static void *add_and_norm(const gw_decoder *d, uint32_t layer, norm_place place, void *branch) {
    gw_norm norm = norm_at(d, layer, place);
    norm.branch = branch;
    if (branch)
        drop_branch(
            d, layer, place,
            (gw_drop){.values = branch, .bias = gpt2_weight(d, gain_at(d, layer, place) - 1)});
    else
        norm.residual = norm.x;
    d->device->table->norm(d->device, &norm);
    return norm.out;
}

/* From d_narrow, the gradient of the norm's output. Returns the gradient of its branch. */
static const void *add_and_norm_backward(const gw_decoder *d, uint32_t layer, norm_place place) {
    gw_norm norm = norm_at(d, layer, place);
    uint32_t gain = gain_at(d, layer, place);
    bool needs_copy = norm.branch && (d->device->precision != GW_FP32 || drops_branches(d));
    gw_norm_gradients gradients = {.d_out = d->d_narrow,
                                   .d_x = d->d_x,
                                   .accumulate = layer < d->parameters->shape.layers,
                                   .d_branch = needs_copy ? d->branch : NULL,
                                   .d_gain = gw_gradient(d, gain),
                                   .d_bias = gpt2_gradient(d, bias_of(gain)),
                                   .d_branch_bias =
                                       norm.branch_bias ? gpt2_gradient(d, gain - 1) : NULL};
    d->device->table->norm_backward(d->device, &norm, &gradients);
    if (norm.branch)
        drop_branch(
            d, layer, place,
            (gw_drop){.values = d->branch, .backward = true, .bias = gpt2_gradient(d, gain - 1)});
    return needs_copy ? d->branch : d->d_x;
}

/* From the block's first norm to `branch`. */
static void run_attention(const gw_decoder *d, uint32_t layer, void *branch,
                          const gw_kv_cache *caches) {
    const gw_block_tensors *t = &d->parameters->blocks[layer];
    const gw_block *b = &d->blocks[layer];
    gw_linear_forward(d, t->qkv, gw_all_rows(d), b->qkv, b->before_attention.out);
    gw_attend(d, layer, caches);
    gw_linear_forward(d, t->attention_out, gw_all_rows(d), branch, b->attended);
}

const void *gw_decoder_run_blocks(gw_decoder *d, const gw_pass *pass, const gw_kv_cache *caches) {
    const gw_model_shape *shape = &d->parameters->shape;
    d->pass = pass;
    d->rows = (uint32_t)gw_token_rows(pass->tokens);
    gw_embedding embedding = {pass->tokens, shape->width, gw_weight(d, GW_TOKEN_TABLE),
                              gpt2_weight(d, GW_POSITION_TABLE), d->blocks[0].before_attention.x};
    if (caches && embedding.position_table)
        embedding.position_table += (size_t)caches->known * shape->width;
    d->device->table->embed(d->device, &embedding);
    gw_drop_at(d, 0, GW_DROP_EMBEDDING, (gw_drop){.values = embedding.x, .is_float = true});
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        add_and_norm(d, layer, BEFORE_ATTENTION, layer > 0 ? d->branch : NULL);
        run_attention(d, layer, d->branch, caches);
        add_and_norm(d, layer, BEFORE_MLP, d->branch);
        gw_mlp_forward(d, layer);
        if (pass->block_done)
            pass->block_done(pass->context);
    }
    return add_and_norm(d, shape->layers, BEFORE_ATTENTION, d->branch);
}

/* Between two blocks of the backward pass `branch` holds a gradient, and d_narrow is free. */
static void recompute(gw_decoder *d, uint32_t layer) {
    add_and_norm(d, layer, BEFORE_ATTENTION, NULL);
    run_attention(d, layer, d->d_narrow, NULL);
    add_and_norm(d, layer, BEFORE_MLP, d->d_narrow);
    gw_mlp_recompute(d, layer);
}

/* From d_narrow, the gradient of the head's input. */
static void backward(gw_decoder *d) {
    gw_device *device = d->device;
    const gw_parameters *all = d->parameters;
    uint32_t layers = all->shape.layers;
    gw_span rows = gw_all_rows(d);
    d->unannounced = all->tensor_count;
    const void *d_branch = add_and_norm_backward(d, layers, BEFORE_ATTENTION);
    gw_announce(d, all->blocks[layers].attention_norm);
    for (uint32_t layer = layers; layer-- > 0;) {
        const gw_block_tensors *t = &all->blocks[layer];
        const gw_block *b = &d->blocks[layer];

        if (d->keeping == GW_KEEP_INPUTS && layer + 1 < layers) /* the last is still there */
            recompute(d, layer);
        gw_mlp_backward(d, layer, d_branch);
        d_branch = add_and_norm_backward(d, layer, BEFORE_MLP);

        gw_linear_backward(d, t->attention_out, rows, d->d_narrow, d_branch, b->attended);
        gw_announce(d, t->attention_out.tensor);
        gw_attend_backward(d, layer);
        gw_linear_backward(d, t->qkv, rows, d->d_narrow, d->d_wide, b->before_attention.out);
        d_branch = add_and_norm_backward(d, layer, BEFORE_ATTENTION);
        gw_announce(d, t->attention_norm);
    }
    gw_drop_at(d, 0, GW_DROP_EMBEDDING,
               (gw_drop){.values = d->d_x, .is_float = true, .backward = true});
    device->table->embed_backward(
        device, &(gw_embedding){d->pass->tokens, all->shape.width, gw_gradient(d, GW_TOKEN_TABLE),
                                gpt2_gradient(d, GW_POSITION_TABLE), d->d_x, all->shape.pad});
    gw_announce(d, 0);
}

void gw_decoder_run(gw_decoder *d, const gw_pass *pass) {
    const gw_parameters *all = d->parameters;
    int64_t began_us = gw_trace_now_us();
    const void *last = gw_decoder_run_blocks(d, pass, NULL);
    if (pass->gradients && !pass->accumulate) /* the products' gradients are overwritten instead */
        d->device->table->clear(d->device, pass->gradients + all->matrix_values,
                                (all->values - all->matrix_values) * sizeof(float));
    gw_head_run(d, last);
    if (all->shape.experts)
        gw_router_balance(d);
    GW_TRACE("forward", began_us);
    if (pass->gradients) {
        began_us = gw_trace_now_us();
        backward(d);
        GW_TRACE("backward", began_us);
    }
    d->pass = NULL;
}
