#include "cli/model/forecast.h"

#include <inttypes.h>

#include "cli/output.h"
#include "cli/view/words.h"
#include "common/codec/codec.h"
#include "worker/backend/select.h"
#include "worker/trainer/demands.h"

typedef struct forecast {
    uint64_t parameters, tensors, slots, tokens_per_step;
    gw_demands demands;
    uint64_t bytes_raw, bytes_sent; /* of one slot, in a step or a round */
} forecast;

/* Only attention's scratch depends on the kind of device. */
static gw_status measure_memory(const gw_settings *settings, const gw_inputs *inputs, forecast *f,
                                gw_error *error) {
    gw_device *device;
    gw_device_survey survey;
    GW_TRY(gw_device_open((gw_device_choice){GW_BACKEND_CPU, -1}, 1, &device, &survey, error));
    device->precision = (gw_precision)settings->train.precision;
    gw_status status = gw_demands_work_out(settings, f->slots, inputs, device, &f->demands, error);
    gw_device_destroy(device);
    return status;
}

static void print_json(const gw_settings *settings, const forecast *f) {
    const gw_demands *d = &f->demands;
    json_t *object =
        json_pack("{s:s, s:I, s:I, s:o, s:I, s:I, s:I}", "name", settings->name, "parameters",
                  (json_int_t)f->parameters, "tensors", (json_int_t)f->tensors, "steps",
                  d->steps ? json_integer((json_int_t)d->steps) : json_null(), "tokens_per_step",
                  (json_int_t)f->tokens_per_step, "slots", (json_int_t)f->slots, "micro_batch",
                  (json_int_t)d->micro_batch);
    json_object_set_new(object, "memory",
                        json_pack("{s:I, s:I, s:I}", "replica", (json_int_t)d->replica_bytes,
                                  "pass", (json_int_t)d->pass_bytes, "total",
                                  (json_int_t)d->replica_bytes + (json_int_t)d->pass_bytes));
    if (gw_settings_have_rounds(settings)) {
        json_object_set_new(object, "local_steps",
                            json_integer((json_int_t)settings->train.local_steps));
        json_object_set_new(json_object_get(object, "memory"), "local_steps",
                            json_integer((json_int_t)d->local_bytes));
    }
    json_object_set_new(
        object, "exchange",
        json_pack("{s:s, s:I, s:I}", "codec", gw_codec_names[settings->exchange.codec], "bytes_raw",
                  (json_int_t)f->bytes_raw, "bytes_sent", (json_int_t)f->bytes_sent));
    gw_print_json(object);
}

static void print_exchange(const gw_settings *settings, const forecast *f) {
    const char *codec = gw_codec_names[settings->exchange.codec];
    uint64_t steps =
        GW_MIN(settings->train.local_steps, f->demands.steps ? f->demands.steps : UINT64_MAX);
    double every_step = (double)steps * (double)(f->parameters * sizeof(float));
    if (steps > 1) {
        gw_print_row("exchange",
                     "%s a round of %" PRIu64 " steps from each slot, and to each worker (%s)",
                     gw_bytes_text((double)f->bytes_sent).text, steps, codec);
        gw_print_row("", "%.0f times less than fp32 at every step",
                     every_step / (double)f->bytes_sent);
    } else {
        gw_print_row("exchange", "%s a step from each slot, and to each worker (%s; %s as fp32)",
                     gw_bytes_text((double)f->bytes_sent).text, codec,
                     gw_bytes_text((double)f->bytes_raw).text);
    }
    gw_print_row("", "%s a %s into the servers together, if each slot has a host of its own",
                 gw_bytes_text((double)f->bytes_sent * (double)f->slots).text,
                 steps > 1 ? "round" : "step");
}

static void print_summary(const gw_settings *settings, const forecast *f) {
    const gw_demands *d = &f->demands;
    gw_print_row("job", "%s is valid, and was not submitted", settings->name);
    gw_print_row("parameters", "%s in %" PRIu64 " tensors", gw_count_text(f->parameters).text,
                 f->tensors);
    gw_print_row("steps", "%s, of %s tokens each",
                 d->steps ? gw_count_text(d->steps).text : "as many as the mounted data needs",
                 gw_count_text(f->tokens_per_step).text);
    gw_print_row("slots", "%" PRIu64 "%s", f->slots,
                 settings->train.slots ? "" : ", if it starts with workers.min workers");
    gw_print_row("memory", "%s on each worker's device",
                 gw_bytes_text((double)(d->replica_bytes + d->pass_bytes)).text);
    gw_print_row("", "%s for weights, gradients and the optimizer",
                 gw_bytes_text((double)d->replica_bytes).text);
    if (d->local_bytes)
        gw_print_row("", "%s of that for a slot's own copy during a round",
                     gw_bytes_text((double)d->local_bytes).text);
    gw_print_row("", "%s for a pass of %u sequence%s", gw_bytes_text((double)d->pass_bytes).text,
                 d->micro_batch, d->micro_batch == 1 ? "" : "s");
    print_exchange(settings, f);
}

gw_status gw_forecast_print(const gw_settings *settings, const gw_inputs *inputs, bool as_json,
                            gw_error *error) {
    const gw_parameters *all = &inputs->parameters;
    forecast f = {.tensors = all->tensor_count,
                  .slots = settings->train.slots
                               ? settings->train.slots
                               : GW_MIN(settings->workers.min, settings->train.batch),
                  .tokens_per_step = settings->train.batch * inputs->context};
    gw_coding coding = gw_coding_of((gw_codec)settings->exchange.codec, settings->exchange.ratio);
    for (uint32_t i = 0; i < f.tensors; i++) {
        size_t count = all->tensors[i].count;
        bool is_muon =
            settings->optimizer.kind == GW_OPTIMIZER_MUON && gw_parameters_is_block_matrix(all, i);
        size_t moments = gw_settings_have_rounds(settings) && !is_muon ? count : 0;
        f.parameters += count;
        f.bytes_raw += (count + moments) * sizeof(float);
        f.bytes_sent += gw_codec_bytes(coding, count) +
                        gw_codec_bytes(gw_coding_of_magnitudes(coding), moments);
    }
    GW_TRY(measure_memory(settings, inputs, &f, error));
    (as_json ? print_json : print_summary)(settings, &f);
    return GW_OK;
}
