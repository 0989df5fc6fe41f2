/* Every operation as its definition reads, in double precision, sharing no code with a backend. */
#include <complex.h>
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

/* For what may be absent. */
static double value_or(const float *values, size_t i, double otherwise) {
    return values ? values[i] : otherwise;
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
                   (float)value_or(e->position_table, at % (e->tokens.context * width), 0);
}

static void embed_backward(gw_device *device, const gw_embedding *d) {
    for (size_t at = 0, width = d->width; at < gw_token_rows(d->tokens) * width; at++) {
        size_t token = token_at(d->tokens, at / width, 0);
        if (!d->pad.exists || token != d->pad.token)
            add(&d->token_table[token * width + at % width], d->x[at]);
        if (d->position_table)
            add(&d->position_table[at % (d->tokens.context * width)], d->x[at]);
    }
}

static uint64_t split_mix(uint64_t key, uint64_t counter) {
    uint64_t z = key + 11400714819323198485U * (counter + 1);
    z = (z ^ z / (1U << 30)) * 13787848793156543929U;
    z = (z ^ z / (1U << 27)) * 10723151780598845931U;
    return z ^ z / (1U << 31);
}

static double dropout_factor(const gw_dropout *d, size_t sequence, size_t head, size_t row,
                             size_t column) {
    const uint64_t wrap = 1ULL << 32;
    if (d->threshold == 0)
        return 1;
    uint64_t mask = split_mix(split_mix(d->key, d->first_sample + sequence), head);
    uint64_t x = (mask + row * 2246822507U + column * 2654435761U) % wrap;
    x = ((x ^ x / 65536) * 2146121005U + mask / wrap) % wrap;
    return (x ^ x / 32768) * 2221713035U % wrap < d->threshold ? 0 : d->scale;
}

static void drop(gw_device *device, const gw_drop *d) {
    gw_device of_values = {.precision = d->is_float ? GW_FP32 : device->precision};
    for (size_t at = 0, width = d->width; at < (size_t)d->sequences * d->context * width; at++) {
        size_t row = at / width, column = at % width;
        double value =
            get(&of_values, d->values, at) + (d->backward ? 0 : value_or(d->bias, column, 0));
        value *= dropout_factor(&d->dropout, row / d->context, 0, row % d->context, column);
        put(&of_values, d->values, at, value);
        if (d->backward && d->bias)
            add(&d->bias[column], value);
    }
}

