/* The operations that work row by row, with a fixed band of rows as a task. A sum over rows is
 * taken within each band, and then over the bands in their order. */
#include <string.h>

#include "worker/backend/cpu/internal.h"
#include "worker/backend/routing.h"

#define BAND_ROWS 32
#define STRIPE_COLUMNS 128

typedef struct row_work row_work;
typedef void row_task(gw_cpu *cpu, const row_work *work, size_t row, float *sums);

struct row_work {
    size_t rows;
    row_task *each_row;
    const void *arguments;
    void *more;
    size_t sum_count; /* for each band */
    float *sums;
};

static void run_band(gw_cpu *cpu, const void *context, size_t band, uint32_t thread) {
    const row_work *work = context;
    float *sums = work->sums ? work->sums + band * work->sum_count : NULL;
    if (sums)
        memset(sums, 0, work->sum_count * sizeof(float));
    for (size_t row = band * BAND_ROWS; row < GW_MIN((band + 1) * BAND_ROWS, work->rows); row++)
        work->each_row(cpu, work, row, sums);
}

static void run_rows(gw_device *device, row_work work) {
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(work.rows, BAND_ROWS), run_band, &work);
}

void gw_cpu_add_rows(gw_cpu *cpu, float *total, const float *rows, size_t count, size_t width,
                     size_t stride) {
    for (size_t row = 0; row < count; row++)
        cpu->kernels->add(total, rows + row * stride, width);
}

/* Each row adds to [total_count, width] sums, which end up added to those `totals` that exist. */
static void run_rows_and_sum(gw_device *device, row_work work, float *const *totals,
                             size_t total_count, size_t width) {
    size_t bands = GW_DIVIDE_UP(work.rows, BAND_ROWS);
    work.sum_count = total_count * width;
    work.sums = gw_device_allocate(device, bands * work.sum_count * sizeof(float));
    if (!work.sums)
        return;
    run_rows(device, work);
    for (size_t i = 0; i < total_count; i++)
        if (totals[i])
            gw_cpu_add_rows(gw_cpu_of(device), totals[i], work.sums + i * width, bands, width,
                            work.sum_count);
    gw_device_release(device, work.sums);
}

static void embed_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    const gw_embedding *e = work->arguments;
    size_t width = e->width;
    const float *position =
        e->position_table ? e->position_table + row % e->tokens.context * width : NULL;
    cpu->kernels->widen(e->x + row * width, e->token_table + gw_input_token(e->tokens, row) * width,
                        position, width, false);
}

void gw_cpu_embed(gw_device *device, const gw_embedding *embedding) {
    run_rows(device,
             (row_work){gw_token_rows(embedding->tokens), embed_row, .arguments = embedding});
}

/* Rows may share a token, so threads share out the columns instead. */
static void embed_stripe_backward(gw_cpu *cpu, const void *context, size_t stripe,
                                  uint32_t thread) {
    const gw_embedding *d = context;
    size_t width = d->width, first = stripe * STRIPE_COLUMNS;
    size_t count = GW_MIN(STRIPE_COLUMNS, width - first);
    for (size_t row = 0; row < gw_token_rows(d->tokens); row++) {
        const float *d_x = d->x + row * width + first;
        uint32_t token = gw_input_token(d->tokens, row);
        if (!gw_is_pad(d->pad, token))
            cpu->kernels->add(d->token_table + token * width + first, d_x, count);
        if (d->position_table)
            cpu->kernels->add(d->position_table + row % d->tokens.context * width + first, d_x,
                              count);
    }
}

void gw_cpu_embed_backward(gw_device *device, const gw_embedding *gradients) {
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(gradients->width, STRIPE_COLUMNS),
                    embed_stripe_backward, gradients);
}

static void drop_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    const gw_drop *drop = work->arguments;
    cpu->kernels->drop(drop, row, sums, gw_cpu_is_half(cpu) && !drop->is_float);
}

void gw_cpu_drop(gw_device *device, const gw_drop *drop) {
    row_work work = {(size_t)drop->sequences * drop->context, drop_row, .arguments = drop};
    if (drop->backward && drop->bias)
        run_rows_and_sum(device, work, &drop->bias, 1, drop->width);
    else
        run_rows(device, work);
}

static void norm_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->norm(work->arguments, row, gw_cpu_is_half(cpu));
}

void gw_cpu_norm(gw_device *device, const gw_norm *norm) {
    run_rows(device, (row_work){norm->rows, norm_row, .arguments = norm});
}

static void norm_row_backward(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->norm_backward(work->arguments, work->more, row, sums, gw_cpu_is_half(cpu));
}

void gw_cpu_norm_backward(gw_device *device, const gw_norm *norm,
                          const gw_norm_gradients *gradients) {
    float *totals[] = {gradients->d_gain, gradients->d_bias, gradients->d_branch_bias};
    run_rows_and_sum(device,
                     (row_work){norm->rows, norm_row_backward, norm, .more = (void *)gradients},
                     totals, GW_COUNT(totals), norm->width);
}

static void gelu_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->gelu(work->arguments, row, gw_cpu_is_half(cpu));
}

void gw_cpu_gelu(gw_device *device, const gw_gelu *gelu) {
    run_rows(device, (row_work){gelu->rows, gelu_row, .arguments = gelu});
}

static void gelu_row_backward(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->gelu_backward(work->arguments, work->more, row, sums, gw_cpu_is_half(cpu));
}

