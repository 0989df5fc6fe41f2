#include "cli/client/own_cluster.h"

#include <jansson.h>
#include <stdlib.h>

#include "common/base/privacy.h"
#include "common/base/text.h"

#define RECORD "cluster.json"

enum {
    FORMAT_VERSION = 1
};

gw_status gw_user_state_path(const char *name, gw_path *path, gw_error *error) {
    const char *chosen = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (chosen && chosen[0] == '/')
        GW_TRY(gw_path_join(path, chosen, "gradwire", error));
    else if (home && home[0] == '/')
        GW_TRY(gw_path_join(path, home, ".local/state/gradwire", error));
    else
        return gw_fail(error, GW_INVALID, "neither XDG_STATE_HOME nor HOME names a directory");
    return gw_path_join(path, path->text, name, error);
}

gw_status gw_own_cluster_write(const gw_own_cluster *cluster, gw_error *error) {
    gw_path path, parent;
    GW_TRY(gw_user_state_path(RECORD, &path, error));
    gw_path_parent(&parent, path.text);
    GW_TRY(gw_directory_create_private(parent.text, error));
    json_t *record =
        json_pack("{s:i, s:s, s:s, s:s}", "format", FORMAT_VERSION, "authority",
                  cluster->authority.text, "local", gw_address_format(&cluster->local).text,
                  "advertised", gw_address_format(&cluster->advertised).text);
    char *text = json_dumps(record, JSON_INDENT(2));
    gw_status status = text ? gw_file_replace(path.text, text, error)
                            : gw_fail(error, GW_INVALID, "the state's path is not UTF-8");
    free(text);
    json_decref(record);
    return status;
}

gw_status gw_own_cluster_read(gw_own_cluster *cluster, gw_error *error) {
    gw_path path;
    GW_TRY(gw_user_state_path(RECORD, &path, error));
    json_t *record = json_load_file(path.text, 0, NULL);
    const char *authority, *local, *advertised;
    int format;
    bool is_read = json_unpack(record, "{s:i, s:s, s:s, s:s}", "format", &format, "authority",
                               &authority, "local", &local, "advertised", &advertised) == 0 &&
                   format == FORMAT_VERSION &&
                   gw_path_join(&cluster->authority, "/", authority, error) == GW_OK &&
                   gw_address_parse(local, &cluster->local, error) == GW_OK &&
                   gw_address_parse(advertised, &cluster->advertised, error) == GW_OK;
    json_decref(record);
    if (!is_read)
        return gw_fail(error, GW_INVALID,
                       "this user has not run `gradwire up` here: %s is missing or damaged",
                       path.text);
    return GW_OK;
}

bool gw_own_cluster_access(const char *role, gw_cluster_access *access) {
    gw_own_cluster cluster;
    gw_error unused; /* the caller then asks for --coordinator */
    if (gw_own_cluster_read(&cluster, &unused) != GW_OK)
        return false;
    access->coordinator = gw_address_format(&cluster.local);
    return gw_path_join(&access->tls, cluster.authority.text, role, &unused) == GW_OK;
}
