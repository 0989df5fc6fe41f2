#include "common/wire/padding.h"

#include "common/base/error.h"

ProtobufCBinaryData gw_padding(size_t bytes) {
    static uint8_t zeros[GW_MOST_PADDING_BYTES];
    GW_ASSERT(bytes <= sizeof zeros);
    return (ProtobufCBinaryData){bytes, zeros};
}
