#include "worker/model/decoder.h"

#include "common/base/memory.h"

/* What a norm keeps for the backward pass. */
typedef struct normed {
    float *x;       /* [rows, width]: the residual stream as the norm saw it */
    float *moments; /* [rows, 2] */
    void *out;      /* [rows, width] */
} normed;

typedef struct block {
    normed before_attention;
    void *qkv;      /* [rows, 3 * width] */
    void *attended; /* [rows, width] */
    normed before_mlp;
    void *hidden;    /* [rows, hidden_width] */
    void *activated; /* [rows, hidden_width] */
} block;

struct gw_decoder {
    gw_device *device;
    const gw_parameters *parameters;
    void *memory;
    block *blocks; /* and one more, of which only the first norm exists: the model's last */
    void *branch;  /* [rows, width]: on its way into the stream; later, its gradient */
    void *logits;  /* [rows, padded vocab]; later, their gradient */
    float *d_x;    /* [rows, width] */
    void *d_narrow, *d_wide; /* [rows, width], and as wide as the widest activation */

    const gw_pass *pass; /* the one that is running */
    uint32_t rows;
};

static normed carve_norm(gw_carver *carver, size_t rows, size_t width, size_t bytes) {
    normed n;
    n.x = gw_carve(carver, rows * width, sizeof(float));
    n.moments = gw_carve(carver, rows * 2, sizeof(float));
    n.out = gw_carve(carver, rows * width, bytes);
    return n;
}

/* Returns the bytes used. Only measures while the decoder has no memory. */
static size_t carve(gw_decoder *d, const gw_model_shape *shape, size_t rows) {
    gw_carver carver = {.block = d->memory};
    size_t width = shape->width, bytes = gw_activation_bytes(d->device);
    for (uint32_t layer = 0; layer <= shape->layers; layer++) {
        block b = {.before_attention = carve_norm(&carver, rows, width, bytes)};
        if (layer < shape->layers) {
            b.qkv = gw_carve(&carver, rows * 3 * width, bytes);
            b.attended = gw_carve(&carver, rows * width, bytes);
            b.before_mlp = carve_norm(&carver, rows, width, bytes);
            b.hidden = gw_carve(&carver, rows * shape->hidden_width, bytes);
            b.activated = gw_carve(&carver, rows * shape->hidden_width, bytes);
        }
        if (d->blocks)
            d->blocks[layer] = b;
    }
    d->branch = gw_carve(&carver, rows * width, bytes);
    d->logits = gw_carve(&carver, rows * gw_padded_vocab(shape), bytes);
    d->d_x = gw_carve(&carver, rows * width, sizeof(float));
    d->d_narrow = gw_carve(&carver, rows * width, bytes);
    d->d_wide = gw_carve(&carver, rows * GW_MAX(3 * width, shape->hidden_width), bytes);
    return carver.used_bytes;
}

size_t gw_decoder_bytes(gw_device *device, const gw_model_shape *shape, uint32_t sequences,
                        uint32_t context) {
    gw_attention attention = {sequences, context, shape->heads,
                              .head_width = shape->width / shape->heads};
    return carve(&(gw_decoder){.device = device}, shape, (size_t)sequences * context) +
           device->table->attention_bytes(device, &attention);
}

gw_status gw_decoder_create(gw_device *device, const gw_parameters *parameters, size_t rows,
                            gw_decoder **out, gw_error *error) {
    const gw_model_shape *shape = &parameters->shape;
    gw_decoder *d;
    GW_TRY(GW_NEW(d, 1, error));
    *d = (gw_decoder){device, .parameters = parameters};
    if (GW_NEW(d->blocks, shape->layers + 1, error) ||
        gw_pool_allocate(device->memory, carve(d, shape, rows), device->stream, &d->memory,
                         error)) {
        gw_decoder_destroy(d);
        return GW_EXHAUSTED;
    }
    carve(d, shape, rows);
    *out = d;
    return GW_OK;
}

void gw_decoder_destroy(gw_decoder *decoder) {
    if (!decoder)
        return;
    gw_device_release(decoder->device, decoder->memory);
    free(decoder->blocks);
    free(decoder);
}

static float *weight(const gw_decoder *d, uint32_t tensor) {
    return (float *)d->pass->weights + d->parameters->tensors[tensor].offset;
}

static float *gradient(const gw_decoder *d, uint32_t tensor) {
    return d->pass->gradients + d->parameters->tensors[tensor].offset;
}

static uint32_t bias_of(uint32_t tensor) {
    return tensor + 1;
}

