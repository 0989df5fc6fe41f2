/* Trades a join token for a node's certificate. Call it before any other thread has started. */
#pragma once

#include "cli/client/own_cluster.h"

/* The value of --join, or else of GRADWIRE_JOIN; or NULL. */
const char *gw_join_token(const char *flag);

/* `given` is a token, or a file that has one. A token is overwritten where it lies, so that `ps` no
 * longer shows it, and no child inherits it. It waits for a coordinator that is not there yet. */
gw_status gw_join(const char *given, uint64_t timeout_ms, gw_cluster_access *access,
                  gw_error *error);
