/* A small process between `gradwire run` and a user's command, which adopts all of the command's
 * descendants and leaves none behind: not when the command ends, and not when `run` is killed. */
#pragma once

#include <signal.h>
#include <sys/types.h>

/* The argv[0] under which this program is a keeper. A signal to every process whose name has
 * "gradwire" misses it, as it misses the command. */
#define GW_KEEPER_NAME "gw-keeper"

#define GW_KEEPER_STOP SIGRTMIN       /* has it give the command one SIGTERM */
#define GW_KEEPER_KILL (SIGRTMIN + 1) /* has it kill everything */

#define GW_EXIT_SIGNAL 128

/* As a shell gives it: GW_EXIT_SIGNAL and a signal's number, if that has ended the process. */
int gw_exit_code(int wait_status);

/* Gives the command's exit code. This process must be a subreaper that leads its group, with every
 * signal blocked and the command as its child. */
int gw_keeper_run(pid_t command);
