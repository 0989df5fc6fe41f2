/* The other users of this machine with whom a process works in plain text. Safe on any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/base/error.h"

enum {
    GW_USER_LIMIT = 32,
    GW_GROUP_LIMIT = 8
};

/* All zeros is the empty set. */
typedef struct gw_users {
    uid_t users[GW_USER_LIMIT];
    gid_t groups[GW_GROUP_LIMIT];
    uint8_t user_count, group_count;
} gw_users;

/* From a list such as "alice,1002,@research". Looking its names up may block. */
gw_status gw_users_parse(const char *text, gw_users *users, gw_error *error);

/* Whether `user` is root, is this process's user, or is listed directly. Never blocks. */
bool gw_users_name(const gw_users *users, uid_t user);

/* These two ask the system's user database, which may be a directory service, and so may block. */
bool gw_users_have_member(const gw_users *users, uid_t user);
bool gw_user_runs_services(uid_t user); /* the account of our systemd units, or of our images */
