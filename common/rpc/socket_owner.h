/* Asks the kernel which user owns a TCP socket of this network namespace. It waits for no disk and
 * no peer. Safe on any thread. */
#pragma once

#include <sys/types.h>

#include "common/rpc/address.h"

typedef struct gw_socket_owner {
    uint64_t inode; /* tells one socket from another; 0 if no process holds such a socket */
    uid_t user;
} gw_socket_owner;

/* The socket at `own` that is connected to `peer`; or, if `peer` is NULL, the one that would accept
 * a connection to `own`. Hosts must be numeric. Fails with GW_EXHAUSTED for a passing lack of
 * descriptors or memory, and with GW_INVALID if this system does not tell. */
gw_status gw_socket_owner_find(const gw_address *own, const gw_address *peer,
                               gw_socket_owner *owner, gw_error *error);

/* Whether the kernel gives this id for every user whom our user namespace does not map. */
bool gw_user_is_unmapped(uid_t user);
