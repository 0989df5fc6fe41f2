/* Reading and writing the values that people type and read. Independent of the locale. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

/* Like snprintf, but the result is one printable line of whole UTF-8 characters, whatever the
 * arguments held: text from peers ends up in logs, terminals, JSON and protobuf strings. */
void gw_format(char *out, size_t out_bytes, const char *format, ...) GW_PRINTF(3);
void gw_format_list(char *out, size_t out_bytes, const char *format, va_list arguments);
void gw_append(char *out, size_t out_bytes, const char *format, ...) GW_PRINTF(3);

/* Returned by value, so that `gw_bytes_text(n).text` can be a printf argument. */
typedef struct gw_short_text {
    char text[32];
} gw_short_text;

gw_short_text gw_bytes_text(double bytes);      /* "1.5 MiB" */
gw_short_text gw_duration_text(double seconds); /* "4.1 s", "3m07s", "2h05m" */

/* Each takes the whole text or returns false. */
bool gw_parse_number(const char *text, double *value);       /* "3e-4"; finite only */
bool gw_parse_integer(const char *text, uint64_t *value);    /* "2000", "2_000", "2e3" */
bool gw_parse_bytes(const char *text, uint64_t *bytes);      /* "25MB", "25 MiB", "4096" */
bool gw_parse_duration(const char *text, uint64_t *time_ms); /* "30", "30s", "500 ms", "2m" */

/* Finds the candidate that a mistyped word most likely meant. */
typedef struct gw_suggestion {
    const char *typed;
    const char *best; /* NULL while no candidate has been close */
    size_t distance;
} gw_suggestion;

void gw_suggestion_consider(gw_suggestion *suggestion, const char *candidate);

/* Jobs and nodes have names that are safe in paths, logs and labels. */
enum {
    GW_NAME_BYTES = 64
};
gw_status gw_name_check(const char *name, gw_error *error);
