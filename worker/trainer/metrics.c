#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

void gw_trainer_measure(gw_trainer *trainer, const gw_step *step) {
    const gw_sampler *sampler = &trainer->sampler;
    const gw_device *device = trainer->device;
    uint64_t samples = gw_sampler_samples(sampler, step->number);
    trainer->runtime.metrics.tokens =
        (double)((samples - gw_sampler_samples(sampler, step->first_number - 1)) *
                 trainer->inputs.context);
    trainer->tokens = 0;
    for (uint64_t number = step->first_number; number <= step->number; number++)
        for (uint32_t turn = 0; turn < step->slot_count; turn++)
            trainer->tokens += gw_trainer_slot_tokens(trainer, number, step->slots[turn], false);
    trainer->steps = step->number - step->first_number + 1;

    Gw__Metrics *metrics = &trainer->runtime.metrics.last;
    gw_pool_statistics memory = gw_pool_measure(device->memory);
    metrics->epoch = (double)samples / (double)sampler->training->window_count;
    metrics->learning_rate = gw_learning_rate(trainer->settings, step->number);
    metrics->data_seconds = (double)trainer->data_us / 1e6;
    metrics->memory_reserved = memory.reserved_bytes;
    metrics->memory_in_use = memory.in_use_bytes;
    metrics->memory_peak = memory.peak_bytes;
    metrics->memory_fragmentation = memory.fragmentation;
    metrics->memory_driver_allocations = memory.driver_allocations;
    if (device->pinned_memory != device->memory)
        metrics->memory_driver_allocations +=
            gw_pool_measure(device->pinned_memory).driver_allocations;
}

static void count_exchange(gw_worker_metrics *metrics, const gw_statistics *now) {
    const gw_statistics *before = &metrics->counted;
    gw_figure_add(&metrics->raw_bytes, (double)(now->bytes_raw - before->bytes_raw));
    gw_figure_add(&metrics->sent_bytes, (double)(now->bytes_sent - before->bytes_sent));
    gw_figure_add(&metrics->received_bytes, (double)(now->bytes_received - before->bytes_received));
    gw_figure_add(&metrics->communication_s,
                  now->communication_seconds - before->communication_seconds);
    gw_figure_add(&metrics->exposed_s, now->exposed_seconds - before->exposed_seconds);
    gw_figure_set(&metrics->hidden_share, now->hidden_share);
    for (size_t bucket = 0; bucket < now->bucket_count; bucket++)
        gw_histogram_add(&metrics->buckets, now->bucket_seconds[bucket]);
    metrics->counted = *now;
}

static void count_times(gw_worker_metrics *metrics, const Gw__Metrics *step) {
    const double phases_s[] = {[GW_STEP_DATA] = step->data_seconds,
                               [GW_STEP_COMPUTE] = step->compute_seconds,
                               [GW_STEP_EXCHANGE] = step->exchange_seconds,
                               [GW_STEP_OPTIMIZER] = step->optimizer_seconds,
                               [GW_STEP_CHECKPOINT] = step->checkpoint_seconds};
    double total_s = 0;
    for (size_t phase = 0; phase < GW_STEP_PHASE_COUNT; phase++) {
        gw_figure_add(&metrics->phases_s[phase], phases_s[phase]);
        total_s += phases_s[phase];
    }
    gw_histogram_add(&metrics->steps, total_s);
}

/* Here and not for each page, since a pool's lock may be held while its driver allocates. */
static void measure_pool(const gw_trainer *trainer) {
    gw_worker_metrics *metrics = trainer->resources->metrics;
    gw_pool_statistics pool = gw_pool_measure(trainer->device->memory);
    gw_figure_set(&metrics->pool_reserved_bytes, (double)pool.reserved_bytes);
    gw_figure_set(&metrics->pool_in_use_bytes, (double)pool.in_use_bytes);
    gw_figure_set(&metrics->pool_peak_bytes, (double)pool.peak_bytes);
    gw_figure_set(&metrics->pool_fragmentation, pool.fragmentation);
}

static void name_job(void *context) {
    const gw_trainer *trainer = context;
    gw_format(trainer->resources->metrics->job_name, GW_NAME_BYTES, "%s", trainer->settings->name);
}