static void norm(gw_device *device, const gw_norm *n) {
    for (size_t row = 0; row < n->rows; row++) {
        size_t start = row * n->width;
        double mean = 0, variance = 0;
        for (size_t i = 0; i < n->width && n->branch; i++)
            n->x[start + i] = (float)(n->residual[start + i] + get(device, n->branch, start + i) +
                                      value_or(n->branch_bias, i, 0));
        for (size_t i = 0; i < n->width && !n->is_rms; i++)
            mean += (double)n->x[start + i] / n->width;
        for (size_t i = 0; i < n->width; i++)
            variance += pow(n->x[start + i] - mean, 2) / n->width;
        double inverse = 1 / sqrt(variance + n->epsilon);
        for (size_t i = 0; i < n->width; i++)
            put(device, n->out, start + i,
                (n->x[start + i] - mean) * inverse * n->gain[i] + value_or(n->bias, i, 0));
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
            d_mean -= n->is_rms ? 0 : d_unit * inverse;
            d_variance -= d_unit * (n->x[start + i] - mean) * pow(inverse, 3) / 2;
        }
        for (size_t i = 0; i < n->width; i++) {
            double d_out = get(device, d->d_out, start + i), centred = n->x[start + i] - mean;
            double d_x = d_out * n->gain[i] * inverse +
                         (d_mean + 2 * centred * d_variance) / n->width +
                         (d->accumulate ? d->d_x[start + i] : 0);
            d->d_x[start + i] = (float)d_x;
            add(&d->d_gain[i], d_out * centred * inverse);
            if (d->d_bias)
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

static double silu_of(double x) {
    return x / 2 * (1 + tanh(x / 2));
}

static void swiglu(gw_device *device, const gw_swiglu *s) {
    for (size_t at = 0, width = s->width; at < s->rows * width; at++) {
        size_t gate = at / width * 2 * width + at % width;
        put(device, s->out, at,
            silu_of(get(device, s->in, gate)) * get(device, s->in, gate + width));
    }
}

static void swiglu_backward(gw_device *device, const gw_swiglu *s, const void *d_out) {
    for (size_t at = 0, width = s->width; at < s->rows * width; at++) {
        size_t gate = at / width * 2 * width + at % width;
        double x = get(device, s->in, gate), up = get(device, s->in, gate + width);
        double d = get(device, d_out, at);
        put(device, s->in, gate, d * up * (silu_of(x + 1e-5) - silu_of(x - 1e-5)) / 2e-5);
        put(device, s->in, gate + width, d * silu_of(x));
    }
}

static size_t qkv_width(const gw_attention *a) {
    return ((size_t)a->heads + a->kv_heads + a->kv_heads) * a->head_width;
}

static double mean_square(gw_device *device, const void *values, size_t start, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += pow(get(device, values, start + i), 2);
    return sum / (double)count;
}

static void norm_heads(gw_device *device, const gw_attention *a, const gw_head_norm *n) {
    size_t width = a->head_width, heads = a->heads + a->kv_heads;
    for (size_t each = 0; each < (size_t)a->sequences * a->context * heads; each++) {
        size_t start = each / heads * qkv_width(a) + each % heads * width;
        double rms = sqrt(mean_square(device, a->qkv, start, width) + n->epsilon);
        for (size_t i = 0; i < width; i++) {
            double x = get(device, a->qkv, start + i);
            put(device, n->inputs, each * width + i, x);
            put(device, a->qkv, start + i, x / rms * n->gains[each % heads >= a->heads][i]);
        }
    }
}

static void norm_heads_backward(gw_device *device, const gw_attention *d, const gw_head_norm *n,
                                float *const *d_gains) {
    size_t width = d->head_width, heads = d->heads + d->kv_heads;
    for (size_t each = 0; each < (size_t)d->sequences * d->context * heads; each++) {
        size_t start = each / heads * qkv_width(d) + each % heads * width;
        bool is_key = each % heads >= d->heads;
        double rms = sqrt(mean_square(device, n->inputs, each * width, width) + n->epsilon);
        double d_rms = 0;
        for (size_t i = 0; i < width; i++)
            d_rms -= get(device, d->qkv, start + i) * n->gains[is_key][i] *
                     get(device, n->inputs, each * width + i) / (rms * rms);
        for (size_t i = 0; i < width; i++) {
            double x = get(device, n->inputs, each * width + i);
            double d_out = get(device, d->qkv, start + i);
            add(&d_gains[is_key][i], d_out * x / rms);
            put(device, d->qkv, start + i,
                d_out * n->gains[is_key][i] / rms + d_rms * x / rms / d->head_width);
        }
    }
}

static void rotate(gw_device *device, const gw_attention *a, const gw_rotation *r) {
    size_t pairs = a->head_width / 2, width = qkv_width(a);
    for (size_t row = 0; row < (size_t)a->sequences * a->context; row++) {
        for (size_t i = 0, at = row * width; i < width && r->bias && !r->backward; i++, at++)
            put(device, a->qkv, at, get(device, a->qkv, at) + r->bias[i]);
        for (size_t i = 0; i < (a->heads + a->kv_heads) * pairs; i++) {
            const float *angle = r->table + row % a->context * a->head_width + i % pairs;
            size_t x = row * qkv_width(a) + i / pairs * a->head_width + i % pairs, y = x + pairs;
            double complex turn = angle[0] + I * (double)angle[pairs];
            double complex point = (get(device, a->qkv, x) + I * get(device, a->qkv, y)) *
                                   (r->backward ? conj(turn) : turn);
            put(device, a->qkv, x, creal(point));
            put(device, a->qkv, y, cimag(point));
        }
        for (size_t i = 0; i < width && r->bias && r->backward; i++)
            add(&r->bias[i], get(device, a->qkv, row * width + i));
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

/* One query of one head. `qkv` and `d_qkv` begin at the sequence's first row. */
static void attend(const gw_attention *a, size_t sequence, size_t position, size_t head,
                   const double *qkv, double *out, const double *d_out, double *d_qkv) {
    size_t stride = qkv_width(a), q = position * stride + head * a->head_width;
    size_t keys = (a->heads + head * a->kv_heads / a->heads) * a->head_width;
    size_t values = keys + (size_t)a->kv_heads * a->head_width;
    double *weights = zeros(position + 1), scale = 1 / sqrt(a->head_width);
    for (size_t key = 0; key <= position; key++)
        for (size_t i = 0; i < a->head_width; i++)
            weights[key] += qkv[q + i] * qkv[key * stride + keys + i] * scale;
    for (size_t key = 0; a->window && key + a->window <= position; key++)
        weights[key] = -INFINITY;
    softmax(weights, position + 1);
    for (size_t key = 0; key <= position; key++) {
        double kept = dropout_factor(&a->dropout, sequence, head, position, key);
        for (size_t i = 0; i < a->head_width; i++)
            out[i] += weights[key] * kept * qkv[key * stride + values + i];
    }
    for (size_t key = 0; key <= position && d_out; key++) {
        size_t k = key * stride + keys, v = key * stride + values;
        double d_score = 0, kept = dropout_factor(&a->dropout, sequence, head, position, key);
        for (size_t i = 0; i < a->head_width; i++)
            d_score += weights[key] * d_out[i] * (kept * qkv[v + i] - out[i]) * scale;
        for (size_t i = 0; i < a->head_width; i++) {
            d_qkv[q + i] += d_score * qkv[k + i];
            d_qkv[k + i] += d_score * qkv[q + i];
            d_qkv[v + i] += weights[key] * kept * d_out[i];
        }
    }
    free(weights);
}

static void attention_backward(gw_device *device, const gw_attention *a, const void *d_out_values,
                               void *d_qkv_values, float *d_bias) {
    size_t width = (size_t)a->heads * a->head_width, rows = (size_t)a->sequences * a->context;
    size_t stride = qkv_width(a), count = rows * width;
    double *qkv = zeros(rows * stride), *d_qkv = zeros(rows * stride), *out = zeros(count),
           *d_out = zeros(count);
    for (size_t at = 0; at < rows * stride; at++)
        qkv[at] = get(device, a->qkv, at) + value_or(a->bias, at % stride, 0);
    for (size_t at = 0; at < count && d_out_values; at++)
        d_out[at] = get(device, d_out_values, at);
    for (size_t at = 0; at < count; at += a->head_width) {
        size_t position = at / width % a->context, start = (at / width - position) * stride;
        attend(a, at / width / a->context, position, at % width / a->head_width, qkv + start,
               out + at, d_out + at, d_qkv + start);
    }
    for (size_t at = 0; at < count && !d_out_values; at++)
        put(device, a->out, at, out[at]);
    for (size_t at = 0; at < rows * stride && d_out_values; at++) {
        put(device, d_qkv_values, at, d_qkv[at]);
        if (d_bias)
            add(&d_bias[at % stride], d_qkv[at]);
    }
    free(qkv);
    free(d_qkv);
    free(out);
    free(d_out);
}

static void attention(gw_device *device, const gw_attention *a) {
    attention_backward(device, a, NULL, NULL, NULL);
}

/* Rebuilds the whole sequence's rows. */
static void cached_attention(gw_device *device, const gw_attention *a, const gw_kv_cache *cache) {
    size_t width = (size_t)a->heads * a->head_width, stride = qkv_width(a);
    size_t rows = (size_t)cache->known + a->context, first_new = cache->known * stride;
    double *qkv = zeros(rows * stride), *out = zeros(a->context * width);
    for (size_t at = first_new; at < rows * stride; at++)
        qkv[at] = get(device, a->qkv, at - first_new) + value_or(a->bias, at % stride, 0);
    for (size_t row = 0; row < rows; row++) {
        for (size_t i = 0; i < stride - width; i++) {
            float *cached = cache->values + i % a->head_width +
                            (i / a->head_width * cache->positions + row) * a->head_width;
            if (row < cache->known)
                qkv[row * stride + width + i] = *cached;
            else
                *cached = (float)qkv[row * stride + width + i];
        }
    }
    for (size_t at = 0; at < a->context * width; at += a->head_width)
        attend(a, 0, cache->known + at / width, at % width / a->head_width, qkv, out + at, NULL,
               NULL);
    for (size_t at = 0; at < a->context * width; at++)
        put(device, a->out, at, out[at]);
    free(qkv);
    free(out);
}

/* An expert's rank is the number of those that come before it. */
static void route(gw_device *device, const gw_routing *r) {
    double *chances = zeros(r->experts);
    for (size_t row = 0; row < r->rows; row++) {
        uint32_t *choices = r->choices + row * r->chosen;
        double sum = 0;
        for (size_t i = 0; i < r->experts; i++)
            chances[i] = r->chances[row * r->experts + i];
        softmax(chances, r->experts);
        for (uint32_t i = 0; i < r->experts; i++) {
            size_t rank = 0;
            for (size_t other = 0; other < r->experts; other++)
                rank += other < i ? chances[other] >= chances[i] : chances[other] > chances[i];
            if (rank < r->chosen) {
                choices[rank] = i;
                sum += chances[i];
            }
            r->chances[row * r->experts + i] = (float)chances[i];
        }
        for (size_t i = 0; i < r->chosen; i++)
            r->weights[row * r->chosen + i] = (float)(chances[choices[i]] / sum);
    }
    free(chances);
}

/* The chain rule, through the division and then the softmax. */
static void route_backward(gw_device *device, const gw_routing *r, const gw_routing_gradients *d) {
    double *d_chances = zeros(r->experts);
    for (size_t row = 0; row < r->rows; row++) {
        const float *chances = r->chances + row * r->experts;
        const float *d_weights = d->d_weights + row * r->chosen;
        const uint32_t *choices = r->choices + row * r->chosen;
        double sum = 0, dot = 0;
        for (size_t i = 0; i < r->experts; i++)
            d_chances[i] = (double)d->load_scale * d->loads[i];
        for (size_t i = 0; i < r->chosen; i++)
            sum += chances[choices[i]];
        for (size_t i = 0; i < r->chosen; i++)
            for (size_t j = 0; j < r->chosen; j++)
                d_chances[choices[j]] +=
                    d_weights[i] * ((i == j) - chances[choices[i]] / sum) / sum;
        for (size_t i = 0; i < r->experts; i++)
            dot += d_chances[i] * chances[i];
        for (size_t i = 0; i < r->experts; i++)
            put(device, d->d_logits, row * r->experts + i, chances[i] * (d_chances[i] - dot));
    }
    free(d_chances);
}

static void balance_loss(gw_device *device, const gw_routing *r, const float *loads, double *sum) {
    for (size_t at = 0; at < (size_t)r->rows * r->experts; at++)
        *sum += (double)r->chances[at] * loads[at % r->experts];
}

/* By `places` alone, where the backends go by `sources`. */
static void dispatch(gw_device *device, const gw_mixture *m, float *d_weights) {
    size_t width = m->width;
    double *sorted = zeros(m->place_count * width);
    for (size_t choice = 0; choice < (size_t)m->rows * m->chosen; choice++) {
        size_t from = choice / m->chosen * width, to = m->places[choice] * width;
        double dot = 0;
        for (size_t i = 0; i < width; i++) {
            dot += get(device, m->unsorted, from + i) * get(device, m->sorted, to + i);
            sorted[to + i] = get(device, m->unsorted, from + i) * value_or(m->weights, choice, 1);
        }
        if (d_weights)
            d_weights[choice] = (float)dot;
    }
    for (size_t at = 0; at < m->place_count * width; at++)
        put(device, m->sorted, at, sorted[at]);
    free(sorted);
}

static void combine(gw_device *device, const gw_mixture *m, bool accumulate) {
    for (size_t at = 0, width = m->width; at < m->rows * width; at++) {
        double sum = accumulate ? get(device, m->unsorted, at) : 0;
        for (size_t i = 0, choice = at / width * m->chosen; i < m->chosen; i++, choice++)
            sum += get(device, m->sorted, m->places[choice] * width + at % width) *
                   value_or(m->weights, choice, 1);
        put(device, m->unsorted, at, sum);
    }
}

static void cross_entropy(gw_device *device, const gw_cross_entropy *c) {
    double *chances = zeros(c->padded_vocab);
    for (size_t row = 0; row < c->rows; row++) {
        size_t start = row * c->padded_vocab, target = token_at(c->tokens, c->first_row + row, 1);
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

static void blend(gw_device *device, const gw_blend *b) {
    double norm = b->square_sum ? sqrt(*b->square_sum) : 1;
    double factor = b->normalises ? 1 / norm : b->square_sum ? fmin(1, b->clip / (norm + 1e-6)) : 1;
    for (size_t i = 0; i < b->count; i++) {
        b->out[i] = (float)(b->a * factor * b->x[i] + (b->y ? (double)b->b * b->y[i] : 0));
        if (b->bf16_out)
            b->bf16_out[i] = gw_bf16_from_float(b->out[i]);
    }
}

static void ordered_matmul(gw_device *device, const gw_matmul *product) {
    matmul(&(gw_device){.precision = GW_FP32}, product);
}

static void fingerprint(gw_device *device, const void *words, size_t count, size_t first_index,
                        uint64_t *sum) {
    const uint64_t wrap = 1ULL << 32;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *word = (const uint8_t *)words + 4 * i;
        uint64_t factor = (first_index + i) % wrap * 2654435761U % wrap;
        factor = (factor ^ factor / 32768) * 739982445U % wrap;
        factor = (factor ^ factor / 65536) / 2 * 2 + 1;
        for (unsigned byte = 0; byte < 4; byte++)
            *sum += word[byte] * factor << 8 * byte;
    }
}

void become_reference(gw_device *device) {
    static gw_device_table table;
    table = *device->table;
    table.matmul = matmul;
    table.embed = embed;
    table.embed_backward = embed_backward;
    table.drop = drop;
    table.norm = norm;
    table.norm_backward = norm_backward;
    table.gelu = gelu;
    table.gelu_backward = gelu_backward;
    table.attention = attention;
    table.attention_backward = attention_backward;
    table.swiglu = swiglu;
    table.swiglu_backward = swiglu_backward;
    table.norm_heads = norm_heads;
    table.norm_heads_backward = norm_heads_backward;
    table.rotate = rotate;
    table.cached_attention = cached_attention;
    table.route = route;
    table.route_backward = route_backward;
    table.balance_loss = balance_loss;
    table.dispatch = dispatch;
    table.combine = combine;
    table.cross_entropy = cross_entropy;
    table.square_sum = square_sum;
    table.adamw = adamw;
    table.round_to_bf16 = round_to_bf16;
    table.blend = blend;
    table.ordered_matmul = ordered_matmul;
    table.fingerprint = fingerprint;
    device->table = &table;
}
