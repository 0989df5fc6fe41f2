#include "worker/model/optimizer.h"

#include <math.h>

#include "common/base/exact_math.h"
#include "worker/model/muon.h"

void gw_replica_measure_gradient(gw_replica *replica) {
    replica->device->table->square_sum(replica->device, replica->gradients[0],
                                       replica->parameters->values, replica->square_sum);
}

static void run_adamw(gw_replica *replica, size_t first, size_t end, const gw_update *update) {
    double weight_decay = first < replica->parameters->decayed_values ? update->weight_decay : 0;
    gw_adamw step = {
        .count = end - first,
        .weights = replica->weights + first,
        .first_moments = replica->first_moments + first,
        .second_moments = replica->second_moments + first,
        .gradients = replica->gradients[0] + first,
        .bf16_weights = replica->bf16_weights ? replica->bf16_weights + first : NULL,
        .square_sum = replica->square_sum,
        .scalars = {
            .clip = (float)update->clip,
            .decay = (float)(1 - update->learning_rate * weight_decay),
            .one_minus_beta1 = (float)(1 - update->beta1),
            .beta2 = (float)update->beta2,
            .one_minus_beta2 = (float)(1 - update->beta2),
            .epsilon = (float)update->epsilon,
            .step_size =
                (float)(update->learning_rate / (1 - gw_exact_power(update->beta1, update->step))),
            .correction2_root = (float)sqrt(1 - gw_exact_power(update->beta2, update->step))}};
    replica->device->table->adamw(replica->device, &step);
}

typedef struct work {
    gw_replica *replica;
    const gw_update *update;
} work;

static void update_span(void *context, gw_parameter_span span) {
    gw_replica *replica = ((work *)context)->replica;
    const gw_update *update = ((work *)context)->update;
    if (gw_replica_uses_muon_for(replica, span.first_tensor))
        for (uint32_t tensor = span.first_tensor; tensor < span.end_tensor; tensor++)
            gw_muon_update(replica, tensor, update);
    else
        run_adamw(replica, span.first, span.end, update);
    if (update->updated)
        update->updated(update->context, span);
}

void gw_replica_update(gw_replica *replica, const gw_update *update) {
    const gw_parameters *all = replica->parameters;
    if (!replica->options.uses_muon && !update->updated) {
        run_adamw(replica, 0, all->decayed_values, update);
        run_adamw(replica, all->decayed_values, all->values, update);
    } else {
        gw_parameters_visit_spans(all, update_span, &(work){replica, update});
    }
}

static void blend(const gw_replica *replica, gw_blend terms) {
    replica->device->table->blend(replica->device, &terms);
}

void gw_replica_begin_round(gw_replica *local, const gw_replica *outer) {
    size_t count = outer->parameters->values;
    blend(local,
          (gw_blend){count, local->weights, 1, outer->weights, .bf16_out = local->bf16_weights});
    blend(local, (gw_blend){count, local->second_moments, 1, outer->second_moments});
    local->device->table->clear(local->device, local->first_moments, count * sizeof(float));
}

void gw_replica_measure_change(gw_replica *local, const gw_replica *outer, gw_parameter_span span) {
    size_t at = span.first;
    blend(local, (gw_blend){span.end - at, local->gradients[0] + at, 1, outer->weights + at, -1,
                            local->weights + at});
}

void gw_replica_end_round(gw_replica *outer, const gw_replica *means, double learning_rate,
                          double momentum) {
    size_t count = outer->parameters->values;
    float *change = means->gradients[0], *velocity = outer->first_moments;
    blend(outer, (gw_blend){count, velocity, (float)momentum, velocity, 1, change});
    blend(outer, (gw_blend){count, change, 1, change, (float)momentum, velocity});
    blend(outer, (gw_blend){count, outer->weights, 1, outer->weights, (float)-learning_rate, change,
                            outer->bf16_weights});
    blend(outer, (gw_blend){count, outer->second_moments, 1, means->second_moments});
}
