/* The device's table: each operation finds its scratch memory and queues its kernels. */
#include "worker/backend/cuda/internal.h"
#include "worker/backend/optimizer.h"

static uint64_t free_bytes(gw_device *device) {
    size_t available = 0, total;
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaMemGetInfo(&available, &total), "measuring its memory");
    return available;
}

static void upload(gw_device *device, void *to, const void *from, size_t bytes) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cuda->stream),
                  "an upload");
}

static void download(gw_device *device, void *to, const void *from, size_t bytes) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cuda->stream),
                  "a download");
}

static void clear(gw_device *device, void *memory, size_t bytes) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->stream), "clearing memory");
}

static void set_fence(gw_device *device, unsigned fence) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaEventRecord(cuda->fences[fence], cuda->stream), "recording an event");
}

static gw_status await_fence(gw_device *device, unsigned fence, gw_error *error) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, cudaEventSynchronize(cuda->fences[fence]), "its queued work");
    return gw_device_take_fault(device, error);
}

static void matmul(gw_device *device, const gw_matmul *p) {
    gw_cuda_multiply(gw_cuda_enter(device),
                     &(gw_cuda_products){*p, {gw_a_stride(p), gw_b_stride(p), p->n}, .count = 1});
}

float *gw_cuda_begin_sums(gw_cuda *cuda, size_t rows, const gw_totals *totals) {
    return gw_device_allocate(&cuda->device,
                              gw_band_count(rows) * totals->count * totals->width * sizeof(float));
}

void gw_cuda_finish_sums(gw_cuda *cuda, size_t rows, const gw_totals *totals, float *band_sums) {
    gw_cuda_check(cuda,
                  gw_kernel_add_bands(gw_cuda_queue(cuda), band_sums, gw_band_count(rows), *totals),
                  "a sum over rows");
    gw_device_release(&cuda->device, band_sums);
}

static void embed(gw_device *device, const gw_embedding *embedding) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_embed(gw_cuda_queue(cuda), *embedding), "the embedding");
}

static void embed_backward(gw_device *device, const gw_embedding *gradients) {
    gw_cuda *cuda = gw_cuda_enter(device);
    uint32_t *tokens =
        gw_device_allocate(device, 2 * gw_token_rows(gradients->tokens) * sizeof *tokens);
    if (tokens)
        gw_cuda_check(cuda, gw_kernel_embed_backward(gw_cuda_queue(cuda), *gradients, tokens),
                      "the embedding's gradient");
    gw_device_release(device, tokens);
}

static void drop(gw_device *device, const gw_drop *d) {
    gw_cuda *cuda = gw_cuda_enter(device);
    size_t rows = (size_t)d->sequences * d->context;
    gw_totals totals = {{d->bias}, 1, d->width};
    float *sums = d->backward && d->bias ? gw_cuda_begin_sums(cuda, rows, &totals) : NULL;
    gw_cuda_check(cuda, gw_kernel_drop(gw_cuda_queue(cuda), *d, sums), "dropout");
    if (sums)
        gw_cuda_finish_sums(cuda, rows, &totals, sums);
}

static void norm(gw_device *device, const gw_norm *arguments) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_norm(gw_cuda_queue(cuda), *arguments), "a norm");
}

static void norm_backward(gw_device *device, const gw_norm *forward, const gw_norm_gradients *d) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_totals totals = {{d->d_gain, d->d_bias, d->d_branch_bias}, 3, forward->width};
    float *sums = gw_cuda_begin_sums(cuda, forward->rows, &totals);
    if (!sums)
        return;
    gw_cuda_check(cuda, gw_kernel_norm_backward(gw_cuda_queue(cuda), *forward, *d, sums),
                  "a norm's gradient");
    gw_cuda_finish_sums(cuda, forward->rows, &totals, sums);
}

static void gelu(gw_device *device, const gw_gelu *arguments) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_gelu(gw_cuda_queue(cuda), *arguments), "GELU");
}

static void gelu_backward(gw_device *device, const gw_gelu *forward, void *d_out, float *d_bias) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_totals totals = {{d_bias}, 1, forward->width};
    float *sums = gw_cuda_begin_sums(cuda, forward->rows, &totals);
    if (!sums)
        return;
    gw_cuda_check(cuda, gw_kernel_gelu_backward(gw_cuda_queue(cuda), *forward, d_out, sums),
                  "GELU's gradient");
    gw_cuda_finish_sums(cuda, forward->rows, &totals, sums);
}

static void swiglu(gw_device *device, const gw_swiglu *arguments) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_swiglu(gw_cuda_queue(cuda), *arguments), "SwiGLU");
}

static void swiglu_backward(gw_device *device, const gw_swiglu *forward, const void *d_out) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_swiglu_backward(gw_cuda_queue(cuda), *forward, d_out),
                  "SwiGLU's gradient");
}

static void norm_heads(gw_device *device, const gw_attention *attention, const gw_head_norm *n) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_norm_heads(gw_cuda_queue(cuda), *attention, *n),
                  "the heads' norms");
}

