/* `gradwire token`: the join tokens of the cluster that this user has started. */
#include "cli/token.h"

#include <math.h>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/view/words.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/trust/token.h"

gw_status gw_token_issue(const gw_own_cluster *cluster, uint64_t ttl_ms, const char *event,
                         bool prints_json, gw_error *error) {
    gw_token token = {.coordinator = cluster->advertised};
    int64_t expires_s = (int64_t)ceil(gw_wall_time_s() + (double)ttl_ms / 1e3);
    GW_TRY(gw_token_create(cluster->authority.text, expires_s, &token, error));
    gw_token_text text = gw_token_format(&token);
    if (prints_json)
        gw_print_json(json_pack("{s:s, s:s, s:s, s:s, s:I}", "event", event, "address",
                                gw_address_format(&cluster->advertised).text, "token", text.text,
                                "id", token.id, "expires", (json_int_t)expires_s));
    else
        printf("To add a machine within %s, run this on it. Keep the token secret.\n\n"
               "  gradwire run --join '%s' -- python train.py\n\n",
               gw_span_text((double)ttl_ms / 1e3).text, text.text);
    fflush(stdout);
    return GW_OK;
}

static gw_status create(gw_invocation *invocation, gw_error *error) {
    uint64_t ttl_ms = GW_TTL_MS;
    gw_own_cluster cluster;
    GW_TRY(gw_flags_parse(invocation, (gw_flag[]){GW_TTL_FLAG(ttl_ms), {0}}, error));
    GW_TRY(gw_own_cluster_read(&cluster, error));
    return gw_token_issue(&cluster, ttl_ms, "created", invocation->json, error);
}

static void add_token(void *tokens, const char *id, int64_t expires_s) {
    json_array_append_new(tokens,
                          json_pack("{s:s, s:I}", "id", id, "expires", (json_int_t)expires_s));
}

static void print_token(void *unused, const char *id, int64_t expires_s) {
    gw_print_row(id, "expires in %s", gw_span_text((double)expires_s - gw_wall_time_s()).text);
}

static gw_status list(gw_invocation *invocation, gw_error *error) {
    gw_own_cluster cluster;
    GW_TRY(gw_flags_parse(invocation, (gw_flag[]){{0}}, error));
    GW_TRY(gw_own_cluster_read(&cluster, error));
    if (!invocation->json)
        return gw_token_list(cluster.authority.text, print_token, NULL, error);
    json_t *tokens = json_array();
    gw_status status = gw_token_list(cluster.authority.text, add_token, tokens, error);
    if (status == GW_OK)
        gw_print_json(json_pack("{s:O}", "tokens", tokens));
    json_decref(tokens);
    return status;
}

static gw_status revoke_token(gw_invocation *invocation, gw_error *error) {
    const char *id = NULL;
    const gw_flag flags[] = {{"ID", NULL, GW_FLAG_TEXT, &id, "the token's id, or the whole token"},
                             {0}};
    gw_own_cluster cluster;
    gw_token token;
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_own_cluster_read(&cluster, error));
    id = gw_token_parse(id, &token, error) == GW_OK ? token.id : id;
    GW_TRY(gw_token_revoke(cluster.authority.text, id, error));
    if (invocation->json)
        gw_print_json(json_pack("{s:s}", "revoked", id));
    else
        gw_log_remark(
            "The token admits no further machine. Those that have joined keep their certificates.");
    return GW_OK;
}

const gw_command gw_token_create_command = {
    "token create", "Print another join token for your cluster", GW_COMMAND_LOCAL, .run = create};
const gw_command gw_token_list_command = {"token list", "List the join tokens that are still valid",
                                          GW_COMMAND_LOCAL, .run = list};
const gw_command gw_token_revoke_command = {"token revoke", "Make a join token invalid",
                                            GW_COMMAND_LOCAL, .run = revoke_token};
