#include <math.h>

#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

static bool is_logged(const gw_trainer *trainer, uint64_t step) {
    const gw_settings *settings = trainer->settings;
    return step == trainer->loaded_step + 1 || step % settings->train.log_every == 0 ||
           step == settings->train.steps;
}

/* Over recent steps, and without the first once there are others: it warms everything up. */
static void add_pace(Gw__Metrics *metrics, const gw_trainer *trainer, uint64_t step) {
    uint64_t span = GW_CLAMP(step - trainer->loaded_step - 1, 1, GW_PACE_STEPS - 1);
    int64_t elapsed_us = trainer->step_ends_us[step % GW_PACE_STEPS] -
                         trainer->step_ends_us[(step - span) % GW_PACE_STEPS];
    uint64_t samples = gw_itinerary_samples(&trainer->itinerary, step) -
                       gw_itinerary_samples(&trainer->itinerary, step - span);
    double seconds = (double)GW_MAX(elapsed_us, 1) / 1e6;
    metrics->seconds_per_step = seconds / (double)span;
    metrics->tokens_per_second = (double)(samples * trainer->inputs.context) / seconds;
}

static void add_times(Gw__Metrics *metrics, const gw_step_times *times) {
    metrics->data_seconds = (double)times->data_us / 1e6;
    metrics->compute_seconds = (double)gw_step_compute_us(times) / 1e6;
    metrics->exchange_seconds = (double)times->exchange_us / 1e6;
    metrics->optimizer_seconds = (double)times->optimizer_us / 1e6;
    metrics->checkpoint_seconds = (double)times->checkpoint_us / 1e6;
}

void gw_trainer_report_step(gw_trainer *trainer) {
    const gw_itinerary *itinerary = &trainer->itinerary;
    uint64_t step = trainer->last.step;
    if (step == 0)
        return;
    const gw_statistics *exchange = gw_exchange_statistics(trainer->exchange);
    gw_pool_statistics memory = gw_pool_measure(trainer->device->memory);
    Gw__Metrics metrics = GW__METRICS__INIT;
    metrics.step = step;
    metrics.logged = is_logged(trainer, step);
    metrics.is_validated = gw_itinerary_validates(itinerary, step);
    metrics.epoch =
        (double)gw_itinerary_samples(itinerary, step) / (double)itinerary->training->window_count;
    metrics.loss = trainer->last.loss;
    metrics.aux_loss = trainer->last.aux_loss;
    add_times(&metrics, &trainer->last.times);
    metrics.gradient_norm = sqrt(*gw_trainer_square_sum(trainer));
    metrics.learning_rate = gw_learning_rate(trainer->settings, step);
    add_pace(&metrics, trainer, step);
    metrics.bytes_raw = exchange->bytes_raw;
    metrics.bytes_sent = exchange->bytes_sent;
    metrics.hidden_share = exchange->hidden_share;
    metrics.memory_reserved = memory.reserved_bytes;
    metrics.memory_in_use = memory.in_use_bytes;
    metrics.memory_peak = memory.peak_bytes;
    metrics.memory_fragmentation = memory.fragmentation;
    metrics.memory_driver_allocations =
        memory.driver_allocations +
        (trainer->device->pinned_memory == trainer->device->memory
             ? 0
             : gw_pool_measure(trainer->device->pinned_memory).driver_allocations);
    gw_engagement_report(trainer->engagement, &metrics);
}

void gw_trainer_report_validation(gw_trainer *trainer, uint64_t step) {
    const gw_itinerary *itinerary = &trainer->itinerary;
    for (uint32_t turn = 0; turn < itinerary->slot_count; turn++) {
        Gw__SlotLoss loss = GW__SLOT_LOSS__INIT, *losses[] = {&loss};
        loss.slot = itinerary->slots[turn];
        loss.weight =
            gw_itinerary_share(itinerary, step, loss.slot, true).count * trainer->inputs.context;
        loss.loss = loss.weight ? trainer->readings[2 * (size_t)turn] / (double)loss.weight : 0;
        Gw__Evaluation evaluation = GW__EVALUATION__INIT;
        evaluation.job_id = trainer->engagement->assignment->job_id;
        evaluation.step = step;
        evaluation.losses = losses;
        evaluation.n_losses = 1;
        gw_engagement_send(trainer->engagement, GW_FROM_NODE(EVALUATION, evaluation, &evaluation));
    }
}
