#include "cli/client/status_list.h"
#include "cli/view/job_view.h"
#include "common/base/log.h"

static void print(const gw_status_list *jobs, bool as_json) {
    if (as_json) {
        json_t *all = json_array();
        for (size_t i = 0; i < jobs->count; i++)
            json_array_append_new(all, gw_job_listed_json(jobs->items[i]));
        gw_print_json(json_pack("{s:o}", "jobs", all));
    } else if (jobs->count == 0) {
        gw_log_remark("There are no jobs. `gradwire submit JOB.yaml` adds one.");
    } else {
        gw_table table = gw_job_table(jobs->items, jobs->count);
        gw_table_print(&table);
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_channel channel = GW_CHANNEL_INIT(invocation);
    const gw_flag flags[] = {GW_CHANNEL_FLAG(channel), {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_status_list jobs = {0};
    GW_TRY(gw_list_jobs(&channel, &jobs, error));
    print(&jobs, invocation->json);
    gw_status_list_clear(&jobs);
    return GW_OK;
}

const gw_command gw_jobs_command = {"jobs", "List the cluster's jobs", GW_COMMAND_OPERATOR,
                                    .run = run};