/* The gains' gradients are added up over the rows for each head, and then over the heads. */
static void norm_heads_backward(gw_device *device, const gw_attention *d, const gw_head_norm *n,
                                float *const *d_gains) {
    static const char action[] = "the gradient of the heads' norms";
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_queue queue = gw_cuda_queue(cuda);
    size_t rows = (size_t)d->sequences * d->context;
    uint32_t heads = d->heads + d->kv_heads, width = heads * d->head_width;
    float *of_heads = gw_device_allocate(device, (width + 2 * rows * heads + 1) * sizeof(float));
    gw_totals totals = {{of_heads}, 1, width};
    float *sums = of_heads ? gw_cuda_begin_sums(cuda, rows, &totals) : NULL;
    if (sums) {
        float *facts = of_heads + GW_ROUND_UP((size_t)width, 2);
        clear(device, of_heads, width * sizeof(float));
        gw_cuda_check(cuda, gw_kernel_norm_heads_backward(queue, *d, *n, facts, sums), action);
        gw_cuda_finish_sums(cuda, rows, &totals, sums);
        for (size_t part = 0; part < 2; part++)
            gw_cuda_check(cuda,
                          gw_kernel_add_bands(queue, of_heads + part * d->heads * d->head_width,
                                              part == 0 ? d->heads : d->kv_heads,
                                              (gw_totals){{d_gains[part]}, 1, d->head_width}),
                          action);
    }
    gw_device_release(device, of_heads);
}

static void rotate(gw_device *device, const gw_attention *attention, const gw_rotation *rotation) {
    gw_cuda *cuda = gw_cuda_enter(device);
    size_t rows = (size_t)attention->sequences * attention->context;
    gw_totals totals = {{rotation->bias}, 1, gw_qkv_width(attention)};
    float *sums =
        rotation->backward && rotation->bias ? gw_cuda_begin_sums(cuda, rows, &totals) : NULL;
    gw_cuda_check(cuda, gw_kernel_rotate(gw_cuda_queue(cuda), *attention, *rotation, sums),
                  "rotary positions");
    if (sums)
        gw_cuda_finish_sums(cuda, rows, &totals, sums);
}

static void route(gw_device *device, const gw_routing *routing) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_route(gw_cuda_queue(cuda), *routing), "the router");
}

static void route_backward(gw_device *device, const gw_routing *routing,
                           const gw_routing_gradients *d) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_route_backward(gw_cuda_queue(cuda), *routing, *d),
                  "the router's gradient");
}

static void balance_loss(gw_device *device, const gw_routing *routing, const float *loads,
                         double *sum) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_balance_loss(gw_cuda_queue(cuda), *routing, loads, sum),
                  "the load-balancing loss");
}

static void dispatch(gw_device *device, const gw_mixture *mixture, float *d_weights) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_dispatch(gw_cuda_queue(cuda), *mixture, d_weights),
                  "sorting rows by expert");
}

static void combine(gw_device *device, const gw_mixture *mixture, bool accumulate) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_combine(gw_cuda_queue(cuda), *mixture, accumulate),
                  "adding experts' results");
}

static void cross_entropy(gw_device *device, const gw_cross_entropy *loss) {
    gw_cuda *cuda = gw_cuda_enter(device);
    float *losses = gw_device_allocate(device, loss->rows * sizeof *losses);
    if (losses)
        gw_cuda_check(cuda, gw_kernel_cross_entropy(gw_cuda_queue(cuda), *loss, losses),
                      "the loss");
    gw_device_release(device, losses);
}

static void square_sum(gw_device *device, const float *values, size_t count, double *sum) {
    gw_cuda *cuda = gw_cuda_enter(device);
    double *tiles = gw_device_allocate(device, GW_DIVIDE_UP(count, GW_NORM_TILE) * sizeof *tiles);
    if (tiles)
        gw_cuda_check(cuda, gw_kernel_square_sum(gw_cuda_queue(cuda), values, count, tiles, sum),
                      "the gradient's norm");
    gw_device_release(device, tiles);
}

static void adamw(gw_device *device, const gw_adamw *step) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_adamw(gw_cuda_queue(cuda), *step), "AdamW");
}

static void round_to_bf16(gw_device *device, const float *values, size_t count, uint16_t *out) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_round_to_bf16(gw_cuda_queue(cuda), values, count, out),
                  "rounding weights");
}

static void blend(gw_device *device, const gw_blend *terms) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_blend(gw_cuda_queue(cuda), *terms), "the optimizer");
}

static void ordered_matmul(gw_device *device, const gw_matmul *product) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_ordered_matmul(gw_cuda_queue(cuda), *product), "Muon");
}

static void fingerprint(gw_device *device, const void *words, size_t count, size_t first_index,
                        uint64_t *sum) {
    gw_cuda *cuda = gw_cuda_enter(device);
    gw_cuda_check(cuda, gw_kernel_fingerprint(gw_cuda_queue(cuda), words, count, first_index, sum),
                  "a fingerprint");
}

const gw_device_table gw_cuda_table = {
    .destroy = gw_cuda_destroy,
    .free_bytes = free_bytes,
    .upload = upload,
    .download = download,
    .clear = clear,
    .set_fence = set_fence,
    .await_fence = await_fence,
    .matmul = matmul,
    .embed = embed,
    .embed_backward = embed_backward,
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
    .attention = gw_cuda_attention,
    .attention_backward = gw_cuda_attention_backward,
    .attention_bytes = gw_cuda_attention_bytes,
    .cached_attention = gw_cuda_cached_attention,
    .cross_entropy = cross_entropy,
    .route = route,
    .route_backward = route_backward,
    .balance_loss = balance_loss,
    .dispatch = dispatch,
    .combine = combine,
    .square_sum = square_sum,
    .adamw = adamw,
    .round_to_bf16 = round_to_bf16,
    .blend = blend,
    .ordered_matmul = ordered_matmul,
    .fingerprint = fingerprint,
};