/* in[rows, k] times a matrix. The head is the token table, transposed. */
static gw_matmul product_with(const gw_decoder *d, uint32_t tensor, const void *in) {
    const gw_parameter *matrix = &d->parameters->tensors[tensor];
    bool is_head = tensor == GW_TOKEN_TABLE;
    return (gw_matmul){.m = d->rows,
                       .n = is_head ? gw_padded_vocab(&d->parameters->shape)
                                    : (uint32_t)matrix->shape[1],
                       .k = (uint32_t)matrix->shape[is_head],
                       .a = in,
                       .b = (const uint8_t *)d->pass->product_weights +
                            matrix->offset * gw_activation_bytes(d->device),
                       .b_transposed = is_head};
}

static void linear(const gw_decoder *d, void *out, const void *in, uint32_t tensor) {
    gw_matmul forward = product_with(d, tensor, in);
    forward.c = out;
    d->device->table->matmul(d->device, &forward);
}

static void linear_backward(const gw_decoder *d, void *d_in, const void *d_out, const void *in,
                            uint32_t tensor) {
    gw_matmul f = product_with(d, tensor, in);
    gw_matmul for_input = {f.m, f.k, f.n, d_out, f.b, .b_transposed = !f.b_transposed, .c = d_in};
    gw_matmul for_weight = f.b_transposed ? (gw_matmul){f.n, f.k, f.m, d_out, .b = in}
                                          : (gw_matmul){f.k, f.n, f.m, in, .b = d_out};
    for_weight.a_transposed = for_weight.c_is_float = true;
    for_weight.c = gradient(d, tensor);
    for_weight.accumulate = d->pass->accumulate;
    d->device->table->matmul(d->device, &for_input);
    d->device->table->matmul(d->device, &for_weight);
}

/* A norm first adds the branch before it to the stream. That branch's bias is the tensor just
 * before the norm's gain; only the very first norm has none. */
static gw_norm norm_at(const gw_decoder *d, uint32_t layer, uint32_t part) {
    const block *b = &d->blocks[layer];
    const normed *own = part == GW_MLP_NORM ? &b->before_mlp : &b->before_attention;
    uint32_t gain = gw_block_tensor(layer, part);
    bool has_branch = gain != GW_FIRST_BLOCK_TENSOR;
    return (gw_norm){.rows = d->rows,
                     .width = d->parameters->shape.width,
                     .epsilon = d->parameters->shape.norm_epsilon,
                     .residual = part == GW_MLP_NORM || !has_branch ? b->before_attention.x
                                                                    : b[-1].before_mlp.x,
                     .branch = has_branch ? d->branch : NULL,
                     .branch_bias = has_branch ? weight(d, gain - 1) : NULL,
                     .x = own->x,
                     .gain = weight(d, gain),
                     .bias = weight(d, bias_of(gain)),
                     .out = own->out,
                     .moments = own->moments};
}

static void *add_and_norm(const gw_decoder *d, uint32_t layer, uint32_t part) {
    gw_norm norm = norm_at(d, layer, part);
    d->device->table->norm(d->device, &norm);
    return norm.out;
}

/* From d_narrow, the gradient of the norm's output. Returns the gradient of its branch. */
static const void *add_and_norm_backward(const gw_decoder *d, uint32_t layer, uint32_t part) {
    gw_norm norm = norm_at(d, layer, part);
    uint32_t gain = gw_block_tensor(layer, part);
    bool needs_copy = norm.branch && d->device->precision != GW_FP32;
    gw_norm_gradients gradients = {.d_out = d->d_narrow,
                                   .d_x = d->d_x,
                                   .accumulate = layer < d->parameters->shape.layers,
                                   .d_branch = needs_copy ? d->branch : NULL,
                                   .d_gain = gradient(d, gain),
                                   .d_bias = gradient(d, bias_of(gain)),
                                   .d_branch_bias = norm.branch ? gradient(d, gain - 1) : NULL};
    d->device->table->norm_backward(d->device, &norm, &gradients);
    return needs_copy ? d->branch : d->d_x;
}

static gw_attention attention_at(const gw_decoder *d, uint32_t layer) {
    const gw_model_shape *shape = &d->parameters->shape;
    return (gw_attention){.sequences = d->pass->tokens.sequences,
                          .context = d->pass->tokens.context,
                          .heads = shape->heads,
                          .head_width = shape->width / shape->heads,
                          .qkv = d->blocks[layer].qkv,
                          .bias = weight(d, bias_of(gw_block_tensor(layer, GW_QKV))),
                          .out = d->blocks[layer].attended};
}

