/* Which expert computes which row. The host needs the experts' sizes for their products, so it
 * waits for each block's choices, and sorts them too. */
#include <string.h>

#include "worker/model/decoder_state.h"

/* An expert's places are padded to a multiple of this, where that costs little. Its products then
 * come in few sizes, and the libraries prepare a kernel for each size. */
static uint32_t granule_for(const gw_model_shape *shape, size_t rows) {
    return rows * shape->experts_per_token >= (size_t)32 * shape->experts ? 16 : 1;
}

size_t gw_place_limit(const gw_model_shape *shape, size_t rows) {
    if (!shape->experts)
        return rows;
    return rows * shape->experts_per_token +
           (size_t)shape->experts * (granule_for(shape, rows) - 1);
}

static uint32_t *starts_at(const gw_decoder *d, uint32_t layer) {
    return d->sorting.starts + (size_t)layer * (d->parameters->shape.experts + 1);
}

gw_span gw_expert_places(const gw_decoder *d, uint32_t layer, uint32_t expert) {
    const uint32_t *starts = starts_at(d, layer);
    return (gw_span){starts[expert], starts[expert + 1] - starts[expert]};
}

static gw_routing routing_at(const gw_decoder *d, uint32_t layer) {
    gw_routing routing = d->blocks[layer].routing;
    routing.rows = d->rows;
    return routing;
}

gw_mixture gw_mixture_at(const gw_decoder *d, uint32_t layer, const void *unsorted, void *sorted,
                         const float *weights) {
    const gw_model_shape *shape = &d->parameters->shape;
    const uint32_t *places = d->blocks[layer].places;
    return (gw_mixture){.rows = d->rows,
                        .chosen = shape->experts_per_token,
                        .place_count = starts_at(d, layer)[shape->experts],
                        .width = shape->width,
                        .places = places,
                        .sources = places + (size_t)d->rows * shape->experts_per_token,
                        .weights = weights,
                        .unsorted = (void *)unsorted,
                        .sorted = sorted};
}

/* Keeps an expert's rows in their order. Returns the number of places. */
static uint32_t sort_choices(gw_decoder *d, uint32_t layer, uint32_t count) {
    const gw_model_shape *shape = &d->parameters->shape;
    gw_sorting *s = &d->sorting;
    uint32_t *starts = starts_at(d, layer), *sources = s->places + count;
    uint32_t granule = granule_for(shape, d->rows);
    memset(s->next, 0, shape->experts * sizeof *s->next);
    for (uint32_t choice = 0; choice < count; choice++)
        s->next[s->choices[choice]]++;
    starts[0] = 0;
    for (uint32_t expert = 0; expert < shape->experts; expert++) {
        s->totals[expert] = (layer > 0 ? s->totals[expert] : 0) + s->next[expert];
        starts[expert + 1] = starts[expert] + GW_ROUND_UP(s->next[expert], granule);
        s->next[expert] = starts[expert];
    }
    for (uint32_t place = 0; place < starts[shape->experts]; place++)
        sources[place] = GW_NO_CHOICE;
    for (uint32_t choice = 0; choice < count; choice++) {
        s->places[choice] = s->next[s->choices[choice]]++;
        sources[s->places[choice]] = choice;
    }
    return starts[shape->experts];
}

void gw_router_forward(gw_decoder *d, uint32_t layer) {
    gw_device *device = d->device;
    gw_routing routing = routing_at(d, layer);
    uint32_t count = routing.rows * routing.chosen;
    gw_error fault;
    gw_linear_to_floats(d, d->parameters->blocks[layer].router, d->rows, routing.chances,
                        d->blocks[layer].before_mlp.out);
    device->table->route(device, &routing);
    device->table->download(device, d->sorting.choices, routing.choices, count * sizeof(uint32_t));
    if (gw_device_finish(device, &fault) != GW_OK) {
        gw_device_note_fault(device, &fault);
        memset(d->sorting.choices, 0, count * sizeof(uint32_t)); /* they may not have come */
    }
    size_t place_count = sort_choices(d, layer, count);
    device->table->upload(device, d->blocks[layer].places, d->sorting.places,
                          (count + place_count) * sizeof(uint32_t));
}

/* Over the rows of all layers, the loss is experts * sum(mean choices * mean chance). Times the
 * rows, that is the sum of every chance times its expert's load. */
void gw_router_balance(gw_decoder *d) {
    gw_device *device = d->device;
    const gw_model_shape *shape = &d->parameters->shape;
    double scale = shape->experts / ((double)shape->layers * shape->layers * d->rows);
    for (uint32_t expert = 0; expert < shape->experts; expert++)
        d->sorting.loads[expert] = (float)((double)d->sorting.totals[expert] * scale);
    device->table->upload(device, d->loads, d->sorting.loads, shape->experts * sizeof(float));
    for (uint32_t layer = 0; layer < shape->layers && d->pass->aux_sum; layer++) {
        gw_routing routing = routing_at(d, layer);
        device->table->balance_loss(device, &routing, d->loads, d->pass->aux_sum);
    }
}

void gw_router_backward(gw_decoder *d, uint32_t layer) {
    gw_routing routing = routing_at(d, layer);
    gw_routing_gradients gradients = {
        d->d_weights, d->loads, d->pass->gradient_scale * d->pass->aux_weight, d->d_router_logits};
    d->device->table->route_backward(d->device, &routing, &gradients);
    gw_linear_backward(d, d->parameters->blocks[layer].router, gw_all_rows(d), d->d_narrow,
                       d->d_router_logits, d->blocks[layer].before_mlp.out);
}
