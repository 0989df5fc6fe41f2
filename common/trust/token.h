/* Join tokens, and their records in the directory of a cluster's CA. A record has only a digest of
 * the secret. docs/security.md gives both formats. All but parsing and formatting may block. */
#pragma once

#include "common/base/host_port.h"
#include "common/wire/sha256.h"

#define GW_TOKEN_PREFIX "gw1."

enum {
    GW_TOKEN_ID_DIGITS = 8,
    GW_TOKEN_SECRET_DIGITS = 32
};

typedef struct gw_token {
    char id[GW_TOKEN_ID_DIGITS + 1], secret[GW_TOKEN_SECRET_DIGITS + 1];
    gw_sha256_text pin; /* of the CA */
    gw_address coordinator;
} gw_token;

typedef struct gw_token_text {
    char text[128 + GW_ADDRESS_BYTES];
} gw_token_text;

/* Its message never repeats the text, which may be a secret with a typing error. */
gw_status gw_token_parse(const char *text, gw_token *token, gw_error *error);
gw_token_text gw_token_format(const gw_token *token);

/* What is sent to the coordinator: the id and the secret. Other text gives an empty token. */
gw_token_text gw_token_bearer(const gw_token *token);
gw_token gw_token_from_bearer(const char *bearer);

/* Fills in all of the token but its coordinator. Times are in seconds since 1970. */
gw_status gw_token_create(const char *directory, int64_t expires_s, gw_token *token,
                          gw_error *error);

/* Only the holder of the right secret learns that a token has expired or was revoked. */
gw_status gw_token_check(const char *directory, const gw_token *token, gw_error *error);
gw_status gw_token_revoke(const char *directory, const char *id, gw_error *error);

/* Shows each token that is still valid. */
gw_status gw_token_list(const char *directory,
                        void (*visit)(void *context, const char *id, int64_t expires_s),
                        void *context, gw_error *error);
