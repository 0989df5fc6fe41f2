/* Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration. It has the coefficients of
 * torch.optim.Muon, and twice the rate that "match_rms_adamw" gives there. */
#pragma once

#include "worker/model/optimizer.h"

/* What a replica needs beside its blocks. */
size_t gw_muon_scratch_bytes(const gw_device *device, const gw_parameters *parameters);

/* The momentum is the tensor's first moment. */
void gw_muon_update(gw_replica *replica, uint32_t tensor, const gw_update *update);
