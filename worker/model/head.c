/* The model's head and its loss. The logits exist for one span of rows at a time, since with a
 * large vocabulary they would otherwise take more memory than several blocks. */
#include "worker/model/decoder_state.h"

#define MOST_LOGITS ((size_t)1 << 30)
#define ROW_ALIGNMENT 256U /* matrix products are fastest with whole tiles */

size_t gw_logit_rows(const gw_model_shape *shape, size_t rows) {
    size_t most = MOST_LOGITS / gw_padded_vocab(shape) / ROW_ALIGNMENT * ROW_ALIGNMENT;
    return GW_MIN(rows, GW_MAX(most, ROW_ALIGNMENT));
}

void gw_head_run(gw_decoder *d, const void *in) {
    const gw_model_shape *shape = &d->parameters->shape;
    const gw_pass *whole = d->pass;
    gw_pass pass = *whole;
    uint32_t even = GW_DIVIDE_UP(d->rows, GW_DIVIDE_UP(d->rows, d->logit_rows));
    uint32_t each = GW_MIN(GW_ROUND_UP(even, ROW_ALIGNMENT), d->logit_rows);
    d->pass = &pass;
    for (uint32_t first = 0; first < d->rows; first += each, pass.accumulate = true) {
        gw_span span = {0, GW_MIN(each, d->rows - first)};
        const void *own = gw_row_of(d, in, first, shape->width);
        gw_linear_forward(d, d->parameters->head, span, d->logits, own);
        d->device->table->cross_entropy(
            d->device, &(gw_cross_entropy){pass.tokens, shape->vocab, gw_padded_vocab(shape),
                                           d->logits, pass.gradients ? pass.gradient_scale : 0,
                                           pass.loss_sum, .first_row = first, .rows = span.count});
        if (pass.gradients)
            gw_linear_backward(d, d->parameters->head, span,
                               gw_row_of(d, d->d_narrow, first, shape->width), d->logits, own);
    }
    d->pass = whole;
}
