/* Every operation as its definition reads, in double precision, sharing no code with a backend. */
#include <math.h>
#include <stdlib.h>

#include "common/base/floats.h"
#include "tests/backend/trial.h"

static double get(const gw_device *device, const void *values, size_t i) {
    return device->precision == GW_BF16 ? gw_bf16_to_float(((const uint16_t *)values)[i])
                                        : ((const float *)values)[i];
}

static void put(const gw_device *device, void *values, size_t i, double value) {
    if (device->precision == GW_BF16)
        ((uint16_t *)values)[i] = gw_bf16_from_float((float)value);
    else
        ((float *)values)[i] = (float)value;
}

static void add(float *sum, double term) {
    *sum = (float)(*sum + term);
}

static double *zeros(size_t count) {
    double *values = calloc(count + 1, sizeof *values);
    GW_ASSERT(values);
    return values;
}

static void matmul(gw_device *device, const gw_matmul *p) {
    for (size_t row = 0; row < p->m; row++) {
        for (size_t column = 0; column < p->n; column++) {
            size_t at = row * p->n + column;
            double sum = p->accumulate ? ((float *)p->c)[at] : 0;
            for (size_t i = 0; i < p->k; i++)
                sum += get(device, p->a, p->a_transposed ? i * p->m + row : row * p->k + i) *
                       get(device, p->b, p->b_transposed ? column * p->k + i : i * p->n + column);
            if (p->c_is_float)
                ((float *)p->c)[at] = (float)sum;
            else
                put(device, p->c, at, sum);
        }
    }
}

static uint32_t token_at(gw_tokens tokens, size_t row, size_t ahead) {
    return tokens
        .windows[row / tokens.context * (tokens.context + 1) + row % tokens.context + ahead];
}

static void embed(gw_device *device, const gw_embedding *e) {
    for (size_t at = 0, width = e->width; at < gw_token_rows(e->tokens) * width; at++)
        e->x[at] = e->token_table[token_at(e->tokens, at / width, 0) * width + at % width] +
                   e->position_table[at % (e->tokens.context * width)];
}

static void embed_backward(gw_device *device, const gw_embedding *d) {
    for (size_t at = 0, width = d->width; at < gw_token_rows(d->tokens) * width; at++) {
        add(&d->token_table[token_at(d->tokens, at / width, 0) * width + at % width], d->x[at]);
        add(&d->position_table[at % (d->tokens.context * width)], d->x[at]);
    }
}

static void norm(gw_device *device, const gw_norm *n) {
    for (size_t row = 0; row < n->rows; row++) {
        size_t start = row * n->width;
        double mean = 0, variance = 0;
        for (size_t i = 0; i < n->width && n->branch; i++)
            n->x[start + i] = (float)(n->residual[start + i] + get(device, n->branch, start + i) +
                                      n->branch_bias[i]);
        for (size_t i = 0; i < n->width; i++)
            mean += (double)n->x[start + i] / n->width;
        for (size_t i = 0; i < n->width; i++)
            variance += pow(n->x[start + i] - mean, 2) / n->width;
        double inverse = 1 / sqrt(variance + n->epsilon);
        for (size_t i = 0; i < n->width; i++)
            put(device, n->out, start + i,
                (n->x[start + i] - mean) * inverse * n->gain[i] + n->bias[i]);
        n->moments[2 * row] = (float)mean;
        n->moments[2 * row + 1] = (float)inverse;
    }
}

static void norm_backward(gw_device *device, const gw_norm *n, const gw_norm_gradients *d) {
    for (size_t row = 0; row < n->rows; row++) {
        size_t start = row * n->width;
        double mean = n->moments[2 * row], inverse = n->moments[2 * row + 1], d_mean = 0,
               d_variance = 0;
        for (size_t i = 0; i < n->width; i++) {
            double d_unit = get(device, d->d_out, start + i) * n->gain[i];
            d_mean -= d_unit * inverse;
            d_variance -= d_unit * (n->x[start + i] - mean) * pow(inverse, 3) / 2;
        }
        for (size_t i = 0; i < n->width; i++) {
            double d_out = get(device, d->d_out, start + i), centred = n->x[start + i] - mean;
            double d_x = d_out * n->gain[i] * inverse +
                         (d_mean + 2 * centred * d_variance) / n->width +
                         (d->accumulate ? d->d_x[start + i] : 0);
            d->d_x[start + i] = (float)d_x;
            add(&d->d_gain[i], d_out * centred * inverse);
            add(&d->d_bias[i], d_out);
            if (d->d_branch)
                put(device, d->d_branch, start + i, d_x);
            if (d->d_branch_bias)
                add(&d->d_branch_bias[i], d_x);
        }
    }
}

