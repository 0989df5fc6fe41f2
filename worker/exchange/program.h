/* What a program that links the library says of itself, whether it is a fixed rank or elastic. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/session/session.h"
#include "worker/backend/module.h"

/* How often a wait asks whether to stop. */
#define GW_ASKING_MS 100

typedef struct gw_program_options {
    const char *coordinator, *tls;
    bool insecure;
    uint64_t connect_timeout_ms;
} gw_program_options;

/* Where the program's gradients lie, and how to ask it whether to stop. */
typedef struct gw_program {
    gw_staging *staging;
    const gw_backend_module *module;    /* if that lent the staging; or NULL */
    bool (*should_stop)(void *context); /* or NULL */
    void *context;
} gw_program;

/* Fills in the coordinator, the security and the patience, with the environment's help. The
 * credentials are the caller's to release. */
gw_status gw_program_describe_node(const gw_program_options *options, gw_node_options *node,
                                   gw_error *error);

/* Sets the staging and the module. Closing takes one that was never opened. */
gw_status gw_program_open(gw_program *program, const char *device, gw_error *error);
void gw_program_close(gw_program *program);

/* Fails if the program wants its wait to end. Hold no lock: it may call the library. */
gw_status gw_program_ask(const gw_program *program, gw_error *error);
