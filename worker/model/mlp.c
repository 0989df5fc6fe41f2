/* A block's MLP: with GELU or SwiGLU, and one for all rows or an expert for each span of places. */
#include "worker/model/decoder_state.h"

static uint32_t mlp_count(const gw_decoder *d) {
    return GW_MAX(d->parameters->shape.experts, 1);
}

static gw_span places_of(const gw_decoder *d, uint32_t layer, uint32_t mlp) {
    return d->parameters->shape.experts ? gw_expert_places(d, layer, mlp) : gw_all_rows(d);
}

static gw_linear linear_of(gw_linear first, uint32_t mlp) {
    first.tensor += mlp * GW_EXPERT_TENSORS;
    return first;
}

static gw_gelu gelu_at(const gw_decoder *d, uint32_t layer) {
    return (gw_gelu){d->rows, d->parameters->shape.hidden_width, d->blocks[layer].hidden,
                     gw_weight(d, d->parameters->blocks[layer].up.tensor + 1),
                     d->blocks[layer].activated};
}

static gw_swiglu swiglu_at(const gw_decoder *d, uint32_t layer) {
    gw_span last = places_of(d, layer, mlp_count(d) - 1);
    return (gw_swiglu){last.first + last.count, d->parameters->shape.hidden_width,
                       d->blocks[layer].hidden, d->blocks[layer].activated};
}

static void activate(const gw_decoder *d, uint32_t layer) {
    if (d->parameters->shape.family == GW_FAMILY_GPT2) {
        gw_gelu gelu = gelu_at(d, layer);
        d->device->table->gelu(d->device, &gelu);
    } else {
        gw_swiglu swiglu = swiglu_at(d, layer);
        d->device->table->swiglu(d->device, &swiglu);
    }
}

/* From d_wide. Returns the gradient of the hidden values. */
static const void *activate_backward(const gw_decoder *d, uint32_t layer) {
    if (d->parameters->shape.family == GW_FAMILY_GPT2) {
        gw_gelu gelu = gelu_at(d, layer);
        float *d_bias = gw_gradient(d, d->parameters->blocks[layer].up.tensor + 1);
        d->device->table->gelu_backward(d->device, &gelu, d->d_wide, d_bias);
        return d->d_wide;
    }
    gw_swiglu swiglu = swiglu_at(d, layer);
    d->device->table->swiglu_backward(d->device, &swiglu, d->d_wide);
    return swiglu.in;
}

/* Without `out`, this ends with the activation. */
static void run_mlps(const gw_decoder *d, uint32_t layer, void *out, const void *in) {
    const gw_block_tensors *t = &d->parameters->blocks[layer];
    const gw_block *b = &d->blocks[layer];
    for (uint32_t mlp = 0; mlp < mlp_count(d); mlp++)
        gw_linear_forward(d, linear_of(t->up, mlp), places_of(d, layer, mlp), b->hidden, in);
    activate(d, layer);
    for (uint32_t mlp = 0; mlp < mlp_count(d) && out; mlp++)
        gw_linear_forward(d, linear_of(t->down, mlp), places_of(d, layer, mlp), out, b->activated);
}

/* `d_in` may be `d_out`. */
static void run_mlps_backward(gw_decoder *d, uint32_t layer, void *d_in, const void *d_out,
                              const void *in) {
    const gw_block_tensors *t = &d->parameters->blocks[layer];
    for (uint32_t mlp = 0; mlp < mlp_count(d); mlp++)
        gw_linear_backward(d, linear_of(t->down, mlp), places_of(d, layer, mlp), d->d_wide, d_out,
                           d->blocks[layer].activated);
    gw_announce(d, linear_of(t->down, mlp_count(d) - 1).tensor);
    const void *d_hidden = activate_backward(d, layer);
    for (uint32_t mlp = mlp_count(d); mlp-- > 0;) {
        gw_linear up = linear_of(t->up, mlp);
        gw_linear_backward(d, up, places_of(d, layer, mlp), d_in, d_hidden, in);
        gw_announce(d, up.tensor);
    }
}

/* Every block's experts read one buffer, so the backward pass fills it again. */
static const void *sort_inputs(const gw_decoder *d, uint32_t layer) {
    gw_mixture inputs = gw_mixture_at(d, layer, d->blocks[layer].before_mlp.out, d->sorted, NULL);
    d->device->table->dispatch(d->device, &inputs, NULL);
    return d->sorted;
}

void gw_mlp_forward(gw_decoder *d, uint32_t layer) {
    const gw_block *b = &d->blocks[layer];
    if (!d->parameters->shape.experts) {
        run_mlps(d, layer, d->branch, b->before_mlp.out);
        return;
    }
    gw_router_forward(d, layer);
    run_mlps(d, layer, b->results, sort_inputs(d, layer));
    gw_mixture results = gw_mixture_at(d, layer, d->branch, b->results, b->routing.weights);
    d->device->table->combine(d->device, &results, false);
}

/* The router's gradient needs the experts' results. */
void gw_mlp_recompute(gw_decoder *d, uint32_t layer) {
    const gw_block *b = &d->blocks[layer];
    if (d->parameters->shape.experts)
        run_mlps(d, layer, b->results, sort_inputs(d, layer));
    else
        run_mlps(d, layer, NULL, b->before_mlp.out);
}

void gw_mlp_backward(gw_decoder *d, uint32_t layer, const void *d_branch) {
    const gw_block *b = &d->blocks[layer];
    if (!d->parameters->shape.experts) {
        run_mlps_backward(d, layer, d->d_narrow, d_branch, b->before_mlp.out);
        return;
    }
    gw_mixture d_results = gw_mixture_at(d, layer, d_branch, b->results, b->routing.weights);
    d->device->table->dispatch(d->device, &d_results, d->d_weights);
    run_mlps_backward(d, layer, b->results, b->results, sort_inputs(d, layer));
    gw_router_backward(d, layer);
    gw_mixture d_inputs = gw_mixture_at(d, layer, d->d_narrow, b->results, NULL);
    d->device->table->combine(d->device, &d_inputs, true);
}
