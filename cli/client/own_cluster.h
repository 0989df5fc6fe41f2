/* The cluster that this user has last started with `gradwire up`, which commands use by default. */
#pragma once

#include "common/base/files.h"
#include "common/base/host_port.h"

/* What --coordinator and --tls would say. */
typedef struct gw_cluster_access {
    gw_address_text coordinator;
    gw_path tls;
} gw_cluster_access;

typedef struct gw_own_cluster {
    gw_path authority;            /* the directory of its CA, certificates and tokens */
    gw_address local, advertised; /* its coordinator, for this machine and for others */
} gw_own_cluster;

/* `name` in the user's directory for Gradwire's state, which need not exist. */
gw_status gw_user_state_path(const char *name, gw_path *path, gw_error *error);

gw_status gw_own_cluster_write(const gw_own_cluster *cluster, gw_error *error);
gw_status gw_own_cluster_read(gw_own_cluster *cluster, gw_error *error);

/* For the role "node" or "operator". Returns false if the user has started no cluster. */
bool gw_own_cluster_access(const char *role, gw_cluster_access *access);
