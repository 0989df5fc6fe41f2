/* Feeds the kernels whole blocks: a short last block, and one that lies across two pieces of a
 * message, goes through a copy. */
#include "common/sum/packing.h"

#include <string.h>

#include "common/base/numbers.h"
#include "common/sum/packing_kernels.h"

static const gw_packing_kernels *kernels(void) {
    return GW_ISA_SELECT(gw_packing_kernels, gw_isa_best());
}

static size_t rows_of(size_t count) {
    return GW_DIVIDE_UP(GW_MIN(count, GW_BLOCK_VALUES), GW_PACKED_ROW_VALUES);
}

size_t gw_sum_most_packed_bytes(size_t values, size_t runs) {
    return (values + runs * GW_PACKED_ROW_VALUES) * sizeof(float) +
           (values / GW_BLOCK_VALUES + runs) * sizeof(gw_packed_header);
}

size_t gw_sum_pack(const float *values, size_t count, uint8_t *out) {
    const gw_packing_kernels *chosen = kernels();
    size_t size = 0;
    for (size_t done = 0; done < count; done += GW_BLOCK_VALUES) {
        float padded[GW_BLOCK_VALUES];
        const float *block = values + done;
        if (count - done < GW_BLOCK_VALUES)
            block = memcpy(memset(padded, 0, sizeof padded), block, (count - done) * sizeof(float));
        size_t rows = rows_of(count - done);
        gw_packed_header header = chosen->pack(block, rows, out + size + sizeof header);
        memcpy(out + size, &header, sizeof header);
        size += sizeof header + gw_packed_body_bytes(header.width, rows);
    }
    return size;
}

/* Returns false unless the header is sound, and its body follows. */
static bool take_header(gw_reader *in, size_t rows, gw_packed_header *header) {
    if (in->remaining < sizeof *header)
        return false;
    gw_reader_take(in, header, sizeof *header);
    return (header->width <= GW_PACKED_WIDEST || header->width == GW_PACKED_AS_FLOATS) &&
           gw_packed_body_bytes(header->width, rows) <= in->remaining;
}

bool gw_sum_skip_packed(gw_reader *in, size_t count) {
    for (size_t done = 0; done < count; done += GW_BLOCK_VALUES) {
        gw_packed_header header;
        if (!take_header(in, rows_of(count - done), &header))
            return false;
        gw_reader_take(in, NULL, gw_packed_body_bytes(header.width, rows_of(count - done)));
    }
    return true;
}

static bool add_short_block(gw_packed_header header, const uint8_t *body, float *sum, size_t count,
                            const gw_term *term) {
    float padded[GW_BLOCK_VALUES] = {0};
    if (!term->first)
        memcpy(padded, sum, count * sizeof(float));
    bool is_finite = kernels()->add(header, body, rows_of(count), padded, term);
    memcpy(sum, padded, count * sizeof(float));
    return is_finite;
}

bool gw_sum_add_packed(gw_reader *in, const gw_run *sum, const gw_term *term) {
    const gw_packing_kernels *chosen = kernels();
    bool is_finite = true;
    for (size_t done = 0; done < sum->count; done += GW_BLOCK_VALUES) {
        size_t left = sum->count - done;
        gw_packed_header header;
        if (!take_header(in, rows_of(left), &header))
            return false;
        uint8_t copy[GW_BLOCK_VALUES * sizeof(float)];
        size_t bytes = gw_packed_body_bytes(header.width, rows_of(left));
        gw_piece together = gw_reader_peek(in);
        const uint8_t *body = together.size >= bytes ? together.bytes : copy;
        gw_reader_take(in, body == copy ? copy : NULL, bytes);
        is_finite &= left < GW_BLOCK_VALUES
                         ? add_short_block(header, body, sum->values + done, left, term)
                         : chosen->add(header, body, rows_of(left), sum->values + done, term);
    }
    return is_finite;
}