void gw_trainer_count_job(gw_trainer *trainer) {
    gw_loop_call(trainer->assignment->node->loop, name_job, trainer);
    trainer->resources->metrics->counted = (gw_statistics){0};
    measure_pool(trainer);
}

void gw_trainer_count_step(void *context, const Gw__Metrics *step) {
    gw_trainer *trainer = context;
    gw_worker_metrics *metrics = trainer->resources->metrics;
    count_exchange(metrics, gw_exchange_statistics(trainer->exchange));
    measure_pool(trainer);
    gw_figure_add(&metrics->applied_steps, (double)trainer->steps);
    gw_figure_add(&metrics->tokens, (double)trainer->tokens);
    gw_figure_set(&metrics->loss, step->loss);
    metrics->step = (double)step->step; /* whoever sees this sees the loss */
    count_times(metrics, step);
}

void gw_trainer_count_end(gw_trainer *trainer) {
    gw_figure_set(&trainer->resources->metrics->step, 0);
    measure_pool(trainer);
}

static void describe_job(const gw_worker_metrics *metrics, gw_page *page) {
    double step = metrics->step;
    const struct {
        const char *name, *help;
        double value;
    } figures[] = {{"gradwire_worker_step", "The last step that it applied.", step},
                   {"gradwire_worker_loss", "That step's loss, over all slots.", metrics->loss},
                   {"gradwire_worker_overlap_ratio",
                    "The share of communication behind compute, in this job.",
                    metrics->hidden_share}};
    for (size_t i = 0; i < GW_COUNT(figures); i++) {
        gw_page_family(page, figures[i].name, figures[i].help);
        if (step > 0)
            gw_page_sample(page, GW_LABELS("job_name", metrics->job_name), figures[i].value);
    }
}

void gw_worker_metrics_describe(const gw_worker_metrics *metrics, gw_page *page) {
    static const char *const phases[] = {"data", "compute", "exchange", "optimizer", "checkpoint"};
    describe_job(metrics, page);
    gw_page_value(page, "gradwire_worker_steps_total", "Steps that it applied.",
                  metrics->applied_steps);
    gw_page_value(page, "gradwire_worker_tokens_total", "Its slots' tokens in those steps.",
                  metrics->tokens);
    gw_page_histogram(page, "gradwire_worker_step_seconds",
                      "One such step, or a round of local steps.", &metrics->steps);
    gw_page_family(page, "gradwire_worker_phase_seconds_total", "Where their time went.");
    for (size_t phase = 0; phase < GW_STEP_PHASE_COUNT; phase++)
        gw_page_sample(page, GW_LABELS("phase", phases[phase]), metrics->phases_s[phase]);
    gw_page_histogram(page, "gradwire_worker_bucket_seconds",
                      "From a bucket's first byte leaving to its whole average.",
                      &metrics->buckets);
    gw_page_value(page, "gradwire_worker_raw_bytes_total", "Gradients sent, counted as fp32.",
                  metrics->raw_bytes);
    gw_page_value(page, "gradwire_worker_sent_bytes_total", "Gradients sent, as encoded.",
                  metrics->sent_bytes);
    gw_page_value(page, "gradwire_worker_received_bytes_total", "Averages received, as encoded.",
                  metrics->received_bytes);
    gw_page_value(page, "gradwire_worker_communication_seconds_total",
                  "Time in which a chunk was under way, or it waited.", metrics->communication_s);
    gw_page_value(page, "gradwire_worker_exposed_seconds_total", "The part that it spent waiting.",
                  metrics->exposed_s);
    gw_page_value(page, "gradwire_worker_pool_reserved_bytes", "Device memory in its pool.",
                  metrics->pool_reserved_bytes);
    gw_page_value(page, "gradwire_worker_pool_in_use_bytes", "What is in use of that.",
                  metrics->pool_in_use_bytes);
    gw_page_value(page, "gradwire_worker_pool_peak_bytes", "The most that was in use.",
                  metrics->pool_peak_bytes);
    gw_page_value(page, "gradwire_worker_pool_fragmentation_ratio",
                  "The share of its free memory outside the largest free block.",
                  metrics->pool_fragmentation);
}