static gw_gelu gelu_at(const gw_decoder *d, uint32_t layer) {
    return (gw_gelu){d->rows, d->parameters->shape.hidden_width, d->blocks[layer].hidden,
                     weight(d, bias_of(gw_block_tensor(layer, GW_MLP_UP))),
                     d->blocks[layer].activated};
}

static void forward(const gw_decoder *d) {
    gw_device *device = d->device;
    const gw_model_shape *shape = &d->parameters->shape;
    const gw_pass *pass = d->pass;
    device->table->embed(
        device, &(gw_embedding){pass->tokens, shape->width, weight(d, GW_TOKEN_TABLE),
                                weight(d, GW_POSITION_TABLE), d->blocks[0].before_attention.x});
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        const block *b = &d->blocks[layer];
        uint32_t first = gw_block_tensor(layer, 0);
        gw_attention attention = attention_at(d, layer);
        gw_gelu gelu = gelu_at(d, layer);

        linear(d, b->qkv, add_and_norm(d, layer, GW_ATTENTION_NORM), first + GW_QKV);
        device->table->attention(device, &attention);
        linear(d, d->branch, b->attended, first + GW_ATTENTION_OUT);

        linear(d, b->hidden, add_and_norm(d, layer, GW_MLP_NORM), first + GW_MLP_UP);
        device->table->gelu(device, &gelu);
        linear(d, d->branch, b->activated, first + GW_MLP_DOWN);
    }
    linear(d, d->logits, add_and_norm(d, shape->layers, 0), GW_TOKEN_TABLE);
    device->table->cross_entropy(
        device, &(gw_cross_entropy){pass->tokens, shape->vocab, gw_padded_vocab(shape), d->logits,
                                    pass->gradients ? pass->gradient_scale : 0, pass->loss_sum});
}

/* Says that the gradients of all tensors from `lowest` up are complete. */
static void announce(const gw_decoder *d, uint32_t *unannounced, uint32_t lowest) {
    for (; *unannounced > lowest; --*unannounced)
        if (d->pass->gradient_ready)
            d->pass->gradient_ready(d->pass->context, *unannounced - 1);
}

static void backward(const gw_decoder *d) {
    gw_device *device = d->device;
    const gw_parameters *all = d->parameters;
    uint32_t layers = all->shape.layers, unannounced = all->tensor_count;
    if (!d->pass->accumulate) /* the matrices' gradients are overwritten instead */
        device->table->clear(device, d->pass->gradients + all->matrix_values,
                             (all->values - all->matrix_values) * sizeof(float));

    linear_backward(d, d->d_narrow, d->logits, d->blocks[layers].before_attention.out,
                    GW_TOKEN_TABLE);
    const void *d_branch = add_and_norm_backward(d, layers, 0);
    for (uint32_t layer = layers; layer-- > 0;) {
        const block *b = &d->blocks[layer];
        uint32_t first = gw_block_tensor(layer, 0);
        gw_attention attention = attention_at(d, layer);
        gw_gelu gelu = gelu_at(d, layer);

        linear_backward(d, d->d_wide, d_branch, b->activated, first + GW_MLP_DOWN);
        announce(d, &unannounced, first + GW_MLP_DOWN);
        device->table->gelu_backward(device, &gelu, d->d_wide,
                                     gradient(d, bias_of(first + GW_MLP_UP)));
        linear_backward(d, d->d_narrow, d->d_wide, b->before_mlp.out, first + GW_MLP_UP);
        d_branch = add_and_norm_backward(d, layer, GW_MLP_NORM);

        linear_backward(d, d->d_narrow, d_branch, b->attended, first + GW_ATTENTION_OUT);
        announce(d, &unannounced, first + GW_ATTENTION_OUT);
        device->table->attention_backward(device, &attention, d->d_narrow, d->d_wide,
                                          gradient(d, bias_of(first + GW_QKV)));
        linear_backward(d, d->d_narrow, d->d_wide, b->before_attention.out, first + GW_QKV);
        d_branch = add_and_norm_backward(d, layer, GW_ATTENTION_NORM);
        announce(d, &unannounced, first);
    }
    device->table->embed_backward(device, &(gw_embedding){d->pass->tokens, all->shape.width,
                                                          gradient(d, GW_TOKEN_TABLE),
                                                          gradient(d, GW_POSITION_TABLE), d->d_x});
    announce(d, &unannounced, 0);
}

void gw_decoder_run(gw_decoder *decoder, const gw_pass *pass) {
    decoder->pass = pass;
    decoder->rows = (uint32_t)gw_token_rows(pass->tokens);
    forward(decoder);
    if (pass->gradients)
        backward(decoder);
    decoder->pass = NULL;
}
