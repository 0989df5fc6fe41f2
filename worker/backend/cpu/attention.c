/* Attention, with one head of one sequence as a task. A tile of queries meets all the keys that it
 * may see at once, so only [TILE, context] scores exist at a time, and backward computes them anew.
 */
#include <math.h>
#include <string.h>

#include "worker/backend/cpu/internal.h"

#define TILE 64

typedef struct work {
    const gw_attention *attention;
    const void *d_out; /* NULL in the forward pass */
    void *d_qkv;
    float *d_bias_rows; /* [sequences, 3 * width] */
    uint8_t *scratch;
    size_t scratch_bytes; /* for each thread */
} work;

/* One head's values in fp32, together in memory. */
typedef struct head {
    gw_cpu *cpu;
    size_t context, width;
    float scale;
    float *qkv[3], *d_qkv[3];   /* [context, head_width] */
    float *out;                 /* or d_out */
    float *weights, *d_weights; /* [TILE, keys] */
} head;

static head carve_head(gw_cpu *cpu, const gw_attention *attention, gw_carver *carver) {
    head h = {cpu, attention->context, attention->head_width,
              .scale = 1 / sqrtf((float)attention->head_width)};
    for (int part = 0; part < 3; part++) {
        h.qkv[part] = gw_carve(carver, h.context * h.width, sizeof(float));
        h.d_qkv[part] = gw_carve(carver, h.context * h.width, sizeof(float));
    }
    h.out = gw_carve(carver, h.context * h.width, sizeof(float));
    h.weights = gw_carve(carver, TILE * h.context, sizeof(float));
    h.d_weights = gw_carve(carver, TILE * h.context, sizeof(float));
    return h;
}

/* Of dense matrices. */
static void multiply(const head *h, gw_matmul p) {
    gw_cpu_gemm(h->cpu, &(gw_gemm){p, gw_a_stride(&p), gw_b_stride(&p), p.n});
}

static void attend_tile(const head *h, uint32_t first, uint32_t queries, bool backward) {
    const gw_cpu_kernels *kernels = h->cpu->kernels;
    uint32_t keys = first + queries, width = (uint32_t)h->width;
    const float *q = h->qkv[0] + first * h->width, *k = h->qkv[1], *v = h->qkv[2];
    float *out = h->out + first * h->width;
    multiply(h, (gw_matmul){queries, keys, width, q, k, .b_transposed = true, .c = h->weights});
    for (size_t row = 0; row < queries; row++)
        kernels->softmax(h->weights + row * keys, first + row + 1, keys, h->scale);
    if (!backward) {
        multiply(h, (gw_matmul){queries, width, keys, h->weights, v, .c = out});
        return;
    }
    multiply(h, (gw_matmul){keys, width, queries, h->weights, out, .a_transposed = true,
                            .c = h->d_qkv[2], .accumulate = true});
    multiply(h, (gw_matmul){queries, keys, width, out, v, .b_transposed = true, .c = h->d_weights});
    for (size_t row = 0; row < queries; row++)
        kernels->softmax_backward(h->d_weights + row * keys, h->weights + row * keys, keys,
                                  h->scale);
    multiply(
        h, (gw_matmul){queries, width, keys, h->d_weights, k, .c = h->d_qkv[0] + first * h->width});
    multiply(h, (gw_matmul){keys, width, queries, h->d_weights, q, .a_transposed = true,
                            .c = h->d_qkv[1], .accumulate = true});
}

/* A head's columns within [context, stride] activations. */
typedef struct columns {
    uint8_t *start;
    size_t stride_bytes;
} columns;

static columns columns_of(const head *h, const void *activations, size_t sequence, size_t stride,
                          size_t column) {
    size_t bytes = gw_activation_bytes(&h->cpu->device);
    return (columns){(uint8_t *)activations + (sequence * h->context * stride + column) * bytes,
                     stride * bytes};
}

static void gather(const head *h, float *to, columns from, const float *bias) {
    for (size_t row = 0; row < h->context; row++)
        h->cpu->kernels->widen(to + row * h->width, from.start + row * from.stride_bytes, bias,
                               h->width, gw_cpu_is_half(h->cpu));
}

static void scatter(const head *h, columns to, const float *from) {
    for (size_t row = 0; row < h->context; row++)
        h->cpu->kernels->narrow(to.start + row * to.stride_bytes, from + row * h->width, h->width,
                                gw_cpu_is_half(h->cpu));
}

static void attend_head(gw_cpu *cpu, const void *context, size_t index, uint32_t thread) {
    const work *w = context;
    const gw_attention *a = w->attention;
    head h = carve_head(cpu, a, &(gw_carver){.block = w->scratch + thread * w->scratch_bytes});
    size_t sequence = index / a->heads, column = index % a->heads * h.width;
    size_t width = a->heads * h.width;
    for (size_t part = 0; part < 3; part++) {
        size_t at = part * width + column;
        gather(&h, h.qkv[part], columns_of(&h, a->qkv, sequence, 3 * width, at), a->bias + at);
        if (w->d_out)
            memset(h.d_qkv[part], 0, h.context * h.width * sizeof(float));
    }
    if (w->d_out)
        gather(&h, h.out, columns_of(&h, w->d_out, sequence, width, column), NULL);
    for (uint32_t first = 0; first < a->context; first += TILE)
        attend_tile(&h, first, GW_MIN(TILE, a->context - first), w->d_out != NULL);
    if (!w->d_out)
        scatter(&h, columns_of(&h, a->out, sequence, width, column), h.out);
    for (size_t part = 0; part < 3 && w->d_out; part++) {
        size_t at = part * width + column;
        float *d_bias =
            memset(w->d_bias_rows + sequence * 3 * width + at, 0, h.width * sizeof(float));
        scatter(&h, columns_of(&h, w->d_qkv, sequence, 3 * width, at), h.d_qkv[part]);
        gw_cpu_add_rows(cpu, d_bias, h.d_qkv[part], h.context, h.width, h.width);
    }
}

size_t gw_cpu_attention_bytes(gw_device *device, const gw_attention *attention) {
    gw_carver measure = {0};
    carve_head(gw_cpu_of(device), attention, &measure);
    return gw_cpu_of(device)->threads * measure.used_bytes;
}

static void attend(gw_cpu *cpu, work *w) {
    size_t bytes = gw_cpu_attention_bytes(&cpu->device, w->attention);
    w->scratch_bytes = bytes / cpu->threads;
    w->scratch = gw_device_allocate(&cpu->device, bytes);
    if (w->scratch)
        gw_cpu_for_each(cpu, (size_t)w->attention->sequences * w->attention->heads, attend_head, w);
    gw_device_release(&cpu->device, w->scratch);
}

void gw_cpu_attention(gw_device *device, const gw_attention *attention) {
    attend(gw_cpu_of(device), &(work){.attention = attention});
}

void gw_cpu_attention_backward(gw_device *device, const gw_attention *attention, const void *d_out,
                               void *d_qkv, float *d_bias) {
    size_t width = (size_t)3 * attention->heads * attention->head_width;
    float *rows = gw_device_allocate(device, attention->sequences * width * sizeof(float));
    if (!rows)
        return;
    attend(gw_cpu_of(device), &(work){attention, d_out, d_qkv, .d_bias_rows = rows});
    gw_cpu_add_rows(gw_cpu_of(device), d_bias, rows, attention->sequences, width, width);
    gw_device_release(device, rows);
}
