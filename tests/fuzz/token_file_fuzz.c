/* The headers of .npy and of llm.c's files, and the tokens behind them. */
#include <stdlib.h>

#include "common/base/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "worker/data/token_format.h"

static void read_file(const uint8_t *bytes, size_t size, gw_token_format wanted, uint32_t vocab) {
    gw_token_file_head head = {"tokens", bytes, GW_MIN(size, GW_TOKEN_HEAD_BYTES), size};
    gw_token_layout layout;
    gw_error error = {0};
    if (!is_accepted(gw_token_layout_find(&head, wanted, vocab, &layout, &error), &error))
        return;
    const gw_integer_array *array = &layout.array;
    GW_ASSERT(wanted == GW_TOKENS_DETECT || layout.format == wanted);
    GW_ASSERT(array->count <= size && array->offset + array->count * array->item_bytes == size);

    uint32_t *tokens = malloc(array->count * sizeof *tokens + 1);
    gw_stored_tokens stored = {head.path, &layout, bytes + array->offset, 0, array->count};
    GW_ASSERT(tokens);
    if (is_accepted(gw_tokens_decode(&stored, vocab, tokens, &error), &error))
        for (size_t i = 0; i < array->count; i++)
            GW_ASSERT(tokens[i] < vocab);
    free(tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    for (int format = 0; format <= GW_TOKENS_DETECT; format++)
        read_file(bytes, size, (gw_token_format)format, size % 3 ? 200 : 128256);

    /* Few changes to a .npy header keep its length, so that is also put right. */
    const uint8_t *end = size > 10 ? memchr(bytes + 10, '\n', size - 10) : NULL;
    if (!end || !gw_npy_has_magic(bytes, size))
        return 0;
    uint8_t *mended = malloc(size);
    uint16_t header_bytes = (uint16_t)(end + 1 - (bytes + 10));
    GW_ASSERT(mended);
    memcpy(mended, bytes, size);
    memcpy(mended + 8, &header_bytes, sizeof header_bytes);
    read_file(mended, size, GW_TOKENS_DETECT, 200);
    free(mended);
    return 0;
}
