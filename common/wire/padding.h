/* The payload of a probe's messages. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/base/numbers.h"

#define GW_MOST_PADDING_BYTES (128 * GW_KIB) /* in one message */

/* Zeros, which live as long as the process. `bytes` is at most the limit above. */
ProtobufCBinaryData gw_padding(size_t bytes);
