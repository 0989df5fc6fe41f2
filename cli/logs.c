#include "cli/client/client.h"
#include "cli/client/log_reader.h"
#include "cli/view/log_view.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_log_reader reader = {0};
    bool follow = false;
    gw_channel channel = GW_CHANNEL_INIT(invocation);
    const gw_flag flags[] = {
        GW_JOB_FLAG(reader.job),
        {"--follow", NULL, GW_FLAG_SWITCH, &follow, "go on until the job has ended"},
        GW_CHANNEL_FLAG(channel),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    reader.take = invocation->json ? gw_log_line_print_json : gw_log_line_print;
    Gw__JobStatus *job = NULL;
    gw_status status = follow ? gw_log_reader_follow(&reader, &channel, &job, error)
                              : gw_log_reader_catch_up(&reader, &channel, error);
    gw_wire_free(job);
    return status;
}

const gw_command gw_logs_command = {"logs", "Print a job's log", GW_COMMAND_OPERATOR, .run = run};
