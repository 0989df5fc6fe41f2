#include "worker/model/muon.h"

#include <math.h>

/* Each iteration makes x into LINEAR * x + (CUBIC * g + QUINTIC * g * g) * x, where g = x * x'. */
#define ITERATIONS 5
#define LINEAR 3.4445F
#define CUBIC (-4.7750F)
#define QUINTIC 2.0315F

/* Times the square root of the larger side, so that optimizer.lr suits AdamW's tensors too. */
#define RATE_FACTOR 0.4

/* `halves` is its copy for products in bf16, or NULL. */
typedef struct matrix {
    float *values;
    uint16_t *halves;
} matrix;

typedef struct scratch {
    matrix x, gram, polynomial;
    float *product;
    double *square_sum;
} scratch;

static matrix carve_matrix(gw_carver *carver, size_t count, bool has_halves) {
    matrix carved = {gw_carve(carver, count, sizeof(float))};
    carved.halves = has_halves ? gw_carve(carver, count, sizeof(uint16_t)) : NULL;
    return carved;
}

static scratch carve(gw_carver *carver, const gw_parameter *tensor, bool has_halves) {
    size_t side = GW_MIN(tensor->shape[0], tensor->shape[1]);
    scratch carved = {
        carve_matrix(carver, GW_ROUND_UP(tensor->count, GW_PARAMETER_ALIGNMENT), has_halves)};
    carved.gram = carve_matrix(carver, side * side, has_halves);
    carved.polynomial = carve_matrix(carver, side * side, has_halves);
    carved.product = gw_carve(carver, tensor->count, sizeof(float));
    carved.square_sum = gw_carve(carver, 1, sizeof(double));
    return carved;
}

size_t gw_muon_scratch_bytes(const gw_device *device, const gw_parameters *parameters) {
    size_t most = 0;
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        gw_carver carver = {0};
        if (gw_parameters_is_block_matrix(parameters, i))
            carve(&carver, &parameters->tensors[i], device->precision == GW_BF16);
        most = GW_MAX(most, carver.used_bytes);
    }
    return most;
}

typedef struct work {
    gw_device *device;
    bool is_local;
    scratch memory;
} work;

static void blend(const work *w, gw_blend terms) {
    w->device->table->blend(w->device, &terms);
}

static void multiply(const work *w, gw_matmul product, matrix a, matrix b) {
    product.a = a.halves ? (void *)a.halves : a.values;
    product.b = b.halves ? (void *)b.halves : b.values;
    product.c_is_float = true;
    (w->is_local ? w->device->table->matmul : w->device->table->ordered_matmul)(w->device,
                                                                                &product);
}

/* The Gram matrix is that of the shorter side. */
static void iterate(const work *w, uint32_t rows, uint32_t columns) {
    const scratch *m = &w->memory;
    bool is_tall = rows > columns;
    uint32_t side = GW_MIN(rows, columns);
    size_t square = (size_t)side * side, count = (size_t)rows * columns;
    multiply(w,
             (gw_matmul){side, side, GW_MAX(rows, columns), .a_transposed = is_tall,
                         .b_transposed = !is_tall, .c = m->gram.values},
             m->x, m->x);
    if (m->gram.halves)
        w->device->table->round_to_bf16(w->device, m->gram.values, square, m->gram.halves);
    multiply(w, (gw_matmul){side, side, side, .c = m->polynomial.values}, m->gram, m->gram);
    blend(w, (gw_blend){square, m->polynomial.values, CUBIC, m->gram.values, QUINTIC,
                        m->polynomial.values, m->polynomial.halves});
    multiply(w, (gw_matmul){rows, columns, side, .c = m->product}, is_tall ? m->x : m->polynomial,
             is_tall ? m->polynomial : m->x);
    blend(w, (gw_blend){count, m->x.values, LINEAR, m->x.values, 1, m->product, m->x.halves});
}

static void normalise(const work *w, size_t count) {
    const scratch *m = &w->memory;
    size_t padded = GW_ROUND_UP(count, GW_PARAMETER_ALIGNMENT);
    if (padded > count)
        w->device->table->clear(w->device, m->x.values + count, (padded - count) * sizeof(float));
    w->device->table->square_sum(w->device, m->x.values, padded, m->square_sum);
    blend(w, (gw_blend){count, m->x.values, 1, m->x.values, .bf16_out = m->x.halves,
                        .square_sum = m->square_sum, .normalises = true});
}

void gw_muon_update(gw_replica *replica, uint32_t index, const gw_update *update) {
    const gw_parameter *tensor = &replica->parameters->tensors[index];
    uint32_t rows = (uint32_t)tensor->shape[0], columns = (uint32_t)tensor->shape[1];
    bool has_halves = update->is_local && replica->bf16_weights;
    work w = {replica->device, update->is_local,
              carve(&(gw_carver){replica->scratch}, tensor, has_halves)};
    float *weights = replica->weights + tensor->offset, *x = w.memory.x.values;
    float *momentum = replica->first_moments + tensor->offset;

    /* The same blend twice gives the new momentum, and then Nesterov's look ahead of it. */
    gw_blend mix = {tensor->count,
                    momentum,
                    (float)(1 - update->beta1),
                    replica->gradients[0] + tensor->offset,
                    (float)update->beta1,
                    momentum,
                    .square_sum = replica->square_sum,
                    .clip = (float)update->clip};
    blend(&w, mix);
    mix.out = x;
    blend(&w, mix);

    normalise(&w, tensor->count);
    for (int i = 0; i < ITERATIONS; i++)
        iterate(&w, rows, columns);
    double rate = update->learning_rate * RATE_FACTOR * sqrt(GW_MAX(rows, columns));
    blend(&w, (gw_blend){tensor->count, weights,
                         (float)(1 - update->learning_rate * update->weight_decay), weights,
                         (float)-rate, x,
                         replica->bf16_weights ? replica->bf16_weights + tensor->offset : NULL});
}
