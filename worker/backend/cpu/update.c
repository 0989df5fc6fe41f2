/* The operations over all parameters at once. */
#include "worker/backend/cpu/internal.h"
#include "worker/backend/optimizer.h"

#define STRETCH_VALUES ((size_t)8 * GW_NORM_TILE)

typedef struct flat_work {
    const float *values;
    size_t count;
    void *out;
} flat_work;

static size_t stretch_values(size_t count, size_t stretch) {
    return GW_MIN(STRETCH_VALUES, count - stretch * STRETCH_VALUES);
}

double gw_fold_lanes(double *lanes) {
    for (size_t half = GW_NORM_LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++)
            lanes[lane] += lanes[lane + half];
    return lanes[0];
}

static void square_stretch(gw_cpu *cpu, const void *context, size_t stretch, uint32_t thread) {
    const flat_work *work = context;
    size_t first = stretch * STRETCH_VALUES, end = first + stretch_values(work->count, stretch);
    for (size_t at = first; at < end; at += GW_NORM_TILE)
        ((double *)work->out)[at / GW_NORM_TILE] =
            cpu->kernels->square_sum(work->values + at, GW_MIN(GW_NORM_TILE, end - at));
}

void gw_cpu_square_sum(gw_device *device, const float *values, size_t count, double *sum) {
    size_t tiles = GW_DIVIDE_UP(count, GW_NORM_TILE);
    double *tile_sums = gw_device_allocate(device, tiles * sizeof(double));
    if (!tile_sums)
        return;
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(count, STRETCH_VALUES), square_stretch,
                    &(flat_work){values, count, tile_sums});
    double lanes[GW_NORM_LANES] = {0};
    for (size_t tile = 0; tile < tiles; tile++)
        lanes[tile % GW_NORM_LANES] += tile_sums[tile];
    *sum = gw_fold_lanes(lanes);
    gw_device_release(device, tile_sums);
}

static void update_stretch(gw_cpu *cpu, const void *context, size_t stretch, uint32_t thread) {
    const gw_adamw *step = context;
    cpu->kernels->adamw(step, stretch * STRETCH_VALUES, stretch_values(step->count, stretch),
                        gw_clip_factor(step->scalars.clip, *step->square_sum));
}

void gw_cpu_adamw(gw_device *device, const gw_adamw *step) {
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(step->count, STRETCH_VALUES), update_stretch,
                    step);
}

void gw_cpu_round_to_bf16(gw_device *device, const float *values, size_t count, uint16_t *out) {
    gw_cpu_of(device)->kernels->narrow(out, values, count, true);
}

static void blend_stretch(gw_cpu *cpu, const void *context, size_t stretch, uint32_t thread) {
    const gw_blend *blend = context;
    cpu->kernels->blend(blend, stretch * STRETCH_VALUES, stretch_values(blend->count, stretch),
                        gw_blend_factor(blend));
}

void gw_cpu_blend(gw_device *device, const gw_blend *blend) {
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(blend->count, STRETCH_VALUES), blend_stretch,
                    blend);
}

typedef struct fingerprint_work {
    const uint8_t *words;
    size_t count, first_index;
    _Atomic uint64_t *sum;
} fingerprint_work;

static void fingerprint_stretch(gw_cpu *cpu, const void *context, size_t stretch, uint32_t thread) {
    const fingerprint_work *work = context;
    size_t first = stretch * STRETCH_VALUES;
    *work->sum += cpu->kernels->fingerprint(work->words + first * sizeof(uint32_t),
                                            stretch_values(work->count, stretch),
                                            (uint32_t)(work->first_index + first));
}

void gw_cpu_fingerprint(gw_device *device, const void *words, size_t count, size_t first_index,
                        uint64_t *sum) {
    _Atomic uint64_t total = 0;
    gw_cpu_for_each(gw_cpu_of(device), GW_DIVIDE_UP(count, STRETCH_VALUES), fingerprint_stretch,
                    &(fingerprint_work){words, count, first_index, &total});
    *sum += total;
}
