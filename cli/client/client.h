/* What the commands that talk to a coordinator about a job share. */
#pragma once

#include "cli/client/channel.h"
#include "cli/view/progress_view.h"
#include "common/settings/setting_list.h"
#include "worker/trainer/inputs.h"

#define GW_JOB_FLAG(name)                                                                          \
    { "JOB", NULL, GW_FLAG_TEXT, &(name), "the job's name" }

#define GW_ON_CHANGE_FLAG(text)                                                                    \
    {                                                                                              \
        "--on-change", "WHAT", GW_FLAG_TEXT, &(text),                                              \
            "if the job differs from its earlier run: error (the default), restart or continue"    \
    }

gw_status gw_client_read_on_change(const char *text, Gw__OnChange *on_change, gw_error *error);

/* Reads a job file, applies each "section.key=value", and checks the settings. */
gw_status gw_client_read_job(const char *path, const gw_texts *overrides, gw_settings *settings,
                             gw_error *error);

/* Checks the job's model, and its data if this machine has it. Close `inputs` in any case. */
gw_status gw_client_open_inputs(const gw_settings *settings, bool has_data, gw_inputs *inputs,
                                gw_error *error);

void gw_client_print_keys(void);

/* The paths of a job that have been uploaded. Start with zeros. */
typedef struct gw_uploads {
    Gw__Input *items[GW_INPUT_LIMIT], storage[GW_INPUT_LIMIT];
    gw_sha256_text ids[GW_INPUT_LIMIT];
    size_t count;
} gw_uploads;

/* Each of these replaces `*status`, which starts as NULL, with the job's latest status. They fail
 * if another job has taken the name. Free the status with gw_wire_free. */
gw_status gw_client_submit(gw_channel *channel, const gw_settings *settings,
                           const gw_uploads *uploads, Gw__OnChange on_change,
                           Gw__JobStatus **status, gw_error *error);
gw_status gw_client_get(gw_channel *channel, const char *name, Gw__JobStatus **status,
                        gw_error *error);

/* Asks once, as gw_channel_call_slow does. */
gw_status gw_client_checkpoint(gw_channel *channel, const char *name, Gw__JobStatus **status,
                               gw_error *error);

/* Calls `method` for the job of `*status`, and never for another that takes its name. The method
 * may be slow, and must be safe to repeat. */
gw_status gw_client_control(gw_channel *channel, const char *method, Gw__JobStatus **status,
                            gw_error *error);

/* The `run` of every command whose only operand is a job's name. Calls its `run_on_job`. */
gw_status gw_client_run(gw_invocation *invocation, gw_error *error);

/* Shows the job's progress until it has ended. */
gw_status gw_client_follow(gw_channel *channel, const char *name, gw_progress_view *view,
                           Gw__JobStatus **status, gw_error *error);

void gw_client_print(const gw_invocation *invocation, const Gw__JobStatus *status);

/* Fails unless the job, which has ended, has succeeded. */
gw_status gw_client_check_result(const Gw__JobStatus *status, gw_error *error);

/* The same, after printing its result. */
gw_status gw_client_conclude(gw_invocation *invocation, const Gw__JobStatus *status,
                             gw_error *error);

/* For a job whose cluster has stopped. If `heard` is not a final status, the result is that, with
 * the interruption or else `*error` as its fault. */
gw_status gw_client_conclude_local(gw_invocation *invocation, const char *output,
                                   const Gw__JobStatus *heard, bool was_interrupted,
                                   gw_error *error);
