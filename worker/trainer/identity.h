/* A job's identity, as far as the built-in trainer's model and data make it. */
#pragma once

#include "common/identity/identity.h"
#include "worker/data/verifier.h"
#include "worker/trainer/inputs.h"

/* Fills in the slots, the settings, the model and the digests; free it with gw_checkpoint_free.
 * `origin_digest` is that of the weights from model.from. */
gw_status gw_identity_describe(gw_checkpoint *identity, const Gw__Assignment *assignment,
                               const gw_settings *settings, const gw_inputs *inputs,
                               gw_data_digest data, uint64_t origin_digest, gw_error *error);

/* What the worker that wrote a checkpoint knew of its data; zeros if it does not say. */
gw_data_digest gw_identity_data_digest(const Gw__Checkpoint *checkpoint);
