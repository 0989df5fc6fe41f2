/* The code that computes the gradients: where they lie, and how to ask it whether to stop. */
#pragma once

#include <gradwire/gradwire.h>

#include "worker/backend/module.h"

/* How often a wait asks whether to stop. */
#define GW_ASKING_MS 100

typedef struct gw_caller {
    gw_staging *staging;
    const gw_backend_module *module;    /* the GPU module that opened the staging, or NULL */
    bool (*should_stop)(void *context); /* may be NULL */
    void *context;
    uint32_t threads;           /* as in gw_exchange_options */
    gw_value_type *value_types; /* [tensor], or NULL if all are fp32. The job never learns them */
} gw_caller;

/* Sets the staging and the module for "cpu" or "cuda:N", and the types from the manifest. A caller
 * may be closed without having been opened. */
gw_status gw_caller_open(gw_caller *caller, const char *device, const gw_tensor *manifest,
                         size_t tensor_count, gw_error *error);
void gw_caller_close(gw_caller *caller);

static inline gw_value_type gw_value_type_of(gw_element_type type) {
    return type == GW_BFLOAT16 ? GW_VALUE_BF16 : type == GW_FLOAT16 ? GW_VALUE_FP16 : GW_VALUE_FP32;
}

static inline gw_value_type gw_caller_value_type(const gw_caller *caller, size_t tensor) {
    return caller->value_types ? caller->value_types[tensor] : GW_VALUE_FP32;
}

/* Fails if the caller wants its wait to end. Hold no lock, since it may call the library. */
gw_status gw_caller_ask(const gw_caller *caller, gw_error *error);
