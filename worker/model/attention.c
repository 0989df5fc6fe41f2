/* A block's attention, between its two products. A bias must come before the rotation, so attention
 * itself adds it only in GPT-2, which has none. */
#include "worker/model/decoder_state.h"

static float *bias_at(const gw_decoder *d, uint32_t layer) {
    uint32_t bias = d->parameters->blocks[layer].qkv_bias;
    return bias ? gw_weight(d, bias) : NULL;
}

/* A window that holds all of `positions` hides nothing. */
static gw_attention attention_at(const gw_decoder *d, uint32_t layer, uint32_t positions) {
    const gw_model_shape *shape = &d->parameters->shape;
    bool slides = layer >= shape->full_layers && shape->window < positions;
    return (gw_attention){.sequences = d->pass->tokens.sequences,
                          .context = d->pass->tokens.context,
                          .heads = shape->heads,
                          .kv_heads = gw_kv_heads(shape),
                          .head_width = gw_head_width(shape),
                          .qkv = d->blocks[layer].qkv,
                          .bias = d->rotations ? NULL : bias_at(d, layer),
                          .out = d->blocks[layer].attended,
                          .window = slides ? shape->window : 0,
                          .dropout = gw_dropout_at(d, layer, GW_DROP_WEIGHTS),
                          .log_sums = d->blocks[layer].log_sums};
}

static gw_head_norm head_norm_at(const gw_decoder *d, uint32_t layer) {
    uint32_t gains = d->parameters->blocks[layer].head_norms;
    return (gw_head_norm){d->parameters->shape.norm_epsilon,
                          {gw_weight(d, gains), gw_weight(d, gains + 1)},
                          d->blocks[layer].unnormed};
}

void gw_attend(const gw_decoder *d, uint32_t layer, const gw_kv_cache *caches) {
    gw_device *device = d->device;
    gw_kv_cache cache = caches ? *caches : (gw_kv_cache){0};
    gw_attention attention = attention_at(d, layer, cache.known + d->pass->tokens.context);
    if (d->parameters->blocks[layer].head_norms) {
        gw_head_norm norm = head_norm_at(d, layer);
        device->table->norm_heads(device, &attention, &norm);
    }
    if (d->rotations)
        device->table->rotate(
            device, &attention,
            &(gw_rotation){.table = d->rotations + (size_t)cache.known * attention.head_width,
                           .bias = bias_at(d, layer)});
    if (caches) {
        cache.values += layer * gw_cache_values(&d->parameters->shape, cache.positions);
        device->table->cached_attention(device, &attention, &cache);
    } else {
        device->table->attention(device, &attention);
    }
}

void gw_attend_backward(const gw_decoder *d, uint32_t layer) {
    gw_device *device = d->device;
    const gw_block_tensors *t = &d->parameters->blocks[layer];
    gw_attention attention = attention_at(d, layer, d->pass->tokens.context);
    float *d_bias = t->qkv_bias ? gw_gradient(d, t->qkv_bias) : NULL;
    device->table->attention_backward(device, &attention, d->d_narrow, d->d_wide,
                                      attention.bias ? d_bias : NULL);
    attention.qkv = d->d_wide;
    if (d->rotations)
        device->table->rotate(device, &attention,
                              &(gw_rotation){d->rotations, .backward = true, .bias = d_bias});
    if (t->head_norms) {
        gw_head_norm norm = head_norm_at(d, layer);
        float *d_gains[] = {gw_gradient(d, t->head_norms), gw_gradient(d, t->head_norms + 1)};
        device->table->norm_heads_backward(device, &attention, &norm, d_gains);
    }
}
