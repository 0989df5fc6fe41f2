/* TensorBoard's event files: records with checksums, each of which holds an Event message. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define GW_SCALAR_LIMIT 80

typedef struct gw_scalar {
    const char *tag; /* under 64 bytes */
    double value;
} gw_scalar;

/* Bytes to append to a file. */
typedef struct gw_events {
    uint8_t bytes[128 + 80 * GW_SCALAR_LIMIT];
    size_t size;
} gw_events;

/* A file's beginning. Readers forget what earlier files said of `first_step` and later ones. */
gw_events gw_events_begin(double time_s, uint64_t first_step);
gw_events gw_events_of_step(double time_s, uint64_t step, const gw_scalar *scalars, size_t count);
