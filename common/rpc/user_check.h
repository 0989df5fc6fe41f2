/* Decides whether the user at the other end of a plain-text connection on loopback is one with whom
 * this process works. Owned by the loop's thread, which never waits for the user database. */
#pragma once

#include "common/rpc/loop.h"
#include "common/rpc/security.h"
#include "common/rpc/socket_owner.h"

/* The owner fills in the first three fields, and keeps the check alive until it is decided. */
typedef struct gw_user_check {
    gw_loop *loop;
    const gw_users *allowed;
    gw_task decided; /* runs only for a check that could not be decided at once */

    /* GW_INVALID means that a caller is refused. Every other failure is GW_UNREACHABLE. */
    gw_error verdict;

    bool is_of_listener, is_accepted;
    gw_socket_owner owner;
    gw_task lookup;
} gw_user_check;

/* Whether connections at this address are checked. */
static inline bool gw_user_check_applies(const gw_security *security, const gw_address *address) {
    return !security->tls && !security->insecure && gw_address_is_loopback(address);
}

/* Before dialling: notes which socket listens at `*address`. It makes "localhost" numeric, since
 * each of its addresses may have another user's listener. */
void gw_user_check_note_listener(gw_user_check *check, gw_address *address);

/* Both return true if the verdict is ready at once. Check a listener after connecting: the socket
 * that was noted can have accepted the connection only if it still listens. */
bool gw_user_check_listener(gw_user_check *check, const gw_address *address);
bool gw_user_check_caller(gw_user_check *check, const gw_address *caller,
                          const gw_address *listener);

/* Whether this is a verdict on a listener that dialling again will not change. */
bool gw_user_check_is_lasting(const gw_error *verdict);
