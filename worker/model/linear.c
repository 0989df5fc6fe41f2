/* Linear layers, as matrix products. */
#include "worker/model/decoder_state.h"

static gw_matmul product_with(const gw_decoder *d, gw_linear linear, gw_span rows, const void *in) {
    size_t offset = d->parameters->tensors[linear.tensor].offset;
    return (gw_matmul){.m = rows.count,
                       .n = linear.out,
                       .k = linear.in,
                       .a = gw_row_of(d, in, rows.first, linear.in),
                       .b = (const uint8_t *)d->pass->product_weights +
                            offset * gw_activation_bytes(d->device),
                       .b_transposed = linear.is_transposed};
}

void gw_linear_forward(const gw_decoder *d, gw_linear linear, gw_span rows, void *out,
                       const void *in) {
    gw_matmul forward = product_with(d, linear, rows, in);
    forward.c = gw_row_of(d, out, rows.first, linear.out);
    if (rows.count > 0)
        d->device->table->matmul(d->device, &forward);
}

void gw_linear_to_floats(const gw_decoder *d, gw_linear linear, uint32_t rows, float *out,
                         const void *in) {
    gw_matmul forward = product_with(d, linear, (gw_span){0, rows}, in);
    forward.c = out;
    forward.c_is_float = true;
    d->device->table->matmul(d->device, &forward);
}

void gw_linear_backward(const gw_decoder *d, gw_linear linear, gw_span rows, void *d_in,
                        const void *d_out, const void *in) {
    float *gradient = gw_gradient(d, linear.tensor);
    if (rows.count == 0) {
        if (!d->pass->accumulate)
            d->device->table->clear(d->device, gradient,
                                    (size_t)linear.in * linear.out * sizeof(float));
        return;
    }
    gw_matmul f = product_with(d, linear, rows, in);
    d_out = gw_row_of(d, d_out, rows.first, linear.out);
    gw_matmul for_input = {f.m, f.k, f.n, d_out, f.b, .b_transposed = !f.b_transposed};
    for_input.c = gw_row_of(d, d_in, rows.first, linear.in);
    gw_matmul for_weight = f.b_transposed ? (gw_matmul){f.n, f.k, f.m, d_out, .b = f.a}
                                          : (gw_matmul){f.k, f.n, f.m, f.a, .b = d_out};
    for_weight.a_transposed = for_weight.c_is_float = true;
    for_weight.c = gradient;
    for_weight.accumulate = d->pass->accumulate;
    d->device->table->matmul(d->device, &for_input);
    d->device->table->matmul(d->device, &for_weight);
}