void gw_cpu_gelu_backward(gw_device *device, const gw_gelu *gelu, void *d_out, float *d_bias) {
    run_rows_and_sum(device, (row_work){gelu->rows, gelu_row_backward, gelu, .more = d_out},
                     &d_bias, 1, gelu->width);
}

static void swiglu_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->swiglu(work->arguments, row, gw_cpu_is_half(cpu));
}

void gw_cpu_swiglu(gw_device *device, const gw_swiglu *swiglu) {
    run_rows(device, (row_work){swiglu->rows, swiglu_row, .arguments = swiglu});
}

static void swiglu_row_backward(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->swiglu_backward(work->arguments, work->more, row, gw_cpu_is_half(cpu));
}

void gw_cpu_swiglu_backward(gw_device *device, const gw_swiglu *swiglu, const void *d_out) {
    run_rows(device, (row_work){swiglu->rows, swiglu_row_backward, swiglu, .more = (void *)d_out});
}

static row_work on_heads(const gw_attention *attention, row_task *each_row, const void *more) {
    return (row_work){(size_t)attention->sequences * attention->context, each_row, attention,
                      .more = (void *)more};
}

static void norm_heads_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->norm_heads(work->arguments, work->more, row, gw_cpu_is_half(cpu));
}

void gw_cpu_norm_heads(gw_device *device, const gw_attention *attention, const gw_head_norm *norm) {
    run_rows(device, on_heads(attention, norm_heads_row, norm));
}

static void norm_heads_row_backward(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->norm_heads_backward(work->arguments, work->more, row, sums, gw_cpu_is_half(cpu));
}

void gw_cpu_norm_heads_backward(gw_device *device, const gw_attention *attention,
                                const gw_head_norm *norm, float *const *d_gains) {
    run_rows_and_sum(device, on_heads(attention, norm_heads_row_backward, norm), d_gains, 2,
                     attention->head_width);
}

static void rotate_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->rotate(work->arguments, work->more, row, sums, gw_cpu_is_half(cpu));
}

void gw_cpu_rotate(gw_device *device, const gw_attention *attention, const gw_rotation *rotation) {
    row_work work = on_heads(attention, rotate_row, rotation);
    if (rotation->backward && rotation->bias)
        run_rows_and_sum(device, work, &rotation->bias, 1, gw_qkv_width(attention));
    else
        run_rows(device, work);
}

static void route_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    const gw_routing *r = work->arguments;
    cpu->kernels->softmax(r->chances + row * r->experts, r->experts, r->experts, 1);
    gw_choose_experts(r, row);
}

void gw_cpu_route(gw_device *device, const gw_routing *routing) {
    run_rows(device, (row_work){routing->rows, route_row, .arguments = routing});
}

static void route_row_backward(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    const gw_routing *r = work->arguments;
    const gw_routing_gradients *g = work->more;
    size_t bytes = gw_activation_bytes(&cpu->device);
    float expected_load = gw_expected_load(r, g->loads, row);
    for (uint32_t expert = 0; expert < r->experts; expert++) {
        float d_logit = gw_logit_gradient(r, g, row, expert, expected_load);
        cpu->kernels->narrow((uint8_t *)g->d_logits + (row * r->experts + expert) * bytes, &d_logit,
                             1, gw_cpu_is_half(cpu));
    }
}

void gw_cpu_route_backward(gw_device *device, const gw_routing *routing,
                           const gw_routing_gradients *gradients) {
    run_rows(device,
             (row_work){routing->rows, route_row_backward, routing, .more = (void *)gradients});
}

void gw_cpu_balance_loss(gw_device *device, const gw_routing *routing, const float *loads,
                         double *sum) {
    for (size_t row = 0; row < routing->rows; row++)
        *sum += gw_expected_load(routing, loads, row);
}

static void dispatch_place(gw_cpu *cpu, const row_work *work, size_t place, float *sums) {
    cpu->kernels->dispatch(work->arguments, work->more, place, gw_cpu_is_half(cpu));
}

void gw_cpu_dispatch(gw_device *device, const gw_mixture *mixture, float *d_weights) {
    run_rows(device, (row_work){mixture->place_count, dispatch_place, mixture, .more = d_weights});
}

static void combine_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    cpu->kernels->combine(work->arguments, *(bool *)work->more, row, gw_cpu_is_half(cpu));
}

void gw_cpu_combine(gw_device *device, const gw_mixture *mixture, bool accumulate) {
    run_rows(device, (row_work){mixture->rows, combine_row, mixture, .more = &accumulate});
}

static void cross_entropy_row(gw_cpu *cpu, const row_work *work, size_t row, float *sums) {
    const gw_cross_entropy *loss = work->arguments;
    ((float *)work->more)[row] = cpu->kernels->cross_entropy(
        loss, row, gw_target_token(loss->tokens, loss->first_row + row), gw_cpu_is_half(cpu));
}

void gw_cpu_cross_entropy(gw_device *device, const gw_cross_entropy *loss) {
    size_t rows = loss->rows;
    float *losses = gw_device_allocate(device, rows * sizeof(float));
    if (!losses)
        return;
    run_rows(device, (row_work){rows, cross_entropy_row, loss, .more = losses});
    for (size_t row = 0; row < rows; row++)
        *loss->loss_sum += losses[row];
    gw_device_release(device, losses);
}
