/* The code that computes the gradients: where they lie, and how to ask it whether to stop. */
#pragma once

#include "worker/backend/module.h"

/* How often a wait asks whether to stop. */
#define GW_ASKING_MS 100

typedef struct gw_caller {
    gw_staging *staging;
    const gw_backend_module *module;    /* the GPU module that opened the staging, or NULL */
    bool (*should_stop)(void *context); /* may be NULL */
    void *context;
    uint32_t threads; /* as in gw_exchange_options */
} gw_caller;

/* Sets the staging and the module for "cpu" or "cuda:N". A caller may be closed without having been
 * opened. */
gw_status gw_caller_open(gw_caller *caller, const char *device, gw_error *error);
void gw_caller_close(gw_caller *caller);

/* Fails if the caller wants its wait to end. Hold no lock, since it may call the library. */
gw_status gw_caller_ask(const gw_caller *caller, gw_error *error);
