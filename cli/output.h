/* JSON on stdout, for scripts. */
#pragma once

#include <jansson.h>

/* Prints one line at once, and takes ownership of `object`. */
void gw_print_json(json_t *object);

/* A number; or null for a NaN or an infinity, which JSON lacks. */
json_t *gw_json_number(double value);
