#include "worker/backend/cpu/kernels.h"

#include "common/simd/vector.h"
#include "worker/backend/fingerprint.h"
#include "worker/backend/optimizer.h"

/* Runs the statement for each vector of `count` values. `at` is where it begins and `lanes` how
 * many of its values exist, which is a constant for all but the last. */
#define EACH_VECTOR(count, ...)                                                                    \
    do {                                                                                           \
        size_t at = 0;                                                                             \
        for (const size_t lanes = GW_LANES; at + lanes <= (count); at += lanes) {                  \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        const size_t lanes = (count) % GW_LANES;                                                   \
        if (lanes > 0) {                                                                           \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Missing lanes read as 0. */
GW_INLINE gw_floats get(const void *values, size_t at, size_t lanes, bool half) {
    const uint8_t *from = (const uint8_t *)values + at * (half ? 2 : 4);
    if (lanes == GW_LANES)
        return half ? gw_load_bf16(from) : gw_load(from);
    return gw_load_first(from, lanes, half);
}

GW_INLINE void put(void *values, size_t at, size_t lanes, bool half, gw_floats vector) {
    uint8_t *to = (uint8_t *)values + at * (half ? 2 : 4);
    if (lanes < GW_LANES)
        gw_store_first(to, vector, lanes, half);
    else if (half)
        gw_store_bf16(to, vector);
    else
        gw_store(to, vector);
}

/* For use within EACH_VECTOR: activations, and then floats. */
#define GET(values, offset) get(values, (offset) + at, lanes, half)
#define PUT(values, offset, vector) put(values, (offset) + at, lanes, half, vector)
#define GET_FLOATS(values) get(values, at, lanes, false)
#define PUT_FLOATS(values, vector) put(values, at, lanes, false, vector)
#define ADD_FLOATS(values, vector) PUT_FLOATS(values, GET_FLOATS(values) + (vector))
#define EXISTING(vector, otherwise)                                                                \
    (lanes == GW_LANES                                                                             \
         ? (vector)                                                                                \
         : gw_choose(gw_lane_numbers() < (int32_t)lanes, vector, gw_splat(otherwise)))

/* e^x = 2^n * e^r, with |r| at most ln(2) / 2 and e^r from its series. Results that would come
 * near the denormals, which are slow on some processors, are 0. A NaN stays one. */
GW_INLINE gw_floats exponential(gw_floats x) {
    const float rounder = 0x1.8p23F, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
    gw_floats bounded = gw_min(gw_splat(80), gw_max(gw_splat(-64), x));
    gw_floats shifted = gw_multiply_add(bounded, gw_splat((float)M_LOG2E), gw_splat(rounder));
    gw_floats n = shifted - rounder;
    gw_floats r = gw_multiply_add(n, gw_splat(-ln2_high), bounded);
    r = gw_multiply_add(n, gw_splat(-ln2_low), r);
    static const float terms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    gw_floats series = gw_splat(1.0F / 720);
    for (int i = 0; i < 6; i++)
        series = gw_multiply_add(series, r, gw_splat(terms[i]));
    gw_floats power = (gw_floats)(((gw_words)shifted + 127) << 23);
    return gw_choose(x < -64, gw_splat(0), series * power);
}

static void widen(float *out, const void *in, const float *bias, size_t count, bool half) {
    EACH_VECTOR(count, PUT_FLOATS(out, bias ? GET(in, 0) + GET_FLOATS(bias) : GET(in, 0)));
}

static void narrow(void *out, const float *in, size_t count, bool half) {
    EACH_VECTOR(count, PUT(out, 0, GET_FLOATS(in)));
}

static void add(float *sum, const float *term, size_t count) {
    EACH_VECTOR(count, ADD_FLOATS(sum, GET_FLOATS(term)));
}

GW_INLINE gw_floats dropout_factors(const gw_dropout *d, uint64_t mask, uint32_t row,
                                    size_t first_column) {
    gw_words bits = (gw_words)gw_lane_numbers() + (uint32_t)first_column;
    GW_DROPOUT_DRAW(bits, mask, row);
    return gw_choose(bits >= d->threshold, gw_splat(d->scale), gw_splat(0));
}

static void drop(const gw_drop *shared, size_t row, float *sums, bool half) {
    const gw_drop d = *shared;
    uint64_t mask = gw_dropout_mask(&d.dropout, (uint32_t)row / d.context, 0);
    uint32_t position = (uint32_t)row % d.context;
    EACH_VECTOR(d.width, {
        gw_floats value = GET(d.values, row * d.width);
        if (d.bias && !d.backward)
            value += GET_FLOATS(d.bias);
        value *= dropout_factors(&d.dropout, mask, position, at);
        PUT(d.values, row * d.width, value);
        if (sums)
            ADD_FLOATS(sums, value);
    });
}

static void norm(const gw_norm *shared, size_t row, bool half) {
    const gw_norm n = *shared; /* a copy, which the compiler knows that no store can change */
    size_t start = row * n.width;
    float *x = n.x + start;
    gw_floats sum = {0}, squares = {0};
    EACH_VECTOR(n.width, {
        gw_floats value = GET_FLOATS(n.residual + start);
        if (n.branch) {
            gw_floats branch = GET(n.branch, start);
            value += n.branch_bias ? branch + GET_FLOATS(n.branch_bias) : branch;
            PUT_FLOATS(x, value);
        }
        sum += value;
    });
    float mean = n.is_rms ? 0 : gw_sum_lanes(sum) / (float)n.width;
    EACH_VECTOR(n.width, {
        gw_floats centred = EXISTING(GET_FLOATS(x) - mean, 0);
        squares = gw_multiply_add(centred, centred, squares);
    });
    float inverse = 1 / sqrtf(gw_sum_lanes(squares) / (float)n.width + n.epsilon);
    EACH_VECTOR(n.width, PUT(n.out, start,
                             gw_multiply_add((GET_FLOATS(x) - mean) * inverse, GET_FLOATS(n.gain),
                                             n.is_rms ? gw_splat(0) : GET_FLOATS(n.bias))));
    n.moments[2 * row] = mean;
    n.moments[2 * row + 1] = inverse;
}

static void norm_backward(const gw_norm *shared, const gw_norm_gradients *gradients, size_t row,
                          float *sums, bool half) {
    const gw_norm n = *shared;
    const gw_norm_gradients g = *gradients;
    size_t width = n.width, start = row * width;
    float mean = n.moments[2 * row], inverse = n.moments[2 * row + 1];
    gw_floats sum = {0}, dot = {0};
    EACH_VECTOR(width, {
        gw_floats d_out = GET(g.d_out, start), unit = (GET_FLOATS(n.x + start) - mean) * inverse;
        gw_floats d_unit = d_out * GET_FLOATS(n.gain);
        sum += d_unit;
        dot = gw_multiply_add(d_unit, unit, dot);
        ADD_FLOATS(sums, d_out * unit);
        ADD_FLOATS(sums + width, d_out);
    });
    float mean_sum = n.is_rms ? 0 : gw_sum_lanes(sum) / (float)width;
    float mean_dot = gw_sum_lanes(dot) / (float)width;
    EACH_VECTOR(width, {
        gw_floats unit = (GET_FLOATS(n.x + start) - mean) * inverse;
        gw_floats d_x =
            (GET(g.d_out, start) * GET_FLOATS(n.gain) - mean_sum - unit * mean_dot) * inverse;
        if (g.accumulate)
            d_x += GET_FLOATS(g.d_x + start);
        PUT_FLOATS(g.d_x + start, d_x);
        if (g.d_branch)
            PUT(g.d_branch, start, d_x);
        ADD_FLOATS(sums + 2 * width, d_x);
    });
}

GW_INLINE gw_floats gelu_gate(gw_floats x) {
    return 1 / (1 + exponential(x * gw_multiply_add(x * x, gw_splat(-GW_GELU_CUBIC),
                                                    gw_splat(-GW_GELU_LINEAR))));
}

static void gelu(const gw_gelu *shared, size_t row, bool half) {
    const gw_gelu g = *shared;
    EACH_VECTOR(g.width, {
        gw_floats x = GET(g.in, row * g.width) + GET_FLOATS(g.bias);
        PUT(g.out, row * g.width, x * gelu_gate(x));
    });
}

static void gelu_backward(const gw_gelu *shared, void *d_out, size_t row, float *sums, bool half) {
    const gw_gelu g = *shared;
    EACH_VECTOR(g.width, {
        gw_floats x = GET(g.in, row * g.width) + GET_FLOATS(g.bias), gate = gelu_gate(x);
        gw_floats slope =
            gw_multiply_add(x * x, gw_splat(3 * GW_GELU_CUBIC), gw_splat(GW_GELU_LINEAR));
        gw_floats d_in =
            GET(d_out, row * g.width) * gw_multiply_add(x * slope, gate * (1 - gate), gate);
        PUT(d_out, row * g.width, d_in);
        ADD_FLOATS(sums, d_in);
    });
}

static void swiglu(const gw_swiglu *shared, size_t row, bool half) {
    const gw_swiglu s = *shared;
    size_t start = row * s.width;
    EACH_VECTOR(s.width, {
        gw_floats gate = GET(s.in, 2 * start), up = GET(s.in, 2 * start + s.width);
        PUT(s.out, start, gate / (1 + exponential(-gate)) * up);
    });
}

static void swiglu_backward(const gw_swiglu *shared, const void *d_out, size_t row, bool half) {
    const gw_swiglu s = *shared;
    size_t start = row * s.width;
    EACH_VECTOR(s.width, {
        gw_floats gate = GET(s.in, 2 * start), up = GET(s.in, 2 * start + s.width);
        gw_floats sigmoid = 1 / (1 + exponential(-gate)), d = GET(d_out, start) * sigmoid;
        PUT(s.in, 2 * start, d * up * gw_multiply_add(gate, 1 - sigmoid, gw_splat(1)));
        PUT(s.in, 2 * start + s.width, d * gate);
    });
}

GW_INLINE float inverse_rms(const void *values, size_t start, size_t count, float epsilon,
                            bool half) {
    gw_floats squares = {0};
    EACH_VECTOR(count, squares = gw_multiply_add(GET(values, start), GET(values, start), squares));
    return 1 / sqrtf(gw_sum_lanes(squares) / (float)count + epsilon);
}

static void norm_heads(const gw_attention *shared, const gw_head_norm *n, size_t row, bool half) {
    const gw_attention a = *shared;
    size_t width = a.head_width, heads = a.heads + a.kv_heads;
    for (size_t head = 0; head < heads; head++) {
        size_t start = row * gw_qkv_width(&a) + head * width, kept = (row * heads + head) * width;
        const float *gain = n->gains[head >= a.heads];
        float inverse = inverse_rms(a.qkv, start, width, n->epsilon, half);
        EACH_VECTOR(width, {
            gw_floats x = GET(a.qkv, start);
            PUT(n->inputs, kept, x);
            PUT(a.qkv, start, x * inverse * GET_FLOATS(gain));
        });
    }
}

static void norm_heads_backward(const gw_attention *shared, const gw_head_norm *n, size_t row,
                                float *sums, bool half) {
    const gw_attention d = *shared;
    size_t width = d.head_width, heads = d.heads + d.kv_heads;
    for (size_t head = 0; head < heads; head++) {
        size_t start = row * gw_qkv_width(&d) + head * width, kept = (row * heads + head) * width;
        const float *gain = n->gains[head >= d.heads];
        float *d_gain = sums + (head >= d.heads) * width;
        float inverse = inverse_rms(n->inputs, kept, width, n->epsilon, half);
        gw_floats dot = {0};
        EACH_VECTOR(width, {
            gw_floats term = GET(d.qkv, start) * GET(n->inputs, kept) * inverse;
            ADD_FLOATS(d_gain, term);
            dot = gw_multiply_add(term, GET_FLOATS(gain), dot);
        });
        float pull = gw_sum_lanes(dot) / (float)width * inverse;
        EACH_VECTOR(
            width,
            PUT(d.qkv, start,
                (GET(d.qkv, start) * GET_FLOATS(gain) - GET(n->inputs, kept) * pull) * inverse));
    }
}

static void rotate(const gw_attention *shared, const gw_rotation *rotation, size_t row, float *sums,
                   bool half) {
    const gw_attention a = *shared;
    size_t pairs = a.head_width / 2, start = row * gw_qkv_width(&a), column = 0;
    const float *cosines = rotation->table + row % a.context * a.head_width;
    const float *bias = rotation->backward ? NULL : rotation->bias;
    float way = rotation->backward ? -1 : 1;
    for (size_t head = 0; head < a.heads + a.kv_heads; head++, column += a.head_width) {
        EACH_VECTOR(pairs, {
            gw_floats x = GET(a.qkv, start + column), y = GET(a.qkv, start + column + pairs);
            gw_floats cosine = GET_FLOATS(cosines), sine = GET_FLOATS(cosines + pairs) * way;
            if (bias) {
                x += GET_FLOATS(bias + column);
                y += GET_FLOATS(bias + column + pairs);
            }
            PUT(a.qkv, start + column, x * cosine - y * sine);
            PUT(a.qkv, start + column + pairs, y * cosine + x * sine);
        });
    }
    if (bias) /* of the values, which do not turn */
        EACH_VECTOR(
            (size_t)a.kv_heads * a.head_width,
            PUT(a.qkv, start + column, GET(a.qkv, start + column) + GET_FLOATS(bias + column)));
    if (sums)
        EACH_VECTOR(gw_qkv_width(&a), ADD_FLOATS(sums, GET(a.qkv, start)));
}

static void dispatch(const gw_mixture *shared, float *d_weights, size_t place, bool half) {
    const gw_mixture m = *shared;
    uint32_t choice = m.sources[place];
    size_t to = place * m.width, from = (size_t)(choice / m.chosen) * m.width;
    if (choice == GW_NO_CHOICE) {
        EACH_VECTOR(m.width, PUT(m.sorted, to, gw_splat(0)));
        return;
    }
    float weight = m.weights ? m.weights[choice] : 1;
    gw_floats dots = {0};
    EACH_VECTOR(m.width, {
        gw_floats value = GET(m.unsorted, from);
        if (d_weights)
            dots = gw_multiply_add(value, GET(m.sorted, to), dots);
        PUT(m.sorted, to, value * weight);
    });
    if (d_weights)
        d_weights[choice] = gw_sum_lanes(dots);
}

static void combine(const gw_mixture *shared, bool accumulate, size_t row, bool half) {
    const gw_mixture m = *shared;
    EACH_VECTOR(m.width, {
        gw_floats sum = accumulate ? GET(m.unsorted, row * m.width) : gw_splat(0);
        for (size_t choice = row * m.chosen; choice < (row + 1) * m.chosen; choice++)
            sum = gw_multiply_add(GET(m.sorted, (size_t)m.places[choice] * m.width),
                                  gw_splat(m.weights ? m.weights[choice] : 1), sum);
        PUT(m.unsorted, row * m.width, sum);
    });
}

GW_INLINE float largest(const void *values, size_t start, size_t count, bool half) {
    gw_floats top = gw_splat(-INFINITY);
    EACH_VECTOR(count, top = gw_max(top, EXISTING(GET(values, start), -INFINITY)));
    return gw_max_lane(top);
}

static float cross_entropy(const gw_cross_entropy *shared, size_t row, uint32_t target, bool half) {
    const gw_cross_entropy c = *shared;
    size_t start = row * c.padded_vocab, value_bytes = half ? 2 : 4;
    float top = largest(c.logits, start, c.vocab, half);
    gw_floats sums = {0};
    EACH_VECTOR(c.vocab, sums += EXISTING(exponential(GET(c.logits, start) - top), 0));
    float sum = gw_sum_lanes(sums),
          loss = logf(sum) + (top - get(c.logits, start + target, 1, half)[0]);
    if (c.gradient_scale == 0)
        return loss;
    float inverse = 1 / sum;
    EACH_VECTOR(c.vocab, {
        gw_floats wanted =
            gw_choose(gw_lane_numbers() == (int32_t)target - (int32_t)at, gw_splat(1), gw_splat(0));
        PUT(c.logits, start,
            (exponential(GET(c.logits, start) - top) * inverse - wanted) * c.gradient_scale);
    });
    memset((uint8_t *)c.logits + (start + c.vocab) * value_bytes, 0,
           (c.padded_vocab - c.vocab) * value_bytes);
    return loss;
}

static void softmax(float *scores, size_t visible, size_t count, float scale) {
    float top = largest(scores, 0, visible, false);
    gw_floats sums = {0};
    EACH_VECTOR(visible, {
        gw_floats weight = EXISTING(exponential((GET_FLOATS(scores) - top) * scale), 0);
        sums += weight;
        PUT_FLOATS(scores, weight);
    });
    float inverse = 1 / gw_sum_lanes(sums);
    EACH_VECTOR(visible, PUT_FLOATS(scores, GET_FLOATS(scores) * inverse));
    memset(scores + visible, 0, (count - visible) * sizeof(float));
}

static void softmax_backward(float *d_weights, const float *weights, size_t count, float scale) {
    gw_floats dots = {0};
    EACH_VECTOR(count, dots = gw_multiply_add(GET_FLOATS(d_weights), GET_FLOATS(weights), dots));
    float dot = gw_sum_lanes(dots);
    EACH_VECTOR(count,
                PUT_FLOATS(d_weights, (GET_FLOATS(d_weights) - dot) * GET_FLOATS(weights) * scale));
}

static void drop_weights(float *weights, size_t count, const gw_dropout *shared, uint64_t mask,
                         uint32_t query, uint32_t first_key) {
    const gw_dropout d = *shared;
    EACH_VECTOR(count, PUT_FLOATS(weights, GET_FLOATS(weights) *
                                               dropout_factors(&d, mask, query, first_key + at)));
}

static double square_sum(const float *tile, size_t count) {
    double lanes[GW_NORM_LANES] = {0};
    for (size_t at = 0; at < count; at += GW_NORM_LANES)
        for (size_t lane = 0; lane < GW_NORM_LANES; lane++)
            lanes[lane] += (double)tile[at + lane] * tile[at + lane];
    return gw_fold_lanes(lanes);
}

static void adamw(const gw_adamw *shared, size_t first, size_t count, float clip_factor) {
    const gw_adamw step = *shared;
    for (size_t at = first; at < first + count; at += GW_LANES) {
        gw_floats weight = gw_load(step.weights + at), mean = gw_load(step.first_moments + at);
        gw_floats square = gw_load(step.second_moments + at);
        gw_floats gradient = gw_load(step.gradients + at) * clip_factor;
        GW_ADAMW_UPDATE(weight, mean, square, gradient, step.scalars, gw_sqrt);
        gw_store(step.weights + at, weight);
        gw_store(step.first_moments + at, mean);
        gw_store(step.second_moments + at, square);
        if (step.bf16_weights)
            gw_store_bf16(step.bf16_weights + at, weight);
    }
}

static void blend(const gw_blend *shared, size_t first, size_t count, float x_factor) {
    const gw_blend terms = *shared;
    EACH_VECTOR(count, {
        gw_floats sum = get(terms.x, first + at, lanes, false) * x_factor;
        if (terms.y)
            sum += get(terms.y, first + at, lanes, false) * terms.b;
        put(terms.out, first + at, lanes, false, sum);
        if (terms.bf16_out)
            put(terms.bf16_out, first + at, lanes, true, sum);
    });
}

enum {
    ORDERED_DEPTH = 128,
    ORDERED_VECTORS = GW_ORDERED_COLUMNS / GW_LANES,
    ORDERED_ROWS = 8 / ORDERED_VECTORS /* so that eight sums are under way */
};

/* A stretch of the inner dimension, for some columns of `b`. */
typedef struct panel {
    size_t column, columns, first, depth;
    float values[ORDERED_DEPTH][GW_ORDERED_COLUMNS];
} panel;

/* Rows beyond the last repeat it, and are not stored. */
GW_INLINE void add_ordered_rows(const gw_matmul *p, const panel *b, size_t row) {
    float tile[ORDERED_ROWS][GW_ORDERED_COLUMNS] = {0}, *c = (float *)p->c + row * p->n + b->column;
    size_t rows = GW_MIN(ORDERED_ROWS, p->m - row), stride = p->a_transposed ? p->m : 1;
    const float *a[ORDERED_ROWS];
    for (size_t i = 0; i < ORDERED_ROWS; i++) {
        a[i] = (const float *)p->a + (row + GW_MIN(i, rows - 1)) * (p->a_transposed ? 1 : p->k) +
               b->first * stride;
        if (i < rows && b->first > 0)
            memcpy(tile[i], c + i * p->n, b->columns * sizeof(float));
    }
    gw_floats sums[ORDERED_ROWS * ORDERED_VECTORS];
    memcpy(sums, tile, sizeof sums);
    for (size_t k = 0; k < b->depth; k++) {
        _Pragma("GCC unroll 8") for (size_t i = 0; i < GW_COUNT(sums); i++) sums[i] +=
            gw_load(&b->values[k][i % ORDERED_VECTORS * GW_LANES]) *
            a[i / ORDERED_VECTORS][k * stride];
    }
    memcpy(tile, sums, sizeof sums);
    for (size_t i = 0; i < rows; i++)
        memcpy(c + i * p->n, tile[i], b->columns * sizeof(float));
}

static void ordered_columns(const gw_matmul *p, size_t first_column) {
    panel b = {first_column, GW_MIN(GW_ORDERED_COLUMNS, p->n - first_column)};
    size_t down = p->b_transposed ? 1 : p->n, across = p->b_transposed ? p->k : 1;
    for (; b.first < p->k; b.first += ORDERED_DEPTH) {
        b.depth = GW_MIN(ORDERED_DEPTH, p->k - b.first);
        for (size_t k = 0; k < b.depth; k++)
            for (size_t j = 0; j < b.columns; j++)
                b.values[k][j] =
                    ((const float *)p->b)[(b.first + k) * down + (b.column + j) * across];
        for (size_t row = 0; row < p->m; row += ORDERED_ROWS)
            add_ordered_rows(p, &b, row);
    }
}

static uint64_t fingerprint(const uint8_t *words, size_t count, uint32_t first_index) {
    uint64_t sum = 0;
    uint32_t index = first_index;
    for (size_t at = 0; at < count; at++, index++) {
        uint32_t word;
        memcpy(&word, words + at * sizeof word, sizeof word);
        sum += gw_fingerprint_term(word, index);
    }
    return sum;
}

const gw_cpu_kernels GW_ISA_NAME(gw_cpu_kernels) = {
    .widen = widen,
    .narrow = narrow,
    .add = add,
    .drop = drop,
    .norm = norm,
    .norm_backward = norm_backward,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .swiglu = swiglu,
    .swiglu_backward = swiglu_backward,
    .norm_heads = norm_heads,
    .norm_heads_backward = norm_heads_backward,
    .rotate = rotate,
    .dispatch = dispatch,
    .combine = combine,
    .cross_entropy = cross_entropy,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
    .drop_weights = drop_weights,
    .square_sum = square_sum,
    .adamw = adamw,
    .blend = blend,
    .ordered_columns = ordered_columns,
    .fingerprint = fingerprint,
};
