/* The numbers that a program logs, each under a name and with the step that it is of. */
#pragma once

#include "common/wire/protocol.h"

enum {
    GW_LOGGED_LIMIT = 64,
    GW_VALUE_NAME_BYTES = 64
};

/* Starts as zeros. A message may borrow `items`. */
typedef struct gw_values {
    Gw__Value **items; /* in the order in which their names first came */
    size_t count;
} gw_values;

/* Replaces the value of that name. A new name in a full list takes the place of the oldest value,
 * and fails if all are of this step. */
gw_status gw_values_set(gw_values *values, const char *name, double value, uint64_t step,
                        gw_error *error);

/* Sets each of `items`, and leaves out those that cannot be set. */
void gw_values_merge(gw_values *values, Gw__Value *const *items, size_t count);

/* Removes those of steps after `step`. */
void gw_values_rewind(gw_values *values, uint64_t step);

void gw_values_clear(gw_values *values);
