/* A decoder's memory. */
#include "common/base/memory.h"
#include "worker/model/decoder_state.h"
#include "worker/model/rotary.h"

static gw_attention attention_shape(const gw_model_shape *shape) {
    return (gw_attention){
        .heads = shape->heads, .kv_heads = gw_kv_heads(shape), .head_width = gw_head_width(shape)};
}

static gw_normed carve_norm(gw_carver *carver, size_t rows, size_t width, size_t bytes) {
    gw_normed n;
    n.x = gw_carve(carver, rows * width, sizeof(float));
    n.moments = gw_carve(carver, rows * 2, sizeof(float));
    n.out = gw_carve(carver, rows * width, bytes);
    return n;
}

/* All but the routing. */
static void carve_block(gw_block *b, gw_carver *carver, const gw_model_shape *shape, size_t rows,
                        size_t bytes) {
    gw_attention a = attention_shape(shape);
    size_t places = gw_place_limit(shape, rows);
    size_t hidden_parts = shape->family == GW_FAMILY_GPT2 ? 1 : 2;
    b->before_attention = carve_norm(carver, rows, shape->width, bytes);
    b->qkv = gw_carve(carver, rows * gw_qkv_width(&a), bytes);
    b->attended = gw_carve(carver, rows * a.heads * a.head_width, bytes);
    b->log_sums = gw_carve(carver, rows * a.heads, sizeof(float));
    if (shape->family == GW_FAMILY_QWEN3)
        b->unnormed = gw_carve(carver, rows * (a.heads + a.kv_heads) * a.head_width, bytes);
    b->before_mlp = carve_norm(carver, rows, shape->width, bytes);
    b->hidden = gw_carve(carver, places * hidden_parts * shape->hidden_width, bytes);
    b->activated = gw_carve(carver, places * shape->hidden_width, bytes);
    if (shape->experts)
        b->results = gw_carve(carver, places * shape->width, bytes);
}

static void carve_routing(gw_block *b, gw_carver *carver, const gw_model_shape *shape,
                          size_t rows) {
    size_t places = gw_place_limit(shape, rows), choices = rows * shape->experts_per_token;
    b->routing = (gw_routing){.experts = shape->experts, .chosen = shape->experts_per_token};
    b->routing.chances = gw_carve(carver, rows * shape->experts, sizeof(float));
    b->routing.choices = gw_carve(carver, choices, sizeof(uint32_t));
    b->routing.weights = gw_carve(carver, choices, sizeof(float));
    b->places = gw_carve(carver, choices + places, sizeof(uint32_t));
}

/* These two return the bytes used, and only measure while there is no memory. */
static size_t carve(gw_decoder *d, const gw_model_shape *shape, size_t rows, size_t positions) {
    gw_carver carver = {.block = d->memory};
    gw_attention a = attention_shape(shape);
    size_t width = shape->width, bytes = gw_activation_bytes(d->device);
    size_t places = gw_place_limit(shape, rows);
    gw_block b = {0};
    for (uint32_t layer = 0; layer <= shape->layers; layer++) {
        if (layer == shape->layers)
            b = (gw_block){.before_attention = carve_norm(&carver, rows, width, bytes)};
        else if (layer == 0 || d->keeping == GW_KEEP_ALL)
            carve_block(&b, &carver, shape, rows, bytes);
        else
            b.before_attention.x = gw_carve(&carver, rows * width, sizeof(float));
        if (shape->experts && layer < shape->layers)
            carve_routing(&b, &carver, shape, rows);
        if (d->blocks)
            d->blocks[layer] = b;
    }
    d->branch = gw_carve(&carver, rows * width, bytes);
    d->logit_rows = (uint32_t)gw_logit_rows(shape, rows);
    d->logits = gw_carve(&carver, (size_t)d->logit_rows * gw_padded_vocab(shape), bytes);
    d->d_x = gw_carve(&carver, rows * width, sizeof(float));
    d->d_narrow = gw_carve(&carver, rows * GW_MAX(width, (size_t)a.heads * a.head_width), bytes);
    d->d_wide =
        gw_carve(&carver, GW_MAX(rows * gw_qkv_width(&a), places * shape->hidden_width), bytes);
    if (shape->family != GW_FAMILY_GPT2)
        d->rotations = gw_carve(&carver, positions * a.head_width, sizeof(float));
    if (shape->experts) {
        d->sorted = gw_carve(&carver, places * width, bytes);
        d->loads = gw_carve(&carver, shape->experts, sizeof(float));
        d->d_weights = gw_carve(&carver, rows * shape->experts_per_token, sizeof(float));
        d->d_router_logits = gw_carve(&carver, rows * shape->experts, bytes);
    }
    return carver.used_bytes;
}

