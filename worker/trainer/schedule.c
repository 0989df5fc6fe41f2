#include "worker/trainer/schedule.h"

#include "common/base/exact_math.h"

double gw_learning_rate(const gw_settings *settings, uint64_t step) {
    double peak = settings->optimizer.lr, floor = settings->optimizer.min_lr;
    uint64_t warmup = settings->optimizer.warmup;
    if (step <= warmup)
        return peak * (double)step / (double)warmup;
    if (settings->optimizer.schedule == GW_SCHEDULE_CONSTANT)
        return peak;
    double done = (double)(step - 1 - warmup) / (double)(settings->train.steps - warmup);
    double left = settings->optimizer.schedule == GW_SCHEDULE_LINEAR
                      ? 1 - done
                      : (1 + gw_exact_cos_pi(done)) / 2;
    return floor + (peak - floor) * left;
}
