/* The slot that a worker is training by itself during a round of local steps, and one more that it
 * has set aside. Driven by the device's thread. */
#pragma once

#include <gradwire/gradwire.h>

#include "worker/trainer/host_copy.h"

/* What is read back of one local step. */
typedef struct gw_local_readings {
    double loss_sum, aux_sum;
} gw_local_readings;

/* How far a slot has come. */
typedef struct gw_slot_position {
    uint64_t round; /* 0 for no slot */
    uint64_t next_step;
    uint32_t slot;
} gw_slot_position;

/* Starts as zeros. Free it even after a failure. */
typedef struct gw_local_slot {
    gw_replica replica;
    gw_slot_position position;
    gw_local_readings *readings; /* pinned: [step of the round] */
    size_t step_count;

    /* A fault interrupted this one, and the next plan put another slot before it. */
    struct {
        gw_slot_position position;
        gw_host_copy copy;
        gw_local_readings *readings;
    } parked;
} gw_local_slot;

gw_status gw_local_slot_init(gw_local_slot *local, gw_device *device,
                             const gw_parameters *parameters, gw_replica_options options,
                             size_t step_count, gw_error *error);

/* With `keeps_replica`, its memory stays allocated. */
void gw_local_slot_free(gw_local_slot *local, bool keeps_replica);

/* Makes one of the round's slots the present one: where it had stopped, or else as a copy of the
 * outer replica. An interrupted slot that comes later in this round is set aside if the host has
 * room for it. */
gw_status gw_local_slot_take_up(gw_local_slot *local, const gw_replica *outer, const gw_step *round,
                                uint32_t slot, gw_copy_progress progress, gw_error *error);

/* For a commit or a load, after which no unfinished slot is of any use. */
void gw_local_slot_forget(gw_local_slot *local);
