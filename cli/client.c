#include "cli/client.h"

#include <string.h>

#include "cli/job_view.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/rpc/call.h"
#include "common/settings/job_file.h"
#include "common/settings/keys.h"
#include "common/settings/setting_list.h"

#define ANSWER_MS 10000
#define DAY_MS 86400000

static gw_status apply_override(gw_settings *settings, const char *text, gw_error *error) {
    const char *equals = strchr(text, '=');
    if (!equals)
        return gw_fail(error, GW_INVALID, "--set %s: write section.key=value", text);
    char key[128];
    gw_format(key, sizeof key, "%.*s", (int)(equals - text), text);
    if (strcmp(key, "train.steps") == 0 || strcmp(key, "train.epochs") == 0) {
        gw_settings_drop_count(settings, "train.steps"); /* either replaces the other */
        gw_settings_drop_count(settings, "train.epochs");
    }
    return gw_settings_set(settings, key, equals + 1, "--set", ".", error);
}

gw_status gw_client_read_job(const char *path, const gw_texts *overrides, gw_settings *settings,
                             gw_error *error) {
    gw_settings_init(settings);
    GW_TRY(gw_job_file_read(path, settings, error));
    for (size_t i = 0; i < overrides->count; i++)
        GW_TRY(apply_override(settings, overrides->items[i], error));
    return gw_settings_check(settings, error);
}

gw_status gw_client_open_inputs(const gw_settings *settings, bool has_data, gw_inputs *inputs,
                                gw_error *error) {
    GW_TRY(gw_inputs_open_model(inputs, settings, error));
    if (inputs->origin.has_dropout)
        gw_log(GW_LOG_WARN, "job=%s the model's config asks for dropout, which Gradwire leaves out",
               settings->name);
    return has_data ? gw_inputs_open_data(inputs, settings, error) : GW_OK;
}

void gw_client_print_keys(void) {
    puts("\nKeys of a job file:\n");
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
        printf("  %-25s %s", key->name, key->help);
        for (size_t i = 0; key->choices && key->choices[i]; i++)
            printf("%s%s", i ? ", " : ": ", key->choices[i]);
        printf(key->fallback ? " (default: %s)\n" : "\n", key->fallback);
    }
}

typedef struct listener {
    Gw__JobStatus **latest;
    gw_progress_view *view; /* or NULL */
    gw_status (*check)(gw_error *error);
    bool is_slow; /* the job has the deadline */
    gw_error fault;
} listener;

static void status_arrived(void *context, const void *response) {
    listener *heard = context;
    gw_wire_free(*heard->latest);
    *heard->latest = gw_wire_copy(response, &heard->fault);
    if (heard->view)
        gw_progress_show(heard->view, response);
}

static gw_status ask(const gw_address *coordinator, const char *method,
                     const ProtobufCMessage *request, listener heard, gw_error *error) {
    bool was_reached = *heard.latest != NULL;
    gw_call call = {coordinator,
                    method,
                    request,
                    &gw__job_status__descriptor,
                    heard.is_slow ? DAY_MS : ANSWER_MS,
                    status_arrived,
                    &heard,
                    heard.check};
    gw_status status = gw_call_run(&call, error);
    if (status == GW_OK && !*heard.latest)
        status = gw_fail(error, GW_UNREACHABLE, "it gave no answer");
    if (status == GW_UNREACHABLE)
        gw_error_prefix(error, "%s the coordinator at %s", was_reached ? "lost" : "could not reach",
                        gw_address_format(coordinator).text);
    return status;
}

gw_status gw_client_submit(const gw_address *coordinator, const gw_settings *settings,
                           const gw_uploads *uploads, Gw__JobStatus **status, gw_error *error) {
    gw_setting_list list;
    gw_setting_list_init(&list, settings);
    Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
    request.settings = list.items;
    request.n_settings = list.count;
    request.job_id = gw_random_id();
    request.inputs = (Gw__Input **)uploads->items;
    request.n_inputs = uploads->count;
    return ask(coordinator, GW_METHOD_SUBMIT_JOB, &request.base, (listener){.latest = status},
               error);
}

static gw_status ask_about(const gw_address *coordinator, const char *method, const char *name,
                           listener heard, gw_error *error) {
    Gw__JobRequest request = GW__JOB_REQUEST__INIT;
    request.name = (char *)name;
    return ask(coordinator, method, &request.base, heard, error);
}

gw_status gw_client_get(const gw_address *coordinator, const char *name, Gw__JobStatus **status,
                        gw_error *error) {
    return ask_about(coordinator, GW_METHOD_GET_JOB, name, (listener){.latest = status}, error);
}

gw_status gw_client_checkpoint(const gw_address *coordinator, const char *name,
                               Gw__JobStatus **status, gw_error *error) {
    return ask_about(coordinator, GW_METHOD_CHECKPOINT_JOB, name,
                     (listener){status, .is_slow = true}, error);
}

gw_status gw_client_follow(const gw_invocation *invocation, const char *name,
                           gw_status (*check)(gw_error *error), Gw__JobStatus **status,
                           gw_error *error) {
    const gw_address *coordinator = &invocation->node.coordinator;
    gw_progress_view view = {.json = invocation->json};

    /* A watch also breaks when this process is suspended, so only an unanswered one is final. */
    gw_status followed;
    uint64_t shown;
    do {
        shown = view.statuses_shown;
        followed = ask_about(coordinator, GW_METHOD_WATCH_JOB, name,
                             (listener){status, &view, .check = check}, error);
    } while (followed == GW_UNREACHABLE && view.statuses_shown > shown);
    gw_bar_end(&view.bar);
    return followed;
}

void gw_client_print(const gw_invocation *invocation, const Gw__JobStatus *status) {
    if (invocation->json)
        gw_print_json(gw_job_json(status));
    else
        gw_job_print_summary(status);
}

gw_status gw_client_conclude(gw_invocation *invocation, const Gw__JobStatus *status,
                             gw_error *error) {
    bool succeeded = status->state == GW__JOB_STATE__JOB_STATE_SUCCEEDED;
    if (succeeded || invocation->json)
        gw_client_print(invocation, status);
    if (succeeded)
        return GW_OK;
    invocation->is_reported = true;
    gw_error_from_fault(error, status->fault);
    if (error->status != GW_INVALID) /* whatever a node could not reach, we reached the job */
        error->status = GW_FAILED;
    return gw_fail_within(error, "job %s %s", status->name,
                          status->state == GW__JOB_STATE__JOB_STATE_CANCELLED ? "was cancelled"
                                                                              : "failed");
}
