/* `gradwire certs`: a CA of the cluster's own, and a certificate for each role. */
#include <inttypes.h>

#include "cli/command.h"
#include "cli/output.h"
#include "common/base/files.h"
#include "common/trust/authority.h"

static void report(const gw_invocation *invocation, const char *directory, uint64_t days) {
    gw_path shown; /* as valid UTF-8 */
    gw_format(shown.text, sizeof shown.text, "%s", directory);
    if (invocation->json)
        gw_print_json(json_pack("{s:s+, s:s+, s:I}", "node", shown.text, "/node", "operator",
                                shown.text, "/operator", "days", (json_int_t)days));
    else
        printf("Valid for %" PRIu64 " day%s:\n"
               "  --tls %s/node      for the coordinator, servers, workers and other nodes\n"
               "  --tls %s/operator  to submit and control jobs\n"
               "Only --renew needs %s/" GW_CA_KEY_FILE ": keep it off the cluster.\n",
               days, days == 1 ? "" : "s", shown.text, shown.text, shown.text);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *directory = NULL;
    uint64_t days = GW_CERTIFICATE_DAYS;
    bool renew = false;
    const gw_flag flags[] = {
        {"DIR", NULL, GW_FLAG_TEXT, &directory, "for the CA, and for node/ and operator/"},
        {"--days", "N", GW_FLAG_COUNT, &days,
         "how long the roles' certificates last (default: 365); the CA lasts 3650", 1, GW_CA_DAYS},
        {"--renew", NULL, GW_FLAG_SWITCH, &renew, "replace them, keeping the CA that is there"},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_authority_write(directory, (gw_authority_options){days, renew}, error));
    report(invocation, directory, days);
    return GW_OK;
}

const gw_command gw_certs_command = {"certs", "Write a CA, and the certificates that --tls needs",
                                     GW_COMMAND_LOCAL, .run = run};
