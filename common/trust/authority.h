/* A cluster's own CA, the certificates that it issues, and a node's request for one. All of this
 * may block on files. */
#pragma once

#include "common/wire/sha256.h"

#define GW_CA_KEY_FILE "ca.key"

enum {
    GW_CA_DAYS = 3650,
    GW_CERTIFICATE_DAYS = 365
};

typedef struct gw_pem {
    char text[4096];
} gw_pem;

typedef struct gw_authority_options {
    uint64_t days;
    bool renews;   /* it keeps the CA that is there, and does not make one */
    bool shows_ca; /* each role presents the CA after its own certificate, for gw_authority_find */
} gw_authority_options;

/* Writes the CA to `directory`, and a certificate for each role to node/ and operator/ in it. */
gw_status gw_authority_write(const char *directory, gw_authority_options options, gw_error *error);

/* The SHA-256 of the CA's public key, by which a stranger can know it. */
gw_status gw_authority_pin(const char *directory, gw_sha256_text *pin, gw_error *error);

/* Looks for the CA with that pin among the certificates that a TLS server has presented. */
struct ssl_st;
bool gw_authority_find(const struct ssl_st *connection, const char *pin, gw_pem *found);

/* On a node: makes its key in `directory` unless there is one, and a request for that key. */
gw_status gw_authority_request(const char *directory, gw_pem *request, gw_error *error);

/* Issues a node's certificate for the key of such a request. */
gw_status gw_authority_admit(const char *directory, const char *request, gw_pem *certificate,
                             gw_error *error);

/* On a node: writes a certificate that it was sent, as the file `name`. */
gw_status gw_authority_store(const char *directory, const char *name, const char *pem,
                             gw_error *error);
