/* A snapshot of a directory of certificates, and the checks on a certificate. */
#pragma once

#include <openssl/ssl.h>

#include "common/rpc/security.h"

/* The files' texts, in PEM. */
typedef struct gw_keyring {
    char *authorities, *chain, *key;
} gw_keyring;

/* Free the keyring even after a failure. */
gw_status gw_keyring_read(const char *directory, gw_keyring *keyring, gw_error *error);
bool gw_keyring_equals(const gw_keyring *a, const gw_keyring *b);
void gw_keyring_free(gw_keyring *keyring);

/* Checks all that a peer would, and gives a context for a client. `directory` is for messages. */
gw_status gw_keyring_load(const gw_keyring *keyring, const char *directory, gw_roles roles,
                          SSL_CTX **context, gw_error *error);

/* Each message continues a sentence that begins with the certificate's name: "expired on ...". */
gw_status gw_certificate_check(const X509 *certificate, gw_roles roles, gw_error *error);
gw_status gw_certificate_check_text(const char *pem, size_t bytes, gw_roles roles, gw_error *error);
gw_status gw_certificate_verify(X509_STORE_CTX *chain, const char *directory, gw_roles roles,
                                gw_error *error);
