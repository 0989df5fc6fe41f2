/* Passes on what the copies of one program print, as if there were one: a line that another copy
 * has printed lately is left out, and so is a message that a restarted copy repeats on stderr.
 * For the main thread. All but creating and attaching take NULL. */
#pragma once

#include <poll.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

typedef struct gw_merged_output gw_merged_output;

/* For up to 64 copies. Their stdout goes to `output`, and their stderr to this process's. */
gw_status gw_merged_output_create(uint32_t copies, int output, gw_merged_output **merged,
                                  gw_error *error);
void gw_merged_output_destroy(gw_merged_output *merged);

/* Takes ownership of a new process's stdout and stderr. Detaching passes on what is left. */
void gw_merged_output_attach(gw_merged_output *merged, uint32_t copy, const int outputs[2]);
void gw_merged_output_detach(gw_merged_output *merged, uint32_t copy);

/* Fills in two entries for each copy, and returns their number. */
size_t gw_merged_output_watch(const gw_merged_output *merged, struct pollfd *watched);
void gw_merged_output_pass_on(gw_merged_output *merged);
