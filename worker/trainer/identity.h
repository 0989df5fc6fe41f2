/* What makes a job the same job as the one that wrote a checkpoint. */
#pragma once

#include "common/formats/checkpoint.h"
#include "worker/trainer/inputs.h"

/* Fills in the slots, the settings, the model and the digests; free it with gw_checkpoint_free.
 * `origin_digest` is that of the weights from model.from. */
gw_status gw_identity_describe(gw_checkpoint *identity, const Gw__Assignment *assignment,
                               const gw_settings *settings, const gw_inputs *inputs,
                               uint64_t origin_digest, gw_error *error);

/* Refuses another model, other data, or another order of the data, and says what changed. */
gw_status gw_identity_check(const gw_checkpoint *now, const gw_checkpoint *then, gw_error *error);

/* The other changes that have a bearing on the result; "" if there are none. */
void gw_identity_list_changes(const gw_checkpoint *now, const gw_checkpoint *then, char *out,
                              size_t size);
