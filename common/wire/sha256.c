#include "common/wire/sha256.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

gw_hasher gw_hasher_begin(void) {
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    return (gw_hasher){state, state && EVP_DigestInit_ex(state, EVP_sha256(), NULL)};
}

void gw_hasher_add(gw_hasher *hasher, const void *bytes, size_t size) {
    hasher->is_sound = hasher->is_sound && EVP_DigestUpdate(hasher->state, bytes, size);
}

gw_status gw_hasher_end(gw_hasher *hasher, gw_sha256 *digest, gw_error *error) {
    bool hashed = hasher->is_sound && EVP_DigestFinal_ex(hasher->state, digest->bytes, NULL);
    EVP_MD_CTX_free(hasher->state);
    return hashed ? GW_OK : gw_fail(error, GW_FAILED, "OpenSSL could not compute SHA-256");
}

gw_status gw_sha256_of(gw_piece bytes, gw_sha256 *digest, gw_error *error) {
    gw_hasher hasher = gw_hasher_begin();
    gw_hasher_add(&hasher, bytes.bytes, bytes.size);
    return gw_hasher_end(&hasher, digest, error);
}

gw_sha256_text gw_sha256_format(const gw_sha256 *digest) {
    gw_sha256_text out;
    for (size_t i = 0; i < GW_SHA256_BYTES; i++)
        snprintf(out.text + 2 * i, 3, "%02x", digest->bytes[i]);
    return out;
}

gw_status gw_sha256_text_of(gw_piece bytes, gw_sha256_text *text, gw_error *error) {
    gw_sha256 digest;
    GW_TRY(gw_sha256_of(bytes, &digest, error));
    *text = gw_sha256_format(&digest);
    return GW_OK;
}

bool gw_sha256_is_text(const char *text) {
    size_t digits = strspn(text, "0123456789abcdef");
    return digits == GW_SHA256_TEXT_BYTES - 1 && !text[digits];
}
