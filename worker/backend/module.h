/* What a backend that is loaded at run time exports, so that one program runs with or without its
 * libraries. It is private: a module works only with the release that it was built with. */
#pragma once

#include "common/codec/staging.h"

#define GW_CUDA_MODULE_FILE "libgradwire-cuda.so"
#define GW_MODULE_SYMBOL "gw_module"

struct gw_device;

typedef struct gw_backend_module {
    const char *version; /* Gradwire's */
    bool is_emulated;    /* then `auto` never takes it */

    /* Fails, saying why, unless there is at least one device. */
    gw_status (*count_devices)(int *count, gw_error *error);

    /* Fails, saying why, unless the trainer can compute on that one. It needs more than a
     * staging does: Ampere or later, and cuBLAS. */
    gw_status (*check_training)(int ordinal, gw_error *error);
    gw_status (*open)(int ordinal, struct gw_device **device, gw_error *error);

    /* For a program that computes by itself, and needs only its gradients moved. `follow` names the
     * stream of its work; at first that is the default one. Work on the stream that it leaves
     * precedes every later bucket. `show_averages` puts all that has been decoded before the later
     * work of the present stream, and of any that is named afterwards. Neither may run beside the
     * other, or beside the pushing thread's functions of the staging. */
    gw_status (*open_staging)(int ordinal, gw_staging **staging, gw_error *error);
    void (*follow)(gw_staging *staging, void *stream);
    void (*show_averages)(gw_staging *staging);
    void (*close_staging)(gw_staging *staging);
} gw_backend_module;

typedef enum gw_backend {
    GW_BACKEND_AUTO,
    GW_BACKEND_CPU,
    GW_BACKEND_CUDA
} gw_backend;

typedef struct gw_device_choice {
    gw_backend backend;
    int ordinal; /* of a GPU; -1 for any */
} gw_device_choice;

/* "auto", "cpu", "cuda" or "cuda:N". */
gw_status gw_device_choice_parse(const char *text, gw_device_choice *choice, gw_error *error);

/* Loads the CUDA module and counts its GPUs. Fails unless the choice is among them. */
gw_status gw_module_find_gpus(gw_device_choice choice, const gw_backend_module **module, int *count,
                              gw_error *error);
