/* The CPU backend. Its operations are done when they return. */
#pragma once

#include "worker/backend/device.h"

gw_status gw_cpu_create(uint32_t threads, gw_device **device, gw_error *error);
