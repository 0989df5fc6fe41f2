#include <inttypes.h>
#include <math.h>

#include "cli/model/local_model.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/model/decoder.h"

#define USUAL_PASS_TOKENS 1024
#define PROGRESS_EVERY_MS 10000

typedef struct evaluation {
    gw_local_model model;
    uint32_t batch;
    gw_decoder *decoder;
    uint32_t *windows, *device_windows; /* [batch, context + 1] */
    double *device_loss_sum;
} evaluation;

static gw_status prepare(evaluation *work, uint64_t asked_batch, gw_error *error) {
    const gw_inputs *inputs = &work->model.inputs;
    gw_device *device = work->model.device;
    uint64_t batch = asked_batch ? asked_batch : GW_DIVIDE_UP(USUAL_PASS_TOKENS, inputs->context);
    work->batch = (uint32_t)GW_MIN(batch, inputs->training.window_count);
    size_t rows = (size_t)work->batch * inputs->context, tokens = rows + work->batch;
    if (rows > GW_PASS_TOKEN_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "a pass of %zu tokens is over the limit of 2^24: lower --batch", rows);
    GW_TRY(gw_local_model_load(&work->model, error));
    size_t bytes = gw_decoder_bytes(device, &inputs->parameters.shape, work->batch, inputs->context,
                                    GW_KEEP_INPUTS);
    uint64_t free_bytes = device->table->free_bytes(device);
    if (bytes > free_bytes)
        return gw_fail(error, GW_EXHAUSTED,
                       "a pass of %zu tokens needs %s on %s, and %s is free: lower %s", rows,
                       gw_bytes_text((double)bytes).text, device->kind,
                       gw_bytes_text((double)free_bytes).text,
                       bytes / work->batch <= free_bytes ? "--batch" : "--context");
    GW_TRY(gw_decoder_create(device, &inputs->parameters, rows, GW_KEEP_INPUTS, &work->decoder,
                             error));
    GW_TRY(GW_NEW(work->windows, tokens, error));
    work->device_windows = gw_device_allocate(device, tokens * sizeof(uint32_t));
    work->device_loss_sum = gw_device_allocate(device, sizeof(double));
    return gw_device_finish(device, error);
}

static void release(evaluation *work) {
    gw_decoder_destroy(work->decoder);
    free(work->windows);
    if (work->model.device) {
        gw_device_release(work->model.device, work->device_windows);
        gw_device_release(work->model.device, work->device_loss_sum);
    }
    gw_local_model_close(&work->model);
}

/* Adds the losses of `count` more windows to `*loss_sum`. */
static gw_status run_pass(evaluation *work, uint64_t first, uint32_t count, double *loss_sum,
                          gw_error *error) {
    gw_device *device = work->model.device;
    const gw_inputs *inputs = &work->model.inputs;
    size_t stride = (size_t)inputs->context + 1;
    for (uint32_t i = 0; i < count; i++)
        GW_TRY(gw_corpus_read(&inputs->training, first + i, work->windows + i * stride, error));
    device->table->upload(device, work->device_windows, work->windows,
                          count * stride * sizeof(uint32_t));
    gw_decoder_run(work->decoder,
                   &(gw_pass){.tokens = {work->device_windows, count, inputs->context},
                              .weights = work->model.weights,
                              .product_weights = gw_local_product_weights(&work->model),
                              .loss_sum = work->device_loss_sum});
    device->table->download(device, loss_sum, work->device_loss_sum, sizeof(double));
    return gw_device_finish(device, error);
}

static gw_status measure(evaluation *work, double *loss, gw_error *error) {
    const gw_inputs *inputs = &work->model.inputs;
    uint64_t windows = inputs->training.window_count;
    int64_t logged_ms = gw_now_ms();
    work->model.device->table->clear(work->model.device, work->device_loss_sum, sizeof(double));
    for (uint64_t done = 0; done < windows;) {
        uint32_t count = (uint32_t)GW_MIN(work->batch, windows - done);
        double sum;
        GW_TRY(run_pass(work, done, count, &sum, error));
        if (!isfinite(sum))
            return gw_fail(error, GW_FAILED,
                           "the loss is not finite: the weights hold a NaN, or are far too large");
        done += count;
        *loss = sum / (double)(done * inputs->context);
        if (gw_now_ms() - logged_ms < PROGRESS_EVERY_MS)
            continue;
        logged_ms = gw_now_ms();
        gw_log(GW_LOG_INFO, "%" PRIu64 " of %" PRIu64 " windows, with a loss of %.4f so far", done,
               windows, *loss);
    }
    return GW_OK;
}

static void print_result(const gw_inputs *inputs, double loss, bool json) {
    uint64_t tokens = inputs->training.window_count * inputs->context;
    if (json)
        gw_print_json(json_pack("{s:f, s:o, s:I, s:i}", "loss", loss, "perplexity",
                                gw_json_number(exp(loss)), "tokens", (json_int_t)tokens, "context",
                                inputs->context));
    else
        printf("loss %.6f, perplexity %.6g, over %" PRIu64 " tokens with a context of %u\n", loss,
               exp(loss), tokens, inputs->context);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_local_options options = {0};
    uint64_t batch = 0;
    const gw_flag flags[] = {GW_LOCAL_MODEL_FLAGS(options),
                             {"--data", "FILE", GW_FLAG_TEXT, &options.data,
                              "text or tokens: a file, a directory or a glob", .required = true},
                             {"--format", "F", GW_FLAG_TEXT, &options.format,
                              "text, u16, u32, llmc or npy (default: detected)"},
                             {"--batch", "N", GW_FLAG_COUNT, &batch,
                              "sequences in one pass (default: enough for 1024 tokens)", 1,
                              1 << 20},
                             {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    evaluation work = {0};
    double loss = 0;
    gw_status status = gw_local_model_open(&work.model, &options, error);
    if (status == GW_OK)
        status = prepare(&work, batch, error);
    if (status == GW_OK)
        status = measure(&work, &loss, error);
    if (status == GW_OK)
        print_result(&work.model.inputs, loss, invocation->json);
    release(&work);
    return status;
}

const gw_command gw_eval_command = {"eval", "Measure a model's loss and perplexity on some data",
                                    GW_COMMAND_LOCAL, .run = run};
