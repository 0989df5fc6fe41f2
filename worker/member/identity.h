/* What makes a job the same job as the one that wrote a checkpoint. */
#pragma once

#include "common/formats/checkpoint.h"
#include "common/settings/setting_list.h"

/* Fills in the slots and the settings, and leaves the model and the digests empty. Free it with
 * gw_checkpoint_free, even after a failure. */
gw_status gw_identity_begin(gw_checkpoint *identity, Gw__Setting *const *given, size_t count,
                            const gw_settings *settings, gw_error *error);

/* Adds a fact to one of its objects. Returns 0, or -1 if memory ran out. */
int gw_identity_put(json_t *object, const char *key, const char *format, ...) GW_PRINTF(3);

/* Refuses another model, other data, or another order of the data, and says what changed. */
gw_status gw_identity_check(const gw_checkpoint *now, const gw_checkpoint *then, gw_error *error);

/* The other changes that have a bearing on the result; "" if there are none. */
void gw_identity_list_changes(const gw_checkpoint *now, const gw_checkpoint *then, char *out,
                              size_t size);
