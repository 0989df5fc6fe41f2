#include "cli/model/sampler.h"

#include <math.h>
#include <stdbool.h>

#include "common/base/random.h"

/* Keeps the k largest so far in a heap, with the least of them on top. */
static float kth_largest(const float *values, uint32_t count, size_t k, float *heap) {
    for (size_t i = 0; i < k; i++)
        heap[i] = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        if (values[i] <= heap[0])
            continue;
        size_t at = 0;
        for (size_t child = 1; child < k; at = child, child = 2 * at + 1) {
            child += child + 1 < k && heap[child + 1] < heap[child];
            if (heap[child] >= values[i])
                break;
            heap[at] = heap[child];
        }
        heap[at] = values[i];
    }
    return heap[0];
}

gw_status gw_sampler_choose(const gw_sampler *sampler, uint64_t draw, const float *logits,
                            uint32_t vocab, float *scratch, uint32_t *token, gw_error *error) {
    *token = 0;
    for (uint32_t i = 0; i < vocab; i++) {
        if (!isfinite(logits[i]))
            return gw_fail(
                error, GW_FAILED,
                "the logits are not finite: the weights hold a NaN, or are far too large");
        *token = logits[i] > logits[*token] ? i : *token;
    }
    if (sampler->temperature == 0)
        return GW_OK;
    bool is_limited = sampler->top_k > 0 && sampler->top_k < vocab;
    float least = is_limited ? kth_largest(logits, vocab, sampler->top_k, scratch) : -INFINITY;
    double largest = logits[*token], total = 0;
    for (uint32_t i = 0; i < vocab; i++) {
        scratch[i] =
            logits[i] < least ? 0 : (float)exp((logits[i] - largest) / sampler->temperature);
        total += scratch[i];
    }
    double left = total * gw_random_unit(gw_random(sampler->seed, GW_RANDOM_GENERATION), draw);
    for (uint32_t i = 0; i < vocab && left > 0; i++) {
        *token = scratch[i] > 0 ? i : *token;
        left -= scratch[i];
    }
    return GW_OK;
}
