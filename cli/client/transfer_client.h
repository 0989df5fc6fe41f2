/* What the commands that move artifacts share: a hub, a progress bar, and Ctrl-C. */
#pragma once

#include <signal.h>

#include "cli/command.h"
#include "cli/view/bar.h"
#include "common/artifact/transfer.h"

typedef struct gw_transfer_client {
    gw_invocation *invocation;
    gw_loop *loop;
    gw_hub *hub;
    sigset_t stops, earlier_mask;

    /* The transfer under way. */
    const gw_artifact_spec *spec;
    const char *title;
    gw_transfer *transfer;
    gw_artifact_status status;
    gw_bar bar;
    int64_t began_ms, said_ms;
    bool said_waiting, is_interrupted;
} gw_transfer_client;

/* Refuses a directory that a user could not receive into, before anything is waited for. */
gw_status gw_transfer_client_check_target(const char *directory, gw_error *error);

/* Listens if the command serves peers. Close the client even after a failure. */
gw_status gw_transfer_client_open(gw_transfer_client *client, gw_invocation *invocation,
                                  gw_error *error);
void gw_transfer_client_close(gw_transfer_client *client);

/* Begins a transfer, and shows its progress until it has reached `goal`. */
gw_status gw_transfer_client_run(gw_transfer_client *client, const char *title,
                                 const gw_artifact_spec *spec, gw_artifact_phase goal,
                                 gw_error *error);

/* Ends the transfer. Closing does so too. */
void gw_transfer_client_end(gw_transfer_client *client);

/* The whole of a command that moves one artifact: runs the transfer, and prints its result. A
 * shared artifact's receiver first stays until no peer needs its copy, or until Ctrl-C. */
gw_status gw_transfer_command_run(gw_invocation *invocation, const char *title,
                                  const gw_artifact_spec *spec, gw_error *error);

#define GW_TRANSFER_FLAGS(timeouts)                                                                \
    {"--timeout",                                                                                  \
     "TIME",                                                                                       \
     GW_FLAG_DURATION,                                                                             \
     &(timeouts).stall_ms,                                                                         \
     "how long the transfer may make no progress (default: 30s)",                                  \
     1000,                                                                                         \
     864e5},                                                                                       \
    {                                                                                              \
        "--min-rate", "BYTES", GW_FLAG_BYTES, &(timeouts).least_bytes_per_second,                  \
            "bytes a second; a transfer may take 45 s longer than at this rate (default: 1MiB)",   \
            1024, 0x1p40                                                                           \
    }
