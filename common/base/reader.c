#include "common/base/reader.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/numbers.h"

gw_piece gw_reader_peek(gw_reader *reader) {
    if (reader->remaining == 0)
        return (gw_piece){0};
    while (reader->offset == reader->piece->size) {
        reader->piece++;
        reader->offset = 0;
    }
    return (gw_piece){reader->piece->bytes + reader->offset,
                      GW_MIN(reader->piece->size - reader->offset, reader->remaining)};
}

void gw_reader_take(gw_reader *reader, void *out, size_t size) {
    GW_ASSERT(size <= reader->remaining);
    for (size_t done = 0; done < size;) {
        gw_piece piece = gw_reader_peek(reader);
        size_t part = GW_MIN(piece.size, size - done);
        if (out && piece.bytes)
            memcpy((uint8_t *)out + done, piece.bytes, part);
        reader->offset += part;
        reader->remaining -= part;
        done += part;
    }
}
