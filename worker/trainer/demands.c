#include "worker/trainer/demands.h"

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
    bool has_rounds = gw_settings_have_rounds(settings);
    bool uses_muon = settings->optimizer.kind == GW_OPTIMIZER_MUON;
    /* Any worker may come to hold two slots. With local steps, only the slot's copy has gradients.
     */
    gw_replica_options replica = {has_rounds ? 0 : slots > 1 ? 2 : 1, uses_muon, has_rounds};
    gw_replica_options local = {1, uses_muon};
    size_t local_bytes = has_rounds ? gw_replica_bytes(device, &inputs->parameters, local) : 0;
    gw_keeping keeping = (gw_keeping)settings->train.recompute;
    *demands = (gw_demands){
        .steps = samples ? GW_DIVIDE_UP(samples, batch) : settings->train.steps,
        .samples = samples,
        .micro_batch = micro_batch,
        .keeping = keeping,
        .replica = replica,
        .local_replica = local,
        .local_bytes = local_bytes,
        .replica_bytes = gw_replica_bytes(device, &inputs->parameters, replica) + local_bytes,
        .pass_bytes = gw_decoder_bytes(device, &inputs->parameters.shape, micro_batch,
                                       inputs->context, keeping)};
    return GW_OK;
}

static const char *remedy(const gw_demands *d, const gw_inputs *inputs, gw_device *device,
                          uint64_t free_bytes) {
    if (d->replica_bytes >= free_bytes)
        return "lower model.width or model.layers";
    const gw_model_shape *shape = &inputs->parameters.shape;
    uint64_t room = free_bytes - d->replica_bytes;
    size_t recomputed =
        gw_decoder_bytes(device, shape, d->micro_batch, inputs->context, GW_KEEP_INPUTS);
    bool recomputing_fits = recomputed < d->pass_bytes && recomputed <= room;
    if (d->micro_batch > 1 &&
        gw_decoder_bytes(device, shape, 1, inputs->context, d->keeping) <= room)
        return recomputing_fits ? "lower train.micro_batch, or set train.recompute to true"
                                : "lower train.micro_batch";
    if (recomputing_fits)
        return "set train.recompute to true";
    if (d->micro_batch > 1 &&
        gw_decoder_bytes(device, shape, 1, inputs->context, GW_KEEP_INPUTS) <= room)
        return "lower train.micro_batch and set train.recompute to true";
    return "lower model.context";
}

gw_status gw_demands_refuse(const gw_demands *d, const gw_inputs *inputs, gw_device *device,
                            uint64_t free_bytes, gw_error *error) {
    return gw_fail(error, GW_EXHAUSTED,
                   "the model does not fit on %s: it needs %s (%s for weights, gradients and the "
                   "optimizer, and %s for a pass of %u sequences), and %s is free: %s",
                   device->kind, gw_bytes_text((double)(d->replica_bytes + d->pass_bytes)).text,
                   gw_bytes_text((double)d->replica_bytes).text,
                   gw_bytes_text((double)d->pass_bytes).text, d->micro_batch,
                   gw_bytes_text((double)free_bytes).text, remedy(d, inputs, device, free_bytes));
}
