#include "worker/trainer/local_slot.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/model/optimizer.h"

static size_t readings_bytes(const gw_local_slot *local) {
    return local->step_count * sizeof *local->readings;
}

gw_status gw_local_slot_init(gw_local_slot *local, gw_device *device,
                             const gw_parameters *parameters, gw_replica_options options,
                             size_t step_count, gw_error *error) {
    local->step_count = step_count;
    GW_TRY(gw_replica_init(&local->replica, device, parameters, options, error));
    GW_TRY(GW_NEW(local->parked.readings, step_count, error));
    return gw_pool_allocate(device->pinned_memory, readings_bytes(local), device->stream,
                            (void **)&local->readings, error);
}

static void drop_parked(gw_local_slot *local) {
    gw_host_copy_free(&local->parked.copy);
    local->parked.position.round = 0;
}

void gw_local_slot_free(gw_local_slot *local, bool keeps_replica) {
    gw_device *device = local->replica.device;
    gw_error error;
    drop_parked(local);
    free(local->parked.readings);
    if (local->readings)
        GW_ASSERT(gw_pool_release(device->pinned_memory, local->readings, device->stream, &error) ==
                  GW_OK);
    if (!keeps_replica)
        gw_replica_free(&local->replica);
}

void gw_local_slot_forget(gw_local_slot *local) {
    local->position.round = 0;
    drop_parked(local);
}

static bool is_at(gw_slot_position position, const gw_step *round, uint32_t slot) {
    return position.round == round->number && position.slot == slot;
}

static bool is_wanted(gw_slot_position position, const gw_step *round) {
    for (uint32_t turn = 0; turn < round->slot_count; turn++)
        if (is_at(position, round, round->slots[turn]))
            return position.next_step > round->first_number;
    return false;
}

static gw_status park(gw_local_slot *local, gw_copy_progress progress, gw_error *error) {
    gw_error no_room;
    drop_parked(local);
    if (gw_host_copy_init(&local->parked.copy, &local->replica, &no_room) != GW_OK) {
        drop_parked(local);
        return GW_OK;
    }
    GW_TRY(gw_host_copy_take(&local->parked.copy, &local->replica, progress, error));
    memcpy(local->parked.readings, local->readings, readings_bytes(local));
    local->parked.position = local->position;
    return GW_OK;
}

static gw_status unpark(gw_local_slot *local, gw_copy_progress progress, gw_error *error) {
    const gw_host_copy *copy = &local->parked.copy;
    local->position.round = 0;
    GW_TRY(gw_host_copy_restore(
        &local->replica, (gw_piece){copy->weights.bytes, copy->weights.size},
        (gw_piece){copy->optimizer.bytes, copy->optimizer.size}, progress, error));
    memcpy(local->readings, local->parked.readings, readings_bytes(local));
    local->position = local->parked.position;
    drop_parked(local);
    return GW_OK;
}

gw_status gw_local_slot_take_up(gw_local_slot *local, const gw_replica *outer, const gw_step *round,
                                uint32_t slot, gw_copy_progress progress, gw_error *error) {
    if (is_at(local->position, round, slot))
        return GW_OK;
    if (is_at(local->parked.position, round, slot))
        return unpark(local, progress, error);
    if (is_wanted(local->position, round) && !is_wanted(local->parked.position, round))
        GW_TRY(park(local, progress, error));
    gw_replica_begin_round(&local->replica, outer);
    local->position = (gw_slot_position){round->number, round->first_number, slot};
    return GW_OK;
}
