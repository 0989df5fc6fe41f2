/* SHA-256, for data that is stored or that other nodes pass on. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"
#include "common/base/reader.h"

enum {
    GW_SHA256_BYTES = 32,
    GW_SHA256_TEXT_BYTES = 65 /* in hexadecimal, with a NUL */
};

typedef struct gw_sha256 {
    uint8_t bytes[GW_SHA256_BYTES];
} gw_sha256;

typedef struct gw_sha256_text {
    char text[GW_SHA256_TEXT_BYTES];
} gw_sha256_text;

/* Every hasher that was begun must be ended. Ending reports any fault on the way. */
typedef struct gw_hasher {
    void *state;
    bool is_sound;
} gw_hasher;

gw_hasher gw_hasher_begin(void);
void gw_hasher_add(gw_hasher *hasher, const void *bytes, size_t size);
gw_status gw_hasher_end(gw_hasher *hasher, gw_sha256 *digest, gw_error *error);

gw_status gw_sha256_of(gw_piece bytes, gw_sha256 *digest, gw_error *error);
gw_sha256_text gw_sha256_format(const gw_sha256 *digest);
gw_status gw_sha256_text_of(gw_piece bytes, gw_sha256_text *text, gw_error *error);
bool gw_sha256_is_text(const char *text);
