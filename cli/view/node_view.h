/* Shows the servers and workers of a cluster. */
#pragma once

#include "cli/output.h"
#include "cli/view/table.h"
#include "common/wire/protocol.h"

bool gw_node_is_silent(const Gw__NodeStatus *node);

json_t *gw_node_json(const Gw__NodeStatus *node);

/* A table of Gw__NodeStatus items. It sorts them by role, and then by name. */
gw_table gw_node_table(void **nodes, size_t count, bool with_jobs);
