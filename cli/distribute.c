#include "cli/client/transfer_client.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    uint64_t receivers = 0;
    gw_artifact_spec spec = {
        .is_source = true, .is_shared = true, .timeouts = GW_TRANSFER_TIMEOUTS_INIT};
    const gw_flag flags[] = {
        {"NAME", NULL, GW_FLAG_TEXT, &spec.name, "what the receivers ask for"},
        {"DIR", NULL, GW_FLAG_TEXT, &spec.directory, "the directory to send"},
        {"--receivers", "N", GW_FLAG_COUNT, &receivers, "how many to wait for", 1, 1e5, true},
        {"--wait", "TIME", GW_FLAG_DURATION, &spec.timeouts.peer_wait_ms,
         "how long to wait while there is no receiver; 0 for ever (default: 10m)", 0, 365 * 864e5},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_name_check(spec.name, error));
    spec.receivers = (uint32_t)receivers;
    return gw_transfer_command_run(invocation, spec.name, &spec, error);
}

const gw_command gw_distribute_command = {
    "distribute", "Send a directory to many machines, in the time of one copy", GW_COMMAND_PEER,
    .run = run};
