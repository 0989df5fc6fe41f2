#include "common/rpc/user_check.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/rpc/internal.h"

#define FOREIGN "it belongs to another user"
#define UNKNOWN "there is no telling which user is at the other end"

enum {
    LOOKUP_LIMIT = 4096
};

static void refuse_unknown(gw_user_check *check, const char *cause) {
    gw_error_set(&check->verdict, check->is_of_listener ? GW_UNREACHABLE : GW_INVALID,
                 UNKNOWN ", since %s: use --tls DIR, or let every user in with --insecure (or "
                         "GRADWIRE_INSECURE=1)",
                 cause);
}

static void refuse_foreign(gw_user_check *check) {
    uid_t ours = geteuid(), theirs = check->owner.user;
    if (check->is_of_listener && ours == 0)
        gw_error_set(&check->verdict, GW_UNREACHABLE,
                     FOREIGN " (%u). To trust that user, pass --allow %u (or set GRADWIRE_ALLOW)",
                     theirs, theirs);
    else if (check->is_of_listener)
        gw_error_set(&check->verdict, GW_UNREACHABLE,
                     FOREIGN " (%u). To work with that user, pass --allow %u here, and have it "
                             "started with --allow %u (or set GRADWIRE_ALLOW)",
                     theirs, theirs, ours);
    else
        gw_error_set(&check->verdict, GW_INVALID,
                     "it is private to user %u, and does not admit user %u. To be let in, have it "
                     "started with --allow %u (or GRADWIRE_ALLOW)%s",
                     ours, theirs, theirs,
                     check->allowed->group_count
                         ? ", or join a group that it allows (gradwire-operators, for the systemd "
                           "units)"
                         : "");
}

/* Returns false, with a verdict, if the kernel could not be asked. */
static bool find_owner(gw_user_check *check, const gw_address *own, const gw_address *peer) {
    gw_error fault;
    gw_status status = gw_socket_owner_find(own, peer, &check->owner, &fault);
    if (status == GW_EXHAUSTED)
        gw_error_set(&check->verdict, GW_UNREACHABLE, "could not check the connection's user: %s",
                     fault.message);
    else if (status != GW_OK)
        refuse_unknown(check, fault.message);
    return status == GW_OK;
}

static void conclude(void *context) {
    gw_user_check *check = context;
    check->loop->user_lookups--;
    if (!check->is_accepted)
        refuse_foreign(check);
    check->decided.run(check->decided.context);
}

/* Runs on the lane. An operator needs no setting to trust the services that root has set up. */
static void look_up(void *context) {
    gw_user_check *check = context;
    check->is_accepted = (check->is_of_listener && gw_user_runs_services(check->owner.user)) ||
                         gw_users_have_member(check->allowed, check->owner.user);
    check->lookup.run = conclude;
    gw_loop_post(check->loop, &check->lookup);
}

static bool judge(gw_user_check *check) {
    gw_loop *loop = check->loop;
    gw_error fault;
    if (gw_user_is_unmapped(check->owner.user)) {
        refuse_unknown(check, "that user has no id in this process's user namespace");
    } else if (gw_users_name(check->allowed, check->owner.user)) {
        check->is_accepted = true;
    } else if (!check->is_of_listener && check->allowed->group_count == 0) {
        refuse_foreign(check);
    } else if (loop->user_lookups == LOOKUP_LIMIT) {
        gw_error_set(&check->verdict, GW_UNREACHABLE,
                     "%d calls are waiting for the user database already", LOOKUP_LIMIT);
    } else if (!loop->user_lane && gw_lane_create("gw-users", &loop->user_lane, &fault) != GW_OK) {
        gw_error_set(&check->verdict, GW_UNREACHABLE, "%s", fault.message);
    } else {
        loop->user_lookups++;
        check->lookup = (gw_task){look_up, check};
        gw_lane_post(loop->user_lane, &check->lookup);
        return false;
    }
    return true;
}

void gw_user_check_note_listener(gw_user_check *check, gw_address *address) {
    gw_address ipv6 = {"::1", address->port};
    bool is_name = gw_address_family(address) == AF_UNSPEC;
    check->is_of_listener = true;
    if (is_name)
        *address = (gw_address){"127.0.0.1", ipv6.port};
    if (find_owner(check, address, NULL) && is_name && !check->owner.inode &&
        find_owner(check, &ipv6, NULL) && check->owner.inode)
        *address = ipv6;
}

bool gw_user_check_listener(gw_user_check *check, const gw_address *address) {
    uint64_t noted = check->owner.inode;
    if (check->verdict.status != GW_OK || !find_owner(check, address, NULL))
        return true;
    if (noted && noted == check->owner.inode)
        return judge(check);
    gw_error_set(&check->verdict, GW_UNREACHABLE, "%s",
                 noted || check->owner.inode
                     ? "it was starting or stopping"
                     : "no process of this machine listens there. If the port is forwarded to one "
                       "that you trust, pass --insecure");
    return true;
}

bool gw_user_check_caller(gw_user_check *check, const gw_address *caller,
                          const gw_address *listener) {
    if (!find_owner(check, caller, listener))
        return true;
    /* A socket that has been closed is said to be root's, and has no inode. */
    if (check->owner.inode)
        return judge(check);
    refuse_unknown(check, "no process of this machine holds the caller's socket");
    return true;
}

bool gw_user_check_is_lasting(const gw_error *verdict) {
    return strncmp(verdict->message, FOREIGN, strlen(FOREIGN)) == 0 ||
           strncmp(verdict->message, UNKNOWN, strlen(UNKNOWN)) == 0;
}
