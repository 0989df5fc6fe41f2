#include "cli/client/contact.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/protocol.h"

/* How long a node may take to find a coordinator that has restarted. */
#define RETURN_MS 3000

/* A node that a restarted coordinator does not know has either left, or is yet to come back. */
static gw_status ask_again(gw_contact *contact, const gw_question *question, gw_error *error) {
    for (int64_t deadline_ms = gw_now_ms() + RETURN_MS; gw_now_ms() < deadline_ms;) {
        gw_status status = gw_contact_await(contact, question, error);
        if (status != GW_INVALID)
            return status;
        GW_TRY(gw_contact_pause(contact, error));
    }
    return GW_OK;
}

static gw_status drain(gw_contact *contact, const char *name, gw_error *error) {
    Gw__NodeRequest request = GW__NODE_REQUEST__INIT;
    request.name = (char *)name;
    gw_question question = {GW_METHOD_DRAIN_NODE, &request.base,
                            .answer_type = &gw__drained_node__descriptor};
    GW_TRY(gw_contact_reach(contact, error));
    gw_log(GW_LOG_INFO, "waiting for %s to hand over its work", name);
    gw_status status = gw_contact_await(contact, &question, error);
    for (unsigned breaks = 0; status == GW_UNREACHABLE; breaks++) {
        GW_TRY(gw_contact_bear_break(contact, breaks, error));
        GW_TRY(gw_contact_reach(contact, error));
        status = ask_again(contact, &question, error);
    }
    return status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    gw_contact contact = GW_CONTACT_INIT(invocation);
    const gw_flag flags[] = {{"NODE", NULL, GW_FLAG_TEXT, &name, "a worker's or a server's name"},
                             GW_CONTACT_FLAG(contact),
                             {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_name_check(name, error));
    GW_TRY(drain(&contact, name, error));
    if (invocation->json)
        gw_print_json(json_pack("{s:s, s:s}", "name", name, "state", "drained"));
    else
        printf("%s has no work left, and exits\n", name);
    return GW_OK;
}

const gw_command gw_drain_command = {"drain", "Have a node hand its work over and exit",
                                     GW_REACH_CONNECTS, .run = run};
