/* How a process secures its connections, and who may call a method. */
#pragma once

#include "common/rpc/address.h"
#include "common/rpc/users.h"

/* A set of the roles that a certificate can state. */
typedef enum gw_roles {
    GW_NOBODY,
    GW_NODES,
    GW_OPERATORS,
    GW_EITHER_ROLE,
    GW_ANYONE /* for a method: its caller needs no certificate */
} gw_roles;

/* A certificate states its role as one of its DNS names. So any TLS client can check that it has
 * reached a node, by expecting that name in place of the host's. */
#define GW_NODE_DNS_NAME "node.gradwire.internal"
#define GW_OPERATOR_DNS_NAME "operator.gradwire.internal"

#define GW_CA_FILE "ca.crt"
#define GW_CERTIFICATE_FILE "tls.crt"
#define GW_KEY_FILE "tls.key"

/* A directory with those three files. They are read again for every connection, and the last valid
 * ones stay in use. Safe on any thread. */
typedef struct gw_credentials gw_credentials;

/* Fails unless the files are whole, belong together, are valid now, and state one of `roles`. */
gw_status gw_credentials_open(const char *directory, gw_roles roles, gw_credentials **credentials,
                              gw_error *error);

/* For a client that has no certificate yet, and no files. It trusts the CA in that PEM text, and
 * sends `bearer` in the headers of each call. */
gw_status gw_credentials_trust(const char *authority, const char *bearer,
                               gw_credentials **credentials, gw_error *error);

/* Credentials are reference counted: opening takes one reference, and so does each stream and
 * listener. All three functions take NULL. */
gw_credentials *gw_credentials_hold(gw_credentials *credentials);
void gw_credentials_release(gw_credentials *credentials);
const char *gw_credentials_directory(const gw_credentials *credentials);

/* All zeros means plain text on loopback, only with this process's own user and root. */
typedef struct gw_security {
    gw_credentials *tls;  /* or NULL, for plain text */
    bool insecure;        /* plain text is allowed off loopback, and with every user */
    gw_users allowed;     /* the other users, for plain text that is not insecure */
    bool meets_strangers; /* a listener under TLS lets callers without a certificate connect */
} gw_security;

/* Refuses to listen on or to dial an address in plain text, unless that is allowed. */
static inline gw_status gw_security_check(gw_security security, const gw_address *address,
                                          gw_error *error) {
    return security.tls ? GW_OK : gw_address_check_plain_text(address, security.insecure, error);
}

/* Whether a stream ended, with GW_UNREACHABLE, because the two ends disagree about TLS, or the
 * listener is another user's. Dialling again will not help until somebody has changed a flag or a
 * certificate. */
bool gw_security_is_mismatch(const gw_error *why);
