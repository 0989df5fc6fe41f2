/* How a file holds its tokens, and what they are. Works on bytes, and touches no file. */
#pragma once

#include "common/formats/npy.h"

/* Those up to the last are in the order of data.format's choices. */
typedef enum gw_token_format {
    GW_TOKENS_TEXT,
    GW_TOKENS_U16,
    GW_TOKENS_U32,
    GW_TOKENS_LLMC,
    GW_TOKENS_NPY,
    GW_TOKENS_DETECT
} gw_token_format;

#define GW_TOKEN_HEAD_BYTES 65536

typedef struct gw_token_file_head {
    const char *path;
    const uint8_t *bytes; /* the first GW_TOKEN_HEAD_BYTES of the file, or all of it */
    size_t size;
    uint64_t file_bytes;
} gw_token_file_head;

typedef struct gw_token_layout {
    gw_token_format format;
    gw_integer_array array; /* ends where the file does */
} gw_token_layout;

const char *gw_token_format_name(gw_token_format format);

/* Refuses a file that is not clearly in one format, or clearly not in the `wanted` one. */
gw_status gw_token_layout_find(const gw_token_file_head *head, gw_token_format wanted,
                               uint32_t vocab, gw_token_layout *layout, gw_error *error);

/* Some of a file's tokens, as they are stored. */
typedef struct gw_stored_tokens {
    const char *path;
    const gw_token_layout *layout;
    const uint8_t *bytes;
    uint64_t first; /* in the file */
    size_t count;
} gw_stored_tokens;

/* Refuses a token outside the vocabulary, with its place. */
gw_status gw_tokens_decode(const gw_stored_tokens *stored, uint32_t vocab, uint32_t *tokens,
                           gw_error *error);
