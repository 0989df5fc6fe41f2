#include "cli/client/channel.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/protocol.h"

/* How long a node may take to find a coordinator that has restarted. */
#define RETURN_MS 3000

/* A node that a restarted coordinator does not know has either left, or is yet to come back. */
static gw_status ask_again(gw_channel *channel, const gw_query *query, gw_error *error) {
    for (int64_t deadline_ms = gw_now_ms() + RETURN_MS; gw_now_ms() < deadline_ms;) {
        gw_status status = gw_channel_call_slow(channel, query, error);
        if (status != GW_INVALID)
            return status;
        GW_TRY(gw_channel_back_off(channel, error));
    }
    return GW_OK;
}

static gw_status drain(gw_channel *channel, const char *name, gw_error *error) {
    Gw__NodeRequest request = GW__NODE_REQUEST__INIT;
    request.name = (char *)name;
    gw_query query = {GW_METHOD_DRAIN_NODE, &request.base,
                      .answer_type = &gw__drained_node__descriptor};
    GW_TRY(gw_channel_connect(channel, error));
    gw_log(GW_LOG_INFO, "waiting for %s to hand over its work", name);
    gw_status status = gw_channel_call_slow(channel, &query, error);
    for (unsigned breaks = 0; status == GW_UNREACHABLE; breaks++) {
        GW_TRY(gw_channel_retry(channel, breaks, error));
        GW_TRY(gw_channel_connect(channel, error));
        status = ask_again(channel, &query, error);
    }
    return status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    gw_channel channel = GW_CHANNEL_INIT(invocation);
    const gw_flag flags[] = {{"NODE", NULL, GW_FLAG_TEXT, &name, "a worker's or a server's name"},
                             GW_CHANNEL_FLAG(channel),
                             {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_name_check(name, error));
    GW_TRY(drain(&channel, name, error));
    if (invocation->json)
        gw_print_json(json_pack("{s:s, s:s}", "name", name, "state", "drained"));
    else
        printf("%s has no work left, and exits\n", name);
    return GW_OK;
}

const gw_command gw_drain_command = {"drain", "Have a node hand its work over and exit",
                                     GW_COMMAND_OPERATOR, .run = run};
