/* What a backend that is loaded at run time exports, so that one program runs with or without its
 * libraries. It is private: a module works only with the program that it was built with. */
#pragma once

#include "worker/backend/device.h"

#define GW_CUDA_MODULE_FILE "libgradwire-cuda.so"
#define GW_MODULE_SYMBOL "gw_module"

typedef struct gw_backend_module {
    const char *version; /* Gradwire's */
    bool is_emulated;    /* then `auto` never takes it */

    /* Fails, saying why, unless there is at least one device. */
    gw_status (*count_devices)(int *count, gw_error *error);
    gw_status (*open)(int ordinal, gw_device **device, gw_error *error);
} gw_backend_module;
