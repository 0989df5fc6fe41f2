/* Describing faults and passing them up. */
#pragma once

#include <gradwire/status.h>

#define GW_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void gw_error_set(gw_error *error, gw_status status, const char *format, ...) GW_PRINTF(3);
void gw_error_prefix(gw_error *error, const char *format, ...) GW_PRINTF(2);

/* Sets a fault's message, and evaluates to `status`. A macro, so that analysers see the value. */
#define gw_fail(error, status, ...) (gw_error_set(error, status, __VA_ARGS__), (gw_status)(status))

/* Puts "context: " before a fault's message, and evaluates to its status. */
#define gw_fail_within(error, ...) (gw_error_prefix(error, __VA_ARGS__), gw_error_status(error))

/* The status of a fault that has been set: never GW_OK. */
static inline gw_status gw_error_status(const gw_error *error) {
    return error->status == GW_OK ? GW_FAILED : error->status;
}

#define GW_TRY(call)                                                                               \
    do {                                                                                           \
        gw_status tried_ = (call);                                                                 \
        if (tried_ != GW_OK)                                                                       \
            return tried_;                                                                         \
    } while (0)

/* For broken invariants only, never for input. Kept in release builds. */
#define GW_ASSERT(condition)                                                                       \
    ((condition) ? (void)0 : gw_assertion_failed(#condition, __FILE__, __LINE__))

void gw_assertion_failed(const char *condition, const char *file, int line)
    __attribute__((noreturn));
