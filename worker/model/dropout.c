/* Which mask each place of the model has. */
#include "worker/model/decoder_state.h"

gw_dropout gw_dropout_at(const gw_decoder *d, uint32_t layer, gw_dropout_site site) {
    const gw_dropout_rates *rates = &d->parameters->shape.dropout;
    double rate = site == GW_DROP_EMBEDDING ? rates->embedding
                  : site == GW_DROP_WEIGHTS ? rates->attention
                                            : rates->residual;
    if (!d->pass->gradients || rate == 0)
        return (gw_dropout){0};
    uint64_t of_layer = gw_random(gw_random(d->pass->seed, GW_RANDOM_DROPOUT), layer);
    return (gw_dropout){gw_random(of_layer, site), d->pass->first_sample, (uint32_t)(rate * 0x1p32),
                        (float)(1 / (1 - rate))};
}

void gw_drop_at(const gw_decoder *d, uint32_t layer, gw_dropout_site site, gw_drop drop) {
    drop.dropout = gw_dropout_at(d, layer, site);
    drop.sequences = d->pass->tokens.sequences;
    drop.context = d->pass->tokens.context;
    drop.width = d->parameters->shape.width;
    if (drop.dropout.threshold)
        d->device->table->drop(d->device, &drop);
}
