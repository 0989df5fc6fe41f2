#include "common/rpc/users.h"

#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

/* Only root can make a process run as either of these users. */
#define PACKAGE_USER_NAME "gradwire"
#define IMAGE_USER 65532

#define ACCOUNT_BYTES (16 * GW_KIB)
#define GROUP_BYTES (4 * GW_MIB) /* an entry lists all of its members */

static gw_status find_user(const char *name, uint64_t *id, gw_error *error) {
    char buffer[ACCOUNT_BYTES];
    struct passwd entry, *found = NULL;
    int failure = getpwnam_r(name, &entry, buffer, sizeof buffer, &found);
    if (!found)
        return gw_fail(error, GW_INVALID, "could not find the user '%s': %s", name,
                       failure ? strerror(failure) : "there is none of that name here");
    *id = found->pw_uid;
    return GW_OK;
}

static gw_status find_group(const char *name, uint64_t *id, gw_error *error) {
    char *buffer;
    GW_TRY(GW_NEW(buffer, GROUP_BYTES, error));
    struct group entry, *found = NULL;
    int failure = getgrnam_r(name, &entry, buffer, GROUP_BYTES, &found);
    free(buffer);
    if (!found)
        return gw_fail(error, GW_INVALID, "could not find the group '%s': %s", name,
                       failure ? strerror(failure) : "there is none of that name here");
    *id = entry.gr_gid;
    return GW_OK;
}

static gw_status add(gw_users *users, const char *item, gw_error *error) {
    bool is_group = item[0] == '@';
    const char *name = item + is_group;
    uint64_t id;
    if (!name[0])
        return gw_fail(error, GW_INVALID,
                       "a name is empty: write users and @groups, as in alice,1002,@research");
    if (name[strspn(name, "0123456789")])
        GW_TRY(is_group ? find_group(name, &id, error) : find_user(name, &id, error));
    else if (!gw_parse_integer(name, &id) || id >= UINT32_MAX)
        return gw_fail(error, GW_INVALID, "%s is too large for an id", name);
    if (is_group ? users->group_count == GW_GROUP_LIMIT : users->user_count == GW_USER_LIMIT)
        return gw_fail(error, GW_INVALID, "it may name at most %d users and %d groups",
                       GW_USER_LIMIT, GW_GROUP_LIMIT);
    if (is_group)
        users->groups[users->group_count++] = (gid_t)id;
    else
        users->users[users->user_count++] = (uid_t)id;
    return GW_OK;
}

gw_status gw_users_parse(const char *text, gw_users *users, gw_error *error) {
    *users = (gw_users){0};
    for (;; text++) {
        char item[LOGIN_NAME_MAX + 1];
        size_t length = strcspn(text, ",");
        if (length >= sizeof item)
            return gw_fail(error, GW_INVALID, "the name '%.40s...' is too long", text);
        gw_format(item, sizeof item, "%.*s", (int)length, text);
        GW_TRY(add(users, item, error));
        text += length;
        if (!*text)
            return GW_OK;
    }
}

bool gw_users_name(const gw_users *users, uid_t user) {
    for (size_t i = 0; i < users->user_count; i++)
        if (users->users[i] == user)
            return true;
    return user == 0 || user == geteuid();
}

bool gw_users_have_member(const gw_users *users, uid_t user) {
    char buffer[ACCOUNT_BYTES];
    struct passwd entry, *found = NULL;
    gid_t *groups;
    gw_error ignored; /* a user who cannot be looked up is not a member */
    if (users->group_count == 0 || getpwuid_r(user, &entry, buffer, sizeof buffer, &found) != 0 ||
        !found || GW_NEW(groups, NGROUPS_MAX, &ignored) != GW_OK)
        return false;
    int capacity = NGROUPS_MAX,
        count = getgrouplist(entry.pw_name, entry.pw_gid, groups, &capacity);
    bool is_member = false;
    for (int i = 0; i < count; i++)
        for (size_t j = 0; j < users->group_count; j++)
            is_member |= groups[i] == users->groups[j];
    free(groups);
    return is_member;
}

bool gw_user_runs_services(uid_t user) {
    uint64_t id;
    gw_error ignored; /* the package is not installed */
    return user == IMAGE_USER ||
           (find_user(PACKAGE_USER_NAME, &id, &ignored) == GW_OK && id == user);
}