static double gelu_of(double x) {
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static void gelu(gw_device *device, const gw_gelu *g) {
    for (size_t at = 0; at < (size_t)g->rows * g->width; at++)
        put(device, g->out, at, gelu_of(get(device, g->in, at) + g->bias[at % g->width]));
}

static void gelu_backward(gw_device *device, const gw_gelu *g, void *d_out, float *d_bias) {
    for (size_t at = 0; at < (size_t)g->rows * g->width; at++) {
        double x = get(device, g->in, at) + g->bias[at % g->width];
        double d_in = get(device, d_out, at) * (gelu_of(x + 1e-5) - gelu_of(x - 1e-5)) / 2e-5;
        put(device, d_out, at, d_in);
        add(&d_bias[at % g->width], d_in);
    }
}

/* In place. */
static void softmax(double *values, size_t count) {
    double top = -INFINITY, sum = 0;
    for (size_t i = 0; i < count; i++)
        top = fmax(top, values[i]);
    for (size_t i = 0; i < count; i++)
        sum += values[i] = exp(values[i] - top);
    for (size_t i = 0; i < count; i++)
        values[i] /= sum;
}

/* One query of one head. `qkv` and `d_qkv` begin at the head's query in the sequence's first row.
 */
static void attend(const gw_attention *a, size_t position, const double *qkv, double *out,
                   const double *d_out, double *d_qkv) {
    size_t width = (size_t)a->heads * a->head_width, q = position * 3 * width;
    double *weights = zeros(position + 1), scale = 1 / sqrt(a->head_width);
    for (size_t key = 0; key <= position; key++)
        for (size_t i = 0; i < a->head_width; i++)
            weights[key] += qkv[q + i] * qkv[(3 * key + 1) * width + i] * scale;
    softmax(weights, position + 1);
    for (size_t key = 0; key <= position; key++)
        for (size_t i = 0; i < a->head_width; i++)
            out[i] += weights[key] * qkv[(3 * key + 2) * width + i];
    for (size_t key = 0; key <= position; key++) {
        size_t k = (3 * key + 1) * width, v = k + width;
        double d_score = 0;
        for (size_t i = 0; i < a->head_width; i++)
            d_score += weights[key] * d_out[i] * (qkv[v + i] - out[i]) * scale;
        for (size_t i = 0; i < a->head_width; i++) {
            d_qkv[q + i] += d_score * qkv[k + i];
            d_qkv[k + i] += d_score * qkv[q + i];
            d_qkv[v + i] += weights[key] * d_out[i];
        }
    }
    free(weights);
}

static void attention_backward(gw_device *device, const gw_attention *a, const void *d_out_values,
                               void *d_qkv_values, float *d_bias) {
    size_t width = (size_t)a->heads * a->head_width, count = width * a->sequences * a->context;
    double *qkv = zeros(3 * count), *d_qkv = zeros(3 * count), *out = zeros(count),
           *d_out = zeros(count);
    for (size_t at = 0; at < 3 * count; at++)
        qkv[at] = get(device, a->qkv, at) + a->bias[at % (3 * width)];
    for (size_t at = 0; at < count && d_out_values; at++)
        d_out[at] = get(device, d_out_values, at);
    for (size_t at = 0; at < count; at += a->head_width) {
        size_t position = at / width % a->context,
               head = (at / width - position) * 3 * width + at % width;
        attend(a, position, qkv + head, out + at, d_out + at, d_qkv + head);
    }
    for (size_t at = 0; at < count && !d_out_values; at++)
        put(device, a->out, at, out[at]);
    for (size_t at = 0; at < 3 * count && d_out_values; at++) {
        put(device, d_qkv_values, at, d_qkv[at]);
        add(&d_bias[at % (3 * width)], d_qkv[at]);
    }
    free(qkv);
    free(d_qkv);
    free(out);
    free(d_out);
}

static void attention(gw_device *device, const gw_attention *a) {
    attention_backward(device, a, NULL, NULL, NULL);
}

static void cross_entropy(gw_device *device, const gw_cross_entropy *c) {
    double *chances = zeros(c->padded_vocab);
    for (size_t row = 0; row < gw_token_rows(c->tokens); row++) {
        size_t start = row * c->padded_vocab, target = token_at(c->tokens, row, 1);
        for (size_t i = 0; i < c->vocab; i++)
            chances[i] = get(device, c->logits, start + i);
        softmax(chances, c->vocab);
        *c->loss_sum -= log(chances[target]);
        for (size_t i = 0; i < c->padded_vocab && c->gradient_scale != 0; i++)
            put(device, c->logits, start + i, (chances[i] - (i == target)) * c->gradient_scale);
    }
    free(chances);
}

static void square_sum(gw_device *device, const float *values, size_t count, double *sum) {
    *sum = 0;
    for (size_t i = 0; i < count; i++)
        *sum += pow(values[i], 2);
}

static void adamw(gw_device *device, const gw_adamw *step) {
    const struct gw_adamw_scalars *s = &step->scalars;
    double factor = s->clip > 0 ? fmin(1, s->clip / (sqrt(*step->square_sum) + 1e-6)) : 1;
    for (size_t i = 0; i < step->count; i++) {
        double gradient = step->gradients[i] * factor, beta1 = 1.0 - s->one_minus_beta1;
        double first = beta1 * step->first_moments[i] + (1 - beta1) * gradient;
        double second =
            (double)s->beta2 * step->second_moments[i] + s->one_minus_beta2 * gradient * gradient;
        step->weights[i] =
            (float)((double)step->weights[i] * s->decay -
                    s->step_size * first / (sqrt(second) / s->correction2_root + s->epsilon));
        step->first_moments[i] = (float)first;
        step->second_moments[i] = (float)second;
        if (step->bf16_weights)
            step->bf16_weights[i] = gw_bf16_from_float(step->weights[i]);
    }
}

static void round_to_bf16(gw_device *device, const float *values, size_t count, uint16_t *out) {
    for (size_t i = 0; i < count; i++)
        out[i] = gw_bf16_from_float(values[i]);
}

void become_reference(gw_device *device) {
    static gw_device_table table;
    table = *device->table;
    table.matmul = matmul;
    table.embed = embed;
    table.embed_backward = embed_backward;
    table.norm = norm;
    table.norm_backward = norm_backward;
    table.gelu = gelu;
    table.gelu_backward = gelu_backward;
    table.attention = attention;
    table.attention_backward = attention_backward;
    table.cross_entropy = cross_entropy;
    table.square_sum = square_sum;
    table.adamw = adamw;
    table.round_to_bf16 = round_to_bf16;
    device->table = &table;
}
