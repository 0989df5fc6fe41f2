#include "worker/trainer/demands.h"

#include "worker/model/decoder.h"
#include "worker/model/replica.h"

#define STEP_LIMIT 10000000000ULL

gw_status gw_demands_work_out(const gw_settings *settings, uint64_t slots, const gw_inputs *inputs,
                              gw_device *device, gw_demands *demands, gw_error *error) {
    uint64_t batch = settings->train.batch, windows = inputs->training.window_count;
    if (windows && settings->train.epochs > STEP_LIMIT * batch / windows)
        return gw_fail(error, GW_INVALID, "train.epochs: that would be over 10^10 steps");
    uint64_t samples = settings->train.epochs * windows, share = GW_DIVIDE_UP(batch, slots);
    uint64_t asked = settings->train.micro_batch ? settings->train.micro_batch : share;
    uint32_t micro_batch = (uint32_t)GW_MIN(asked, share);
    size_t rows = (size_t)micro_batch * inputs->context;
    if (rows > GW_PASS_TOKEN_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "a pass of %zu tokens is over the limit of 2^24: lower train.micro_batch",
                       rows);
    bool has_two_gradients = slots > 1; /* any worker may come to hold two slots */
    *demands = (gw_demands){
        .steps = samples ? GW_DIVIDE_UP(samples, batch) : settings->train.steps,
        .samples = samples,
        .micro_batch = micro_batch,
        .has_two_gradients = has_two_gradients,
        .replica_bytes = gw_replica_bytes(device, &inputs->parameters, has_two_gradients),
        .pass_bytes =
            gw_decoder_bytes(device, &inputs->parameters.shape, micro_batch, inputs->context)};
    return GW_OK;
}
