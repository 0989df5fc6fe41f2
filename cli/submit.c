#include "cli/client.h"
#include "common/base/log.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *path = NULL;
    gw_texts overrides = {0};
    bool wait = false;
    const gw_flag flags[] = {
        {"JOB.yaml", NULL, GW_FLAG_TEXT, &path, "the job file; workers read its paths as they are"},
        {"--set", "KEY=VALUE", GW_FLAG_TEXTS, &overrides, "override a key; may be repeated"},
        {"--wait", NULL, GW_FLAG_SWITCH, &wait, "show the job's progress until it has ended"},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_settings settings;
    GW_TRY(gw_client_read_job(path, &overrides, &settings, error));

    if (wait)
        gw_log(GW_LOG_INFO, "job=%s goes on if this is interrupted", settings.name);
    Gw__JobStatus *job = NULL;
    gw_status status =
        wait ? gw_client_submit_and_follow(invocation, &settings, NULL, &job, error)
             : gw_client_submit(&invocation->node.coordinator, &settings, &job, error);
    if (status == GW_OK && wait)
        status = gw_client_conclude(invocation, job, error);
    else if (status == GW_OK)
        gw_client_print(invocation, job);
    gw_wire_free(job);
    return status;
}

const gw_command gw_submit_command = {"submit", "Give a job to a running cluster",
                                      GW_REACH_CONNECTS, run, gw_client_print_keys};
