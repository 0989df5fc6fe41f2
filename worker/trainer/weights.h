/* A replica's weights on their way in and out, one tensor at a time through host memory. */
#pragma once

#include "common/wire/protocol.h"
#include "worker/trainer/inputs.h"

/* From model.from, or drawn from the seed. `*digest` lets workers compare what they read. */
gw_status gw_weights_load(gw_replica *replica, const gw_inputs *inputs, uint64_t seed,
                          uint64_t *digest, gw_error *error);

/* The SHA-256 of the tensors' bytes in their order. */
gw_status gw_weights_digest(const gw_replica *replica, gw_sha256_text *digest, gw_error *error);
