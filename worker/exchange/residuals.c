#include "worker/exchange/residuals.h"

#include "common/base/memory.h"

static void drop(gw_residuals *residuals, uint32_t slot) {
    gw_residual *residual = &residuals->of_slots[slot];
    residuals->staging->free(residuals->staging, residual->before);
    residuals->staging->free(residuals->staging, residual->after);
    *residual = (gw_residual){0};
}

void gw_residuals_free(gw_residuals *residuals) {
    for (uint32_t slot = 0; slot < residuals->slot_count; slot++)
        drop(residuals, slot);
    free(residuals->of_slots);
    *residuals = (gw_residuals){0};
}

gw_status gw_residuals_follow(gw_residuals *residuals, gw_staging *staging, const gw_step *step,
                              uint64_t values, gw_error *error) {
    if (residuals->slot_count != step->job_slots) {
        gw_residuals_free(residuals);
        GW_TRY(GW_NEW(residuals->of_slots, step->job_slots, error));
        residuals->staging = staging;
        residuals->slot_count = step->job_slots;
    }
    for (uint32_t slot = 0, turn = 0; slot < step->job_slots; slot++) {
        if (turn < step->slot_count && step->slots[turn] == slot)
            turn++;
        else
            drop(residuals, slot);
    }
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        gw_residual *residual = &residuals->of_slots[step->slots[turn]];
        if (!residual->before && (staging->allocate(staging, values, &residual->before, error) ||
                                  staging->allocate(staging, values, &residual->after, error))) {
            drop(residuals, step->slots[turn]);
            return gw_fail_within(error, "topk's residuals, two for each of %u slots",
                                  step->slot_count);
        }
    }
    return GW_OK;
}
