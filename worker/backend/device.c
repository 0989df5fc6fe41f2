#include "worker/backend/device.h"

#include "common/base/numbers.h"

void gw_device_destroy(gw_device *device) {
    if (device)
        device->table->destroy(device);
}

gw_status gw_device_finish(gw_device *device, gw_error *error) {
    device->table->set_fence(device, GW_FENCE_COUNT - 1);
    return device->table->await_fence(device, GW_FENCE_COUNT - 1, error);
}

/* The first wait takes whatever fault is past. */
gw_status gw_device_check(gw_device *device, gw_error *error) {
    return gw_device_finish(device, error) == GW_OK ? GW_OK : gw_device_finish(device, error);
}

void gw_device_note_fault(gw_device *device, const gw_error *fault) {
    if (device->fault.status == GW_OK)
        device->fault = *fault;
}

gw_status gw_device_take_fault(gw_device *device, gw_error *error) {
    if (device->fault.status == GW_OK)
        return GW_OK;
    *error = device->fault;
    device->fault.status = GW_OK;
    return error->status;
}

void *gw_device_allocate(gw_device *device, size_t bytes) {
    void *memory;
    gw_error error;
    if (gw_pool_allocate(device->memory, bytes, device->stream, &memory, &error) != GW_OK)
        gw_device_note_fault(device, &error);
    return memory;
}

void gw_device_release(gw_device *device, void *memory) {
    gw_error error;
    if (gw_pool_release(device->memory, memory, device->stream, &error) != GW_OK)
        gw_device_note_fault(device, &error);
}

void *gw_carve(gw_carver *carver, size_t count, size_t item_bytes) {
    void *part = carver->block ? carver->block + carver->used_bytes : NULL;
    carver->used_bytes += GW_ROUND_UP(count * item_bytes, 256);
    return part;
}
