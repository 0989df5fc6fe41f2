#include "worker/model/generator.h"

#include "common/base/memory.h"
#include "worker/model/decoder_state.h"

/* A prompt goes through the model this many tokens at a time. */
#define PASS_ROWS 64U

struct gw_generator {
    gw_device *device;
    gw_decoder *decoder;
    gw_pass pass;
    void *memory;
    gw_kv_cache caches;
    uint32_t *tokens; /* [PASS_ROWS] */
    float *logits;    /* [padded vocab] */
};

/* Returns the bytes used. Only measures while the generator has no memory. */
static size_t carve(gw_generator *g, const gw_model_shape *shape) {
    gw_carver carver = {.block = g->memory};
    g->caches.values = gw_carve(
        &carver, shape->layers * gw_cache_values(shape, g->caches.positions), sizeof(float));
    g->tokens = gw_carve(&carver, PASS_ROWS, sizeof(uint32_t));
    g->logits = gw_carve(&carver, gw_padded_vocab(shape), sizeof(float));
    return carver.used_bytes;
}

static gw_status prepare(gw_generator *g, const gw_parameters *parameters, gw_error *error) {
    const gw_model_shape *shape = &parameters->shape;
    uint32_t positions = g->caches.positions;
    if (shape->family == GW_FAMILY_GPT2 && positions > shape->positions)
        return gw_fail(error, GW_INVALID, "the model has only %u positions, not %u",
                       shape->positions, positions);
    GW_TRY(
        gw_pool_allocate(g->device->memory, carve(g, shape), g->device->stream, &g->memory, error));
    carve(g, shape);
    return gw_decoder_create_for(g->device, parameters, GW_MIN(PASS_ROWS, positions), positions,
                                 GW_KEEP_INPUTS, &g->decoder, error);
}

gw_status gw_generator_create(gw_device *device, const gw_parameters *parameters,
                              const float *weights, const void *product_weights, uint32_t positions,
                              gw_generator **out, gw_error *error) {
    gw_generator *g;
    GW_TRY(GW_NEW(g, 1, error));
    *g = (gw_generator){device, .pass = {.weights = weights, .product_weights = product_weights},
                        .caches = {.positions = positions}};
    gw_status status = prepare(g, parameters, error);
    if (status == GW_OK)
        *out = g;
    else
        gw_generator_destroy(g);
    return status;
}

void gw_generator_destroy(gw_generator *generator) {
    if (!generator)
        return;
    gw_decoder_destroy(generator->decoder);
    gw_device_release(generator->device, generator->memory);
    free(generator);
}

void gw_generator_reset(gw_generator *generator) {
    generator->caches.known = 0;
}

static gw_status check_tokens(const gw_generator *g, const uint32_t *tokens, uint32_t count,
                              gw_error *error) {
    uint32_t room = g->caches.positions - g->caches.known;
    uint32_t vocab = g->decoder->parameters->shape.vocab;
    if (count == 0)
        return gw_fail(error, GW_INVALID, "there is no token to continue from");
    if (count > room)
        return gw_fail(error, GW_INVALID, "the sequence has room for %u more tokens, not %u", room,
                       count);
    for (uint32_t i = 0; i < count; i++)
        if (tokens[i] >= vocab)
            return gw_fail(error, GW_INVALID, "token %u is outside the vocabulary of %u", tokens[i],
                           vocab);
    return GW_OK;
}

gw_status gw_generator_extend(gw_generator *g, const uint32_t *tokens, uint32_t count,
                              float *logits, gw_error *error) {
    gw_device *device = g->device;
    const gw_parameters *parameters = g->decoder->parameters;
    const void *last = NULL;
    GW_TRY(check_tokens(g, tokens, count, error));
    for (uint32_t done = 0; done < count;) {
        uint32_t rows = GW_MIN(PASS_ROWS, count - done);
        device->table->upload(device, g->tokens, tokens + done, rows * sizeof *tokens);
        g->pass.tokens = (gw_tokens){g->tokens, 1, rows};
        last = gw_row_of(g->decoder, gw_decoder_run_blocks(g->decoder, &g->pass, &g->caches),
                         rows - 1, parameters->shape.width);
        g->caches.known += rows;
        done += rows;
    }
    gw_linear_to_floats(g->decoder, parameters->head, 1, g->logits, last);
    device->table->download(device, logits, g->logits, parameters->shape.vocab * sizeof(float));
    return gw_device_finish(device, error);
}