static size_t carve_sorting(gw_sorting *s, const gw_model_shape *shape, size_t rows) {
    gw_carver carver = {.block = s->memory};
    size_t experts = shape->experts, choices = rows * shape->experts_per_token;
    s->choices = gw_carve(&carver, choices, sizeof(uint32_t));
    s->places = gw_carve(&carver, choices + gw_place_limit(shape, rows), sizeof(uint32_t));
    s->starts = gw_carve(&carver, shape->layers * (experts + 1), sizeof(uint32_t));
    s->next = gw_carve(&carver, experts, sizeof(uint32_t));
    s->totals = gw_carve(&carver, experts, sizeof(uint64_t));
    s->loads = gw_carve(&carver, experts, sizeof(float));
    return carver.used_bytes;
}

size_t gw_decoder_bytes(gw_device *device, const gw_model_shape *shape, uint32_t sequences,
                        uint32_t context, gw_keeping keeping) {
    gw_attention attention = attention_shape(shape);
    attention.sequences = sequences;
    attention.context = context;
    size_t rows = (size_t)sequences * context;
    return carve(&(gw_decoder){.device = device, .keeping = keeping}, shape, rows, rows) +
           device->table->attention_bytes(device, &attention);
}

static gw_status fill_rotations(const gw_decoder *d, size_t positions, gw_error *error) {
    size_t width = d->parameters->shape.head_width;
    float *table;
    GW_TRY(GW_NEW(table, positions * width, error));
    gw_rotary_fill(&d->parameters->shape, positions, table);
    d->device->table->upload(d->device, d->rotations, table, positions * width * sizeof(float));
    gw_status status = gw_device_finish(d->device, error);
    free(table);
    return status;
}

static gw_status prepare(gw_decoder *d, size_t rows, size_t positions, gw_error *error) {
    gw_device *device = d->device;
    const gw_model_shape *shape = &d->parameters->shape;
    if (gw_place_limit(shape, rows) >= GW_NO_CHOICE)
        return gw_fail(error, GW_EXHAUSTED, "%zu tokens are too many for one pass", rows);
    GW_TRY(GW_NEW(d->blocks, shape->layers + 1, error));
    GW_TRY(gw_pool_allocate(device->memory, carve(d, shape, rows, positions), device->stream,
                            &d->memory, error));
    carve(d, shape, rows, positions);
    if (shape->experts) {
        /* The host writes it, so no stream may still be using it. */
        GW_TRY(gw_pool_allocate(device->pinned_memory, carve_sorting(&d->sorting, shape, rows),
                                NULL, &d->sorting.memory, error));
        carve_sorting(&d->sorting, shape, rows);
    }
    return d->rotations ? fill_rotations(d, positions, error) : GW_OK;
}

gw_status gw_decoder_create_for(gw_device *device, const gw_parameters *parameters, size_t rows,
                                size_t positions, gw_keeping keeping, gw_decoder **out,
                                gw_error *error) {
    gw_decoder *d;
    GW_TRY(GW_NEW(d, 1, error));
    *d = (gw_decoder){device, .parameters = parameters, .keeping = keeping};
    gw_status status = prepare(d, rows, positions, error);
    if (status == GW_OK)
        *out = d;
    else
        gw_decoder_destroy(d);
    return status;
}

gw_status gw_decoder_create(gw_device *device, const gw_parameters *parameters, size_t rows,
                            gw_keeping keeping, gw_decoder **out, gw_error *error) {
    return gw_decoder_create_for(device, parameters, rows, rows, keeping, out, error);
}

void gw_decoder_destroy(gw_decoder *decoder) {
    if (!decoder)
        return;
    gw_device *device = decoder->device;
    gw_error fault;
    gw_device_release(device, decoder->memory);
    if (gw_pool_release(device->pinned_memory, decoder->sorting.memory, device->stream, &fault))
        gw_device_note_fault(device, &fault);
    free(decoder->blocks);
    free(decoder);
}
