#include "tests/sim/model.h"

#include <math.h>
#include <string.h>

#include "common/base/random.h"
#include "common/base/text.h"
#include "common/wire/digest.h"
#include "tests/sim/world.h"

size_t sim_replica_bytes(const sim_model *model) {
    return 2 * model->values * sizeof(float);
}

static bool is_committed(const sim_model *model, uint64_t step) {
    return !model->local_steps || step % model->local_steps == 0 || step == model->steps;
}

uint64_t sim_step_before(const sim_model *model, uint64_t step) {
    while (!is_committed(model, --step)) {
    }
    return step;
}

uint64_t sim_step_after(const sim_model *model, uint64_t step) {
    while (!is_committed(model, ++step)) {
    }
    return step;
}

static size_t count_commits(const sim_model *model, uint64_t step) {
    SIM_REQUIRE(is_committed(model, step), "step %" PRIu64 " is within a round", step);
    return GW_DIVIDE_UP(step, GW_MAX(model->local_steps, 1));
}

/* With local steps, the last tensor stands for the second moments. */
static bool is_magnitude(const sim_model *model, uint32_t tensor) {
    return model->local_steps && tensor + 1 == model->tensor_count;
}

const float *sim_model_replica(const sim_model *model, uint64_t step) {
    return model->replicas + count_commits(model, step) * 2 * model->values;
}

static bool has_same_bits(const void *a, const void *b, size_t bytes) {
    return memcmp(a, b, bytes) == 0;
}

bool sim_model_is_replica(const sim_model *model, const float *replica, uint64_t step) {
    return step <= model->steps &&
           has_same_bits(replica, sim_model_replica(model, step), sim_replica_bytes(model));
}

bool sim_model_is_mean(const sim_model *model, const float *mean, uint64_t step) {
    return step <= model->steps &&
           has_same_bits(mean, model->means + count_commits(model, step) * model->values,
                         model->values * sizeof(float));
}

uint64_t sim_slot_weight(const sim_model *model, uint64_t step, uint32_t slot) {
    return gw_random(model->seed + step, slot) % 12 + (slot == 0);
}

double sim_slot_loss(const float *replica, uint32_t slot) {
    return (double)replica[0] + slot;
}

double sim_model_loss(const sim_model *model, uint64_t replica_step, uint64_t step) {
    double sum = 0, total = 0;
    for (uint32_t slot = 0; slot < model->slots; slot++) {
        double weight = (double)sim_slot_weight(model, step, slot);
        sum += weight * sim_slot_loss(sim_model_replica(model, replica_step), slot);
        total += weight;
    }
    return sum / total;
}

void sim_slot_gradient(const sim_model *model, const float *replica, uint64_t step, uint32_t slot,
                       uint32_t tensor, float *gradient) {
    uint32_t noise = (uint32_t)gw_random(gw_random(model->seed, step), slot) | 1;
    for (size_t i = model->offsets[tensor]; i < model->offsets[tensor + 1]; i++) {
        gradient[i] = replica[i] - (float)(int32_t)(noise * (uint32_t)(i + 1)) * 0x1p-31F;
        gradient[i] = is_magnitude(model, tensor) ? fabsf(gradient[i]) / 64 : gradient[i];
    }
}

void sim_replica_update(const sim_model *model, float *replica, const float *mean) {
    float *moments = replica + model->values;
    for (size_t i = 0; i < model->values; i++) {
        moments[i] = 0.75F * moments[i] + mean[i];
        replica[i] -= 0.125F * moments[i];
    }
}

uint64_t sim_replica_fingerprint(const sim_model *model, const float *replica, bool has_moments) {
    return gw_digest_memory(replica, sim_replica_bytes(model) / (has_moments ? 1 : 2), 0) | 1;
}

gw_sha256_text sim_replica_digest(const sim_model *model, const float *replica) {
    gw_sha256_text digest;
    gw_piece weights = {(const uint8_t *)replica, model->values * sizeof(float)};
    SIM_MUST(gw_sha256_text_of(weights, &digest, &error));
    return digest;
}

static void describe_tensors(sim_model *model) {
    gw_short_text *names = sim_new(model->tensor_count, sizeof *names);
    model->manifest = sim_new(model->tensor_count, sizeof(gw_tensor));
    model->offsets = sim_new(model->tensor_count + 1, sizeof(size_t));
    for (uint32_t i = 0; i < model->tensor_count; i++) {

        gw_format(names[i].text, sizeof names[i].text, "t%u", i);
        model->manifest[i] = (gw_tensor){names[i].text,
                                         is_magnitude(model, i) ? GW_FLOAT32_MAGNITUDE : GW_FLOAT32,
                                         1,
                                         {model->sizes[i]}};
        model->values = model->offsets[i + 1] = model->offsets[i] + model->sizes[i];
    }
}

