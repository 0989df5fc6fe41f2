/* A target gives one input to a reader, and asserts what the reader's callers rely on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "common/base/error.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* Whether it was accepted. A refusal must blame the input, in one line. `error` began as zeros. */
static inline bool is_accepted(gw_status status, const gw_error *error) {
    GW_ASSERT(status == GW_OK || (status == GW_INVALID && error->status == status &&
                                  error->message[0] && !strchr(error->message, '\n')));
    return status == GW_OK;
}
