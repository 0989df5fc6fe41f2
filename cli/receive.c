#include "cli/client/transfer_client.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_artifact_spec spec = {.is_shared = true, .timeouts = GW_TRANSFER_TIMEOUTS_INIT};
    const gw_flag flags[] = {
        {"NAME", NULL, GW_FLAG_TEXT, &spec.name, "as it was given to distribute"},
        {"DIR", NULL, GW_FLAG_TEXT, &spec.directory, "where it appears, once it is whole"},
        {"--wait", "TIME", GW_FLAG_DURATION, &spec.timeouts.peer_wait_ms,
         "how long to wait for a source; 0 for ever (default: 10m)", 0, 365 * 864e5},
        GW_TRANSFER_FLAGS(spec.timeouts),
        {"--linger", "TIME", GW_FLAG_DURATION, &spec.timeouts.linger_ms,
         "how long to stay as a source for receivers that are still expected (default: 10s)", 0,
         365 * 864e5},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_name_check(spec.name, error));
    GW_TRY(gw_transfer_client_check_target(spec.directory, error));
    return gw_transfer_command_run(invocation, spec.name, &spec, error);
}

const gw_command gw_receive_command = {
    "receive", "Receive a directory that is being distributed, and help to pass it on",
    GW_COMMAND_PEER, .run = run};
