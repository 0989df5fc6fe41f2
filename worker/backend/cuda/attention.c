/* Attention as batched cuBLAS products over all heads. A tile of queries meets all the keys that it
 * may see at once, so only [TILE, context] scores exist for each head, and backward computes them
 * anew. */
#include <math.h>

#include "worker/backend/cuda/internal.h"

#define TILE 256U
#define ALIGNMENT 8U /* in values: tensor cores are fastest on rows of whole 16-byte units */

/* A matrix for each head of each sequence. */
typedef struct stack {
    uint8_t *values;
    size_t stride, distance, value_bytes;
} stack;

typedef struct workspace {
    gw_cuda *cuda;
    gw_head_shape shape; /* of q, k and v together */
    size_t matrices;
    uint32_t window;
    gw_dropout dropout;
    void *memory;
    stack qkv[3], d_qkv[3]; /* the gradients are fp32, since tiles add to them */
    stack out;              /* or d_out */
    stack weights, d_weights;
} workspace;

/* `count` stacks that follow each other without a gap. */
static void carve_stacks(workspace *w, gw_carver *carver, stack *stacks, size_t count, size_t rows,
                         size_t stride, size_t value_bytes) {
    size_t bytes = w->matrices * rows * stride * value_bytes;
    uint8_t *values = gw_carve(carver, count, bytes);
    for (size_t i = 0; i < count; i++)
        stacks[i] = (stack){values ? values + i * bytes : NULL, stride, rows * stride, value_bytes};
}

static size_t carve(workspace *w, bool backward) {
    gw_carver carver = {.block = w->memory};
    size_t bytes = gw_activation_bytes(&w->cuda->device), context = w->shape.context;
    size_t tile = GW_MIN(TILE, context), keys = GW_ROUND_UP(context, ALIGNMENT);
    carve_stacks(w, &carver, w->qkv, 3, context, w->shape.padded_width, bytes);
    carve_stacks(w, &carver, &w->out, 1, context, w->shape.padded_width, bytes);
    carve_stacks(w, &carver, &w->weights, 1, tile, keys, bytes);
    if (backward) {
        carve_stacks(w, &carver, &w->d_weights, 1, tile, keys, bytes);
        carve_stacks(w, &carver, w->d_qkv, 3, context, w->shape.padded_width, sizeof(float));
    }
    return carver.used_bytes;
}

static workspace workspace_for(gw_device *device, const gw_attention *a) {
    return (workspace){gw_cuda_enter(device),
                       {a->sequences, a->context, 3, a->heads, a->kv_heads, a->head_width,
                        GW_ROUND_UP(a->head_width, ALIGNMENT)},
                       .matrices = (size_t)a->sequences * a->heads,
                       .window = a->window,
                       .dropout = a->dropout};
}

size_t gw_cuda_unfused_bytes(gw_device *device, const gw_attention *attention) {
    workspace w = workspace_for(device, attention);
    return carve(&w, true);
}

/* Returns false if there is no memory. */
static bool begin(workspace *w, gw_device *device, const gw_attention *a, bool backward) {
    *w = workspace_for(device, a);
    w->memory = gw_device_allocate(device, carve(w, backward));
    if (!w->memory)
        return false;
    carve(w, backward);
    gw_cuda_check(
        w->cuda,
        gw_kernel_split_heads(gw_cuda_queue(w->cuda), w->shape, a->qkv, a->bias, w->qkv[0].values),
        "attention");
    return true;
}

static gw_head_shape shape_of_output(const workspace *w) {
    gw_head_shape shape = w->shape;
    shape.parts = 1;
    return shape;
}

static stack from_row(stack whole, size_t row) {
    whole.values += row * whole.stride * whole.value_bytes;
    return whole;
}

static void multiply(const workspace *w, gw_matmul p, stack a, stack b, stack c) {
    p.a = a.values;
    p.b = b.values;
    p.c = c.values;
    p.c_is_float = c.value_bytes == sizeof(float);
    gw_cuda_multiply(w->cuda, &(gw_cuda_products){p,
                                                  {a.stride, b.stride, c.stride},
                                                  {a.distance, b.distance, c.distance},
                                                  w->matrices});
}

/* Of the keys that a tile of queries meets. */
static uint32_t first_key_for(const workspace *w, uint32_t first_query) {
    return gw_oldest_key(first_query, w->window) / ALIGNMENT * ALIGNMENT;
}

/* Leaves the tile's weights, and in the backward pass its scores' gradient, packed densely. */
static void weigh_tile(workspace *w, uint32_t first, uint32_t queries) {
    uint32_t first_key = first_key_for(w, first);
    uint32_t keys = first + queries - first_key, stride = GW_ROUND_UP(keys, ALIGNMENT);
    gw_matmul outer = {queries, keys, w->shape.padded_width, .b_transposed = true};
    w->weights.stride = w->d_weights.stride = stride;
    w->weights.distance = w->d_weights.distance = (size_t)queries * stride;
    multiply(w, outer, from_row(w->qkv[0], first), from_row(w->qkv[1], first_key), w->weights);
    if (w->d_weights.values)
        multiply(w, outer, from_row(w->out, first), from_row(w->qkv[2], first_key), w->d_weights);
    gw_score_tile tile = {w->matrices,
                          first - first_key,
                          queries,
                          stride,
                          1 / sqrtf((float)w->shape.head_width),
                          w->weights.values,
                          w->d_weights.values,
                          w->window,
                          w->dropout,
                          w->shape.heads,
                          first_key};
    gw_cuda_check(w->cuda, gw_kernel_softmax(gw_cuda_queue(w->cuda), tile), "attention's softmax");
}

