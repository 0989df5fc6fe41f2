#include "cli/client/client.h"
#include "cli/client/status_list.h"
#include "cli/view/node_view.h"
#include "common/base/log.h"

static void print(const gw_status_list *nodes, const char *job, bool as_json) {
    gw_table table = gw_node_table(nodes->items, nodes->count, true);
    if (as_json) {
        json_t *all = json_array();
        for (size_t i = 0; i < nodes->count; i++)
            json_array_append_new(all, gw_node_json(nodes->items[i]));
        gw_print_json(json_pack("{s:o}", "nodes", all));
    } else if (nodes->count > 0) {
        gw_table_print(&table);
    } else {
        gw_log_remark(
            job[0] ? "No node works for that job."
                   : "There are no nodes. `gradwire server` and `gradwire worker` add them.");
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *job = "";
    gw_channel channel = GW_CHANNEL_INIT(invocation);
    const gw_flag flags[] = {{"--job", "JOB", GW_FLAG_TEXT, &job, "only those that work for it"},
                             GW_CHANNEL_FLAG(channel),
                             {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    Gw__JobStatus *known = NULL; /* a mistyped name would give an empty list */
    gw_status status = job[0] ? gw_client_get(&channel, job, &known, error) : GW_OK;
    gw_wire_free(known);
    GW_TRY(status);
    gw_status_list nodes = {0};
    GW_TRY(gw_list_nodes(&channel, job, &nodes, error));
    print(&nodes, job, invocation->json);
    gw_status_list_clear(&nodes);
    return GW_OK;
}

const gw_command gw_nodes_command = {"nodes", "List the cluster's workers and servers",
                                     GW_COMMAND_OPERATOR, .run = run};