typedef struct workspace {
    float *leaves; /* [slot][value]: each slot's part of the sum */
    float *next_residual;
    float *residuals; /* [slot][value]: what topk has yet to send */
    uint8_t *encoded;
} workspace;

static gw_codec codec_of(const sim_model *model, uint32_t tensor) {
    return is_magnitude(model, tensor) && model->codec != GW_CODEC_NONE ? GW_CODEC_LOG8
                                                                        : model->codec;
}

/* Leaves what the other side of the wire would decode, a whole tensor at a time. */
static void round_as_sent(const sim_model *model, float *values, uint64_t step, uint32_t slot,
                          const workspace *work) {
    float *residual = slot != GW_RESULT_SLOT && model->codec == GW_CODEC_TOPK
                          ? work->residuals + slot * model->values
                          : NULL;
    for (uint32_t tensor = 0; tensor < model->tensor_count; tensor++) {
        gw_coding coding = gw_coding_of(codec_of(model, tensor), GW_DEFAULT_RATIO);
        coding = slot == GW_RESULT_SLOT ? gw_coding_of_mean(coding, model->slots) : coding;
        size_t offset = model->offsets[tensor];
        gw_run run = {values + offset, model->sizes[tensor],
                      gw_rounding_key(model->seed, step, slot, tensor)};
        if (slot != GW_RESULT_SLOT && gw_codec_folds_weight(coding.codec))
            run.weight = (float)sim_slot_weight(model, step, slot);
        if (residual) {
            run.residual = residual + offset;
            run.next_residual = work->next_residual + offset;
        }
        gw_piece encoded = {work->encoded, gw_codec_bytes(coding, run.count)};
        gw_reader reader = gw_reader_of(&encoded);
        gw_codec_encode(coding, &run, work->encoded);
        gw_codec_decode(coding, &reader, &run);
    }
    if (residual && sim_slot_weight(model, step, slot) > 0)
        memcpy(residual, work->next_residual, model->values * sizeof(float));
}

static void run_step(sim_model *model, uint64_t step, const workspace *work) {
    float *replica = model->replicas + count_commits(model, step) * 2 * model->values;
    float *mean = model->means + count_commits(model, step) * model->values, total = 0;
    memcpy(replica, sim_model_replica(model, sim_step_before(model, step)),
           sim_replica_bytes(model));
    for (uint32_t slot = 0; slot < model->slots; slot++) {
        float weight = (float)sim_slot_weight(model, step, slot);
        float *leaf = work->leaves + slot * model->values;
        for (uint32_t tensor = 0; tensor < model->tensor_count; tensor++)
            sim_slot_gradient(model, replica, step, slot, tensor, leaf);
        round_as_sent(model, leaf, step, slot, work);
        for (uint32_t tensor = 0; tensor < model->tensor_count; tensor++) {
            float factor =
                weight > 0 && gw_codec_folds_weight(codec_of(model, tensor)) ? 1 : weight;
            for (size_t i = model->offsets[tensor]; i < model->offsets[tensor + 1]; i++)
                leaf[i] = 0 + factor * leaf[i];
        }
        total += weight;
    }
    /* Neighbours are added in pairs, then the pairs in pairs, and so on. */
    for (size_t distance = 1; distance < model->slots; distance *= 2)
        for (size_t left = 0; left + distance < model->slots; left += 2 * distance)
            for (size_t i = left * model->values; i < (left + 1) * model->values; i++)
                work->leaves[i] += work->leaves[i + distance * model->values];
    memcpy(mean, work->leaves, model->values * sizeof(float));
    for (size_t i = 0; i < model->values; i++)
        mean[i] /= total;
    round_as_sent(model, mean, step, GW_RESULT_SLOT, work);
    sim_replica_update(model, replica, mean);
}

void sim_model_prepare(sim_model *model) {
    describe_tensors(model);
    model->replicas = sim_new(count_commits(model, model->steps) + 1, sim_replica_bytes(model));
    model->means = sim_new(count_commits(model, model->steps) + 1, model->values * sizeof(float));
    for (size_t i = 0; i < model->values; i++)
        model->replicas[i] = (float)gw_random_unit(model->seed, i);
    workspace work = {sim_new(model->slots * model->values, sizeof(float)),
                      sim_new(model->values, sizeof(float)),
                      sim_new(model->slots * model->values, sizeof(float)),
                      sim_new(model->values + GW_BLOCK_VALUES, sizeof(float))};
    for (uint64_t step = 0; step < model->steps;)
        run_step(model, step = sim_step_after(model, step), &work);
}
