/* A user's command as the workers of a local cluster: how many copies run, and with what. */
#pragma once

#include "cli/process/child.h"

#define GW_PROGRAM_COPY_LIMIT 64

typedef struct gw_program {
    char *const *command; /* ends with NULL */
    int gpus;             /* of which each copy gets one, in turn; or 0 */
    int output;           /* where the copies' standard output goes */
} gw_program;

/* Whether the command starts a process for each GPU by itself, as torchrun does. */
bool gw_program_is_launcher(char *const *command);

/* A name for its results: that of its script or module, or else of the command. */
void gw_program_name(char *const *command, char *name, size_t size);

/* Starts that copy, with the coordinator and its GPU in its environment. */
gw_status gw_program_start(const gw_program *program, uint32_t copy, const gw_address *coordinator,
                           gw_child *child, int outputs[2], gw_error *error);
