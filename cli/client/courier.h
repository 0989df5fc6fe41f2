/* What the commands that move artifacts share: a hub, a progress bar, and Ctrl-C. */
#pragma once

#include <signal.h>

#include "cli/command.h"
#include "cli/view/bar.h"
#include "common/artifact/transfer.h"

typedef struct gw_courier {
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
} gw_courier;

/* Refuses a directory that a user could not receive into, before anything is waited for. */
gw_status gw_courier_check_target(const char *directory, gw_error *error);

/* Listens if the command serves peers. Close it even after a failure. */
gw_status gw_courier_open(gw_courier *courier, gw_invocation *invocation, gw_error *error);
void gw_courier_close(gw_courier *courier);

/* Begins a transfer, and shows its progress until it has reached `goal`. */
gw_status gw_courier_carry(gw_courier *courier, const char *title, const gw_artifact_spec *spec,
                           gw_artifact_phase goal, gw_error *error);

/* Ends it. Closing does so too. */
void gw_courier_drop(gw_courier *courier);

/* Serves a whole artifact until no peer needs it, or until Ctrl-C. */
void gw_courier_linger(gw_courier *courier);

void gw_courier_print(const gw_courier *courier);

#define GW_TRANSFER_FLAGS(patience)                                                                \
    {"--timeout",                                                                                  \
     "TIME",                                                                                       \
     GW_FLAG_DURATION,                                                                             \
     &(patience).still_ms,                                                                         \
     "how long the transfer may make no progress (default: 30s)",                                  \
     1000,                                                                                         \
     864e5},                                                                                       \
    {                                                                                              \
        "--min-rate", "BYTES", GW_FLAG_BYTES, &(patience).least_bytes_per_second,                  \
            "a second; it may take 45 s and its size at this rate (default: 1MiB)", 1024, 0x1p40   \
    }
