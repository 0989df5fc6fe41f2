/* The JSON files of a model's directory, each of which holds one object. */
#pragma once

#include <jansson.h>

#include "common/base/error.h"
#include "common/base/reader.h"

/* Release `*object` even after a failure. */
gw_status gw_json_parse(gw_piece text, size_t limit_bytes, json_t **object, gw_error *error);
gw_status gw_json_read(const char *path, size_t limit_bytes, json_t **object, gw_error *error);

/* NULL for a key that is absent or null. */
json_t *gw_json_given(const json_t *object, const char *key);
