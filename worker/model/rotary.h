/* The angles of rotary positions, with the same bits on every machine. */
#pragma once

#include "worker/model/parameters.h"

/* `table` is [positions, head_width], as gw_rotation has it. */
void gw_rotary_fill(const gw_model_shape *shape, size_t positions, float *table);
