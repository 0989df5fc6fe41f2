/* A copy of this program that runs as a role, or a user's command. It leads a process group, and
 * never outlives this process. For the main thread, at whose end the kernel kills the child. */
#pragma once

#include <sys/types.h>

#include "common/rpc/address.h"

#define GW_CHILD_ARGUMENT_LIMIT 32

/* Starts as zeros, and may be started again once it has ended. */
typedef struct gw_child {
    pid_t pid;       /* 0 unless it runs */
    int output;      /* its stdout while it runs, or -1 once that has ended */
    bool is_command; /* `pid` is then its keeper's */

    /* What the child has printed. */
    bool is_ready;
    gw_address address; /* where it listens */
    gw_error last_words;

    int exit_code; /* once it has ended */

    char line[2048];
    size_t line_length;
} gw_child;

/* `arguments` follow the program's name and end with NULL. Its stderr is appended to `log`. */
gw_status gw_child_start(gw_child *child, const char *const *arguments, const char *log,
                         gw_error *error);

/* Starts a command from the PATH, under a keeper and with no input. `outputs` get the ends from
 * which its stdout and stderr can be read without waiting. It counts as ready at once. */
gw_status gw_child_start_command(gw_child *child, char *const *command, char *const *environment,
                                 int outputs[2], gw_error *error);

/* Reads what the child has printed, without waiting. */
void gw_child_read_output(gw_child *child);

/* Returns whether the child has just ended, without waiting. `how` then says why: GW_INVALID if it
 * refused its input, and GW_UNREACHABLE if a signal ended it. */
bool gw_child_reap(gw_child *child, gw_error *how);

/* For SIGTERM or SIGKILL, which also wake a child that was stopped. Both functions do nothing
 * unless the child is running. Killing waits for it to end. */
void gw_child_signal(const gw_child *child, int number);
void gw_child_kill(gw_child *child);
