/* A copy of this program that runs as a role, or a user's command. It leads a process group, and
 * never outlives this process. For the main thread, at whose end the kernel kills the child. */
#pragma once

#include <sys/types.h>

#include "common/rpc/address.h"

#define GW_CHILD_ARGUMENT_LIMIT 32

/* Starts as zeros, and may be started again once it has ended. */
typedef struct gw_child {
    pid_t pid;  /* 0 unless it runs */
    int output; /* its stdout while it runs, or -1 once that has ended */

    /* What the child has printed. */
    bool is_ready;
    gw_address address; /* where it listens */
    gw_error last_words;

    int exit_code; /* once it has ended; 128 and a signal's number if that has ended it */

    char line[2048];
    size_t line_length;
} gw_child;

/* `arguments` follow the program's name and end with NULL. Its stderr is appended to `log`. */
gw_status gw_child_start(gw_child *child, const char *const *arguments, const char *log,
                         gw_error *error);

/* Starts a command from the PATH, with no input. `outputs` get the ends from which its stdout and
 * stderr can be read without waiting. It counts as ready at once. */
gw_status gw_child_start_command(gw_child *child, char *const *command, char *const *environment,
                                 int outputs[2], gw_error *error);

/* Reads what the child has printed, without waiting. */
void gw_child_read_output(gw_child *child);

/* Returns whether the child has just ended, without waiting. `how` then says why: GW_INVALID if it
 * refused its input, and GW_UNREACHABLE if a signal ended it. */
bool gw_child_reap(gw_child *child, gw_error *how);

/* Both go to its group, and do nothing unless the child is running. Killing waits for it to end. */
void gw_child_signal(const gw_child *child, int number);
void gw_child_kill(gw_child *child);

/* From now on, descendants whose parent has ended become this process's children. */
void gw_orphans_adopt(void);

/* Reaps those that have ended, up to the first child for which `is_known` says yes. */
void gw_orphans_reap(bool (*is_known)(void *context, pid_t pid), void *context);

/* Kills every other child, and the orphans that this makes in turn. */
void gw_orphans_kill(bool (*is_known)(void *context, pid_t pid), void *context);