void gw_cuda_unfused_attention(gw_device *device, const gw_attention *attention) {
    workspace w;
    if (!begin(&w, device, attention, false))
        return;
    for (uint32_t first = 0; first < attention->context; first += TILE) {
        uint32_t queries = GW_MIN(TILE, attention->context - first);
        uint32_t first_key = first_key_for(&w, first);
        weigh_tile(&w, first, queries);
        multiply(&w, (gw_matmul){queries, w.shape.padded_width, .k = first + queries - first_key},
                 w.weights, from_row(w.qkv[2], first_key), from_row(w.out, first));
    }
    gw_cuda_check(w.cuda,
                  gw_kernel_merge_heads(gw_cuda_queue(w.cuda), shape_of_output(&w), w.out.values,
                                        attention->out),
                  "attention");
    gw_device_release(device, w.memory);
}

/* The last tile comes first. Without a window it sees every key, so it sets their gradients and the
 * others add. */
static void backward_tiles(workspace *w) {
    uint32_t context = w->shape.context, width = w->shape.padded_width;
    gw_device *device = &w->cuda->device;
    if (w->window) /* the keys' gradients, and the values' after them */
        device->table->clear(device, w->d_qkv[1].values,
                             2 * w->matrices * w->d_qkv[1].distance * sizeof(float));
    for (uint32_t tile = GW_DIVIDE_UP(context, TILE); tile-- > 0;) {
        uint32_t first = tile * TILE, queries = GW_MIN(TILE, context - first);
        uint32_t first_key = first_key_for(w, first), keys = first + queries - first_key;
        gw_matmul for_keys = {keys, width, queries, .a_transposed = true,
                              .accumulate = w->window || keys < context};
        weigh_tile(w, first, queries);
        multiply(w, for_keys, w->weights, from_row(w->out, first),
                 from_row(w->d_qkv[2], first_key));
        multiply(w, for_keys, w->d_weights, from_row(w->qkv[0], first),
                 from_row(w->d_qkv[1], first_key));
        multiply(w, (gw_matmul){queries, width, .k = keys}, w->d_weights,
                 from_row(w->qkv[1], first_key), from_row(w->d_qkv[0], first));
    }
}

void gw_cuda_unfused_backward(gw_device *device, const gw_attention *attention, const void *d_out,
                              void *d_qkv, float *d_bias) {
    workspace w;
    size_t rows = (size_t)attention->sequences * attention->context;
    gw_totals totals = {{d_bias}, 1, gw_qkv_width(attention)};
    if (!begin(&w, device, attention, true))
        return;
    gw_queue queue = gw_cuda_queue(w.cuda);
    gw_cuda_check(w.cuda,
                  gw_kernel_split_heads(queue, shape_of_output(&w), d_out, NULL, w.out.values),
                  "attention's gradient");
    backward_tiles(&w);
    float *sums = d_bias ? gw_cuda_begin_sums(w.cuda, rows, &totals) : NULL;
    gw_cuda_check(
        w.cuda, gw_kernel_merge_gradients(queue, w.shape, (float *)w.d_qkv[0].values, d_qkv, sums),
        "attention's gradient");
    if (sums)
        gw_cuda_finish_sums(w.cuda, rows, &totals, sums);
    gw_device_release(device, w.memory);
}

/* The scores have room for the cache's positions, so a growing sequence takes the same block each
 * time. */
void gw_cuda_cached_attention(gw_device *device, const gw_attention *a, const gw_kv_cache *cache) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_queue queue = gw_cuda_queue(cuda), in_fp32 = queue;
    in_fp32.half = false;
    size_t room = (size_t)a->heads * a->context * GW_ROUND_UP((size_t)cache->positions, ALIGNMENT);
    gw_score_tile tile = {a->heads,
                          cache->known,
                          a->context,
                          GW_ROUND_UP(cache->known + a->context, ALIGNMENT),
                          1 / sqrtf((float)a->head_width),
                          .scores = gw_device_allocate(device, room * sizeof(float)),
                          .window = a->window};
    if (!tile.scores)
        return;
    gw_cuda_check(cuda, gw_kernel_score_cache(queue, *a, *cache, tile), "attention");
    gw_cuda_check(cuda, gw_kernel_softmax(in_fp32, tile), "attention's softmax");
    gw_cuda_check(cuda, gw_kernel_read_cache(queue, *a, *cache, tile), "attention");
    gw_device_release(device, tile.scores);
}
