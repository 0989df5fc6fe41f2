/* A digest of a sequence of tokens that follows from the digests of its parts, so that it does not
 * depend on how the tokens are cut into files. It is Rabin and Karp's polynomial: it shows
 * accidents, and is not for adversaries. Checkpoints store it, and docs/data.md fixes the formula.
 * No digest is 0. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define GW_NO_TOKENS_DIGEST 1

/* The digest once these tokens have followed. */
uint64_t gw_token_digest_add(uint64_t digest, const uint32_t *tokens, size_t count);

/* The same for `count` tokens whose own digest is `next`. */
uint64_t gw_token_digest_join(uint64_t digest, uint64_t next, uint64_t count);
