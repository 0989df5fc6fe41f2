/* dump_gradients MODEL_DIR TOKENS SEQUENCES MICRO_BATCH DEVICE fp32|bf16 AUX_WEIGHT
 *
 * Runs a model over a file of uint32 windows. Writes the mean loss and the mean auxiliary loss as
 * doubles, and then each tensor's name on a line followed by its gradient, to stdout. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/backend/select.h"
#include "worker/model/decoder.h"
#include "worker/trainer/weights.h"

/* Static, so that the process's end is all the tidying up that this needs. */
static gw_device *device;
static gw_inputs inputs;
static gw_replica replica;
static gw_decoder *decoder;
static float *gradients;

static gw_status prepare(char **arguments, gw_error *error) {
    gw_device_choice choice;
    GW_TRY(gw_device_choice_parse(arguments[5], &choice, error));
    GW_TRY(gw_device_open(choice, 2, &device, &(gw_device_survey){0}, error));
    device->precision = strcmp(arguments[6], "bf16") == 0 ? GW_BF16 : GW_FP32;
    GW_TRY(gw_pretrained_open(&inputs.origin, arguments[1], error));
    GW_TRY(gw_parameters_init(&inputs.parameters, &inputs.origin.shape, error));
    GW_TRY(gw_pretrained_check(&inputs.origin, &inputs.parameters, error));
    GW_TRY(gw_replica_init(&replica, device, &inputs.parameters, (gw_replica_options){1}, error));
    return gw_weights_load(&replica, &inputs, 0, &(uint64_t){0}, error);
}

static gw_status run(char **arguments, gw_error *error) {
    gw_mapped_file file;
    GW_TRY(prepare(arguments, error));
    GW_TRY(gw_file_map(&file, arguments[2], error));
    uint32_t sequences = (uint32_t)strtoul(arguments[3], NULL, 10);
    uint32_t micro_batch = (uint32_t)strtoul(arguments[4], NULL, 10);
    uint32_t context = (uint32_t)(file.size / sizeof(uint32_t) / sequences - 1);
    GW_TRY(gw_decoder_create(device, &inputs.parameters, (size_t)micro_batch * context, GW_KEEP_ALL,
                             &decoder, error));
    uint32_t *windows = gw_device_allocate(device, file.size);
    double losses[2], *sums = gw_device_allocate(device, sizeof losses);
    device->table->upload(device, windows, file.bytes, file.size);
    device->table->clear(device, sums, sizeof losses);
    for (uint32_t first = 0; first < sequences; first += micro_batch)
        gw_decoder_run(decoder,
                       &(gw_pass){.tokens = {windows + (size_t)first * (context + 1),
                                             GW_MIN(micro_batch, sequences - first), context},
                                  .weights = replica.weights,
                                  .product_weights = gw_replica_product_weights(&replica),
                                  .loss_sum = &sums[0],
                                  .aux_sum = &sums[1],
                                  .aux_weight = strtof(arguments[7], NULL),
                                  .gradients = replica.gradients[0],
                                  .gradient_scale = 1 / (float)(sequences * context),
                                  .accumulate = first > 0,
                                  .first_sample = first});
    GW_TRY(GW_NEW(gradients, inputs.parameters.values, error));
    device->table->download(device, gradients, replica.gradients[0],
                            inputs.parameters.values * sizeof(float));
    device->table->download(device, losses, sums, sizeof losses);
    GW_TRY(gw_device_finish(device, error));

    for (size_t i = 0; i < GW_COUNT(losses); i++)
        losses[i] /= sequences * context;
    fwrite(losses, sizeof losses, 1, stdout);
    for (uint32_t i = 0; i < inputs.parameters.tensor_count; i++) {
        const gw_parameter *tensor = &inputs.parameters.tensors[i];
        puts(tensor->name);
        fwrite(gradients + tensor->offset, sizeof(float), tensor->count, stdout);
    }
    return GW_OK;
}

int main(int argc, char **argv) {
    gw_error error = {GW_INVALID, "wrong number of arguments"};
    if (argc == 8 && run(argv, &error) == GW_OK)
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
