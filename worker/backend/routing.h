/* The router's arithmetic for one row, which every backend shares. */
#pragma once

#include "worker/backend/operations.h"

GW_SHARED bool gw_is_among(uint32_t expert, const uint32_t *choices, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (choices[i] == expert)
            return true;
    return false;
}

/* Once the row's chances are a softmax. */
GW_SHARED void gw_choose_experts(const gw_routing *r, size_t row) {
    const float *chances = r->chances + row * r->experts;
    uint32_t *choices = r->choices + row * r->chosen;
    float sum = 0;
    for (uint32_t i = 0; i < r->chosen; i++) {
        uint32_t best = GW_NO_CHOICE;
        for (uint32_t expert = 0; expert < r->experts; expert++)
            if ((best == GW_NO_CHOICE || chances[expert] > chances[best]) &&
                !gw_is_among(expert, choices, i))
                best = expert;
        choices[i] = best;
        sum += chances[best];
    }
    for (uint32_t i = 0; i < r->chosen; i++)
        r->weights[row * r->chosen + i] = chances[choices[i]] / sum;
}

GW_SHARED float gw_expected_load(const gw_routing *r, const float *loads, size_t row) {
    float sum = 0;
    for (uint32_t expert = 0; expert < r->experts; expert++)
        sum += r->chances[row * r->experts + expert] * loads[expert];
    return sum;
}

/* The weights are a softmax of the chosen logits alone, so only those get their gradient. */
GW_SHARED float gw_logit_gradient(const gw_routing *r, const gw_routing_gradients *g, size_t row,
                                  uint32_t expert, float expected_load) {
    float dot = 0, weight = 0, d_weight = 0;
    for (size_t i = row * r->chosen; i < (row + 1) * r->chosen; i++) {
        dot += r->weights[i] * g->d_weights[i];
        if (r->choices[i] == expert) {
            weight = r->weights[i];
            d_weight = g->d_weights[i];
        }
    }
    return weight * (d_weight - dot) + g->load_scale * r->chances[row * r->experts + expert] *
                                           (g->loads[expert] - expected_load);
}
