#include "worker/model/replica.h"

#include "common/base/text.h"
#include "worker/model/muon.h"

static size_t carve(gw_replica *replica) {
    gw_carver carver = {.block = replica->memory};
    size_t values = replica->parameters->values;
    replica->weights = gw_carve(&carver, values, sizeof(float));
    replica->first_moments = gw_carve(&carver, values, sizeof(float));
    replica->second_moments = gw_carve(&carver, values, sizeof(float));
    for (unsigned i = 0; i < replica->options.gradient_blocks; i++)
        replica->gradients[i] = gw_carve(&carver, values, sizeof(float));
    if (replica->device->precision == GW_BF16)
        replica->bf16_weights = gw_carve(&carver, values, sizeof(uint16_t));
    replica->square_sum = gw_carve(&carver, 1, sizeof(double));
    replica->fingerprint = gw_carve(&carver, 1, sizeof(uint64_t));
    if (replica->options.uses_muon && !replica->options.is_outer)
        replica->scratch =
            gw_carve(&carver, gw_muon_scratch_bytes(replica->device, replica->parameters), 1);
    return carver.used_bytes;
}

size_t gw_replica_bytes(gw_device *device, const gw_parameters *parameters,
                        gw_replica_options options) {
    return carve(&(gw_replica){device, parameters, options});
}

gw_status gw_replica_init(gw_replica *replica, gw_device *device, const gw_parameters *parameters,
                          gw_replica_options options, gw_error *error) {
    *replica = (gw_replica){device, parameters, options};
    GW_TRY(
        gw_pool_allocate(device->memory, carve(replica), device->stream, &replica->memory, error));
    device->table->clear(device, replica->memory, carve(replica));
    return GW_OK;
}

void gw_replica_free(gw_replica *replica) {
    if (replica->memory)
        gw_device_release(replica->device, replica->memory);
    *replica = (gw_replica){0};
}

/* The inner optimizers' names are PyTorch's. */
bool gw_replica_name(const gw_replica *replica, gw_replica_block block, uint32_t tensor,
                     gw_stored_name *name) {
    bool is_muon = gw_replica_uses_muon_for(replica, tensor);
    const char *suffixes[] = {"",
                              replica->options.is_outer ? ".outer_momentum"
                              : is_muon                 ? ".momentum_buffer"
                                                        : ".exp_avg",
                              ".exp_avg_sq"};
    gw_format(name->text, sizeof name->text, "%s%s", replica->parameters->tensors[tensor].name,
              suffixes[block]);
    return block != GW_SECOND_MOMENTS || !is_muon;
}

gw_status gw_replica_write(gw_replica *replica, float *block, uint32_t index, const void *values,
                           gw_error *error) {
    gw_device *device = replica->device;
    const gw_parameter *tensor = &replica->parameters->tensors[index];
    float *to = block + tensor->offset;
    device->table->upload(device, to, values, tensor->count * sizeof(float));
    if (replica->bf16_weights && block == replica->weights)
        device->table->round_to_bf16(device, to, GW_ROUND_UP(tensor->count, GW_PARAMETER_ALIGNMENT),
                                     replica->bf16_weights + tensor->offset);
    return gw_device_finish(device, error);
}

gw_status gw_replica_read(const gw_replica *replica, uint32_t index, float *values,
                          gw_error *error) {
    const gw_parameter *tensor = &replica->parameters->tensors[index];
    replica->device->table->download(replica->device, values, replica->weights + tensor->offset,
                                     tensor->count * sizeof(float));
    return gw_device_finish(replica->device, error);
}

void gw_replica_clear_moments(gw_replica *replica) {
    gw_device *device = replica->device;
    size_t bytes = replica->parameters->values * sizeof(float);
    device->table->clear(device, replica->first_moments, bytes);
    device->table->clear(device, replica->second_moments, bytes);
}

/* Tensors that follow each other with no gap. */
typedef struct stretch {
    size_t first, end;
} stretch;

/* Words are numbered as if the blocks lay in a row. */
static void fingerprint_stretch(gw_replica *replica, stretch of, bool with_moments) {
    gw_device *device = replica->device;
    size_t count = of.end - of.first, values = replica->parameters->values;
    const float *blocks[] = {replica->weights, replica->first_moments, replica->second_moments};
    if (count == 0)
        return;
    for (size_t i = 0; i < (with_moments ? GW_COUNT(blocks) : 1); i++)
        device->table->fingerprint(device, blocks[i] + of.first, count, i * values + of.first,
                                   replica->fingerprint);
    if (replica->bf16_weights)
        device->table->fingerprint(device, replica->bf16_weights + of.first, GW_DIVIDE_UP(count, 2),
                                   GW_COUNT(blocks) * values + of.first / 2, replica->fingerprint);
}

/* Gaps are left out because loading tensors does not mend them. A usual model has hardly any, so
 * each of the block's three regions takes one or two operations. */
gw_status gw_replica_fingerprint(gw_replica *replica, bool with_moments, uint64_t *fingerprint,
                                 gw_error *error) {
    gw_device *device = replica->device;
    const gw_parameters *all = replica->parameters;
    stretch regions[3] = {0};
    device->table->clear(device, replica->fingerprint, sizeof *fingerprint);
    for (const gw_parameter *at = all->tensors; at < all->tensors + all->tensor_count; at++) {
        stretch *open =
            &regions[(at->offset >= all->matrix_values) + (at->offset >= all->decayed_values)];
        if (at->offset != open->end) {
            fingerprint_stretch(replica, *open, with_moments);
            open->first = at->offset;
        }
        open->end = at->offset + at->count;
    }
    for (size_t i = 0; i < GW_COUNT(regions); i++)
        fingerprint_stretch(replica, regions[i], with_moments);
    device->table->download(device, fingerprint, replica->fingerprint, sizeof *fingerprint);
    GW_TRY(gw_device_finish(device, error));
    *fingerprint += *fingerprint == 0;
    return GW_OK;
}
