#include "worker/runtime/step_metrics.h"

#include <math.h>

#include "common/base/numbers.h"

void gw_step_metrics_reset(gw_step_metrics *metrics, uint64_t loaded_step) {
    *metrics = (gw_step_metrics){GW__METRICS__INIT, NAN, loaded_step};
    metrics->last.gradient_norm = metrics->last.learning_rate = metrics->last.epoch = NAN;
}

static struct gw_step_end *end_of(gw_step_metrics *metrics, uint64_t commit) {
    return &metrics->ends[commit % GW_PACE_STEPS];
}

/* The first step warms everything up, so it is left out once there are others. */
static void add_pace(gw_step_metrics *metrics, uint64_t step, const gw_step_times *times) {
    uint64_t commit = ++metrics->commits;
    if (commit == 1)
        *end_of(metrics, 0) = (struct gw_step_end){metrics->loaded_step, times->began_us};
    struct gw_step_end now = {step, times->ended_us,
                              end_of(metrics, commit - 1)->tokens + metrics->tokens};
    const struct gw_step_end *then =
        end_of(metrics, commit - GW_CLAMP(commit - 1, 1, GW_PACE_STEPS - 1));
    double seconds = (double)GW_MAX(now.time_us - then->time_us, 1) / 1e6;
    metrics->last.seconds_per_step = seconds / (double)(step - then->step);
    metrics->last.tokens_per_second = (now.tokens - then->tokens) / seconds;
    *end_of(metrics, commit) = now;
}

void gw_step_metrics_add(gw_step_metrics *metrics, const gw_settings *settings, uint64_t step,
                         const gw_step_times *times, const gw_statistics *exchange) {
    Gw__Metrics *last = &metrics->last;
    last->step = step;
    last->logged =
        metrics->commits == 0 ||
        gw_round_reaches(gw_settings_rounds(settings), step, settings->train.log_every) ||
        step == settings->train.steps;
    add_pace(metrics, step, times);
    last->compute_seconds = GW_MAX(times->compute_seconds - last->data_seconds, 0);
    last->exchange_seconds = times->waited_seconds;
    last->optimizer_seconds = (double)(times->applied_us - times->committed_us) / 1e6;
    last->checkpoint_seconds = (double)(times->ended_us - times->applied_us) / 1e6;
    last->bytes_raw = exchange->bytes_raw;
    last->bytes_sent = exchange->bytes_sent;
    last->hidden_share = exchange->hidden_share;
}
