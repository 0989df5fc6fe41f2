/* The YAML job file. */
#pragma once

#include "common/settings/settings.h"

/* Sets what the file gives. A job without a `name` takes the file's. */
gw_status gw_job_file_read(const char *path, gw_settings *settings, gw_error *error);

/* The same for a file's bytes; `path` is for messages and relative paths. */
gw_status gw_job_file_parse(const uint8_t *bytes, size_t size, const char *path,
                            gw_settings *settings, gw_error *error);
