/* The process's timeline, in the JSON that Perfetto opens. Spans may be noted on any thread, which
 * allocates nothing and never waits for the disk. While there is no trace, each costs a load. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/numbers.h"

#define GW_TRACE_LIMIT_BYTES (256 * GW_MIB)

/* Replaces the file, unless a process is still tracing to it: then they share it. */
gw_status gw_trace_open(const char *path, const char *process_name, uint64_t limit_bytes,
                        gw_error *error);

/* Writes the spans that are left. Does nothing without a trace. */
void gw_trace_close(void);

/* A span's texts are literals that need no escapes. */
typedef struct gw_trace_span {
    const char *name;
    int64_t began_us;  /* from gw_trace_now_us, or gw_now_us */
    uint64_t step;     /* or 0 */
    const char *part;  /* "slot", "chunk", or NULL */
    uint32_t index;    /* of the slot or chunk */
    bool is_elsewhere; /* not this thread's work, so it may overlap any other span */
} gw_trace_span;

extern atomic_bool gw_trace_is_on;

void gw_trace_note(const gw_trace_span *span);

/* Returns 0 if there is no trace. */
static inline int64_t gw_trace_now_us(void) {
    return atomic_load_explicit(&gw_trace_is_on, memory_order_relaxed) ? gw_now_us() : 0;
}

/* Notes a span that ends now, from the members of a gw_trace_span. */
#define GW_TRACE(...)                                                                              \
    (atomic_load_explicit(&gw_trace_is_on, memory_order_relaxed)                                   \
         ? gw_trace_note(&(gw_trace_span){__VA_ARGS__})                                            \
         : (void)0)
