/* How a process secures its connections, and whom a method is for. */
#pragma once

#include "common/rpc/address.h"

/* A set of the roles that a certificate can state. */
typedef enum gw_roles {
    GW_NOBODY,
    GW_NODES,
    GW_OPERATORS,
    GW_EITHER_ROLE
} gw_roles;

typedef struct gw_credentials gw_credentials;

typedef struct gw_security {
    gw_credentials *tls; /* or NULL, for plain text */
    bool insecure;       /* plain text is allowed off loopback */
} gw_security;

/* Refuses to listen on or to dial an address in plain text, unless that is allowed. */
static inline gw_status gw_security_check(gw_security security, const gw_address *address,
                                          gw_error *error) {
    return security.tls ? GW_OK : gw_address_check_plain_text(address, security.insecure, error);
}
