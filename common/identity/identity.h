/* What makes a job the same job as the one that wrote a checkpoint. */
#pragma once

#include "common/formats/checkpoint.h"
#include "common/identity/description.h"

/* Fills in the slots and the settings, and leaves the model and the digests empty. Free it with
 * gw_checkpoint_free, even after a failure. */
gw_status gw_identity_begin(gw_checkpoint *identity, Gw__Setting *const *given, size_t count,
                            const gw_settings *settings, gw_error *error);

/* Adds a fact to one of its objects. Returns 0, or -1 if memory ran out. */
int gw_identity_put(json_t *object, const char *key, const char *format, ...) GW_PRINTF(3);

/* Adds a program's description, which may be NULL, to an identity that has none. */
gw_status gw_identity_add_description(gw_checkpoint *identity, const Gw__Description *description,
                                      gw_error *error);

/* What can be told from a job's settings alone, before a worker has read its model and data. */
void gw_identity_compare_settings(gw_change *change, const gw_checkpoint *then,
                                  const gw_settings *now);

/* All that differs between a checkpoint and a job with this identity and these settings. */
gw_status gw_identity_compare(gw_change *change, const gw_checkpoint *then,
                              const gw_checkpoint *now, const gw_settings *settings, gw_rerun rerun,
                              gw_error *error);
