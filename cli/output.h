/* Results on stdout: JSON for scripts, and labelled rows for people. */
#pragma once

#include <jansson.h>

#include "common/base/error.h"

/* Prints one line at once, and takes ownership of `object`. */
void gw_print_json(json_t *object);

/* A number; or null for a NaN or an infinity, which JSON lacks. */
json_t *gw_json_number(double value);

/* What a peer sent, made safe for a terminal and for JSON. */
json_t *gw_json_text(const char *text);
json_t *gw_json_texts(char *const *texts, size_t count);

/* Makes the value safe in the same way. A row without a value is left out. */
void gw_print_row(const char *label, const char *format, ...) GW_PRINTF(2);
