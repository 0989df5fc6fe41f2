/* `gradwire train`: a real cluster on this machine, for the length of one job. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/client/client.h"
#include "cli/process/run_output.h"
#include "common/base/log.h"
#include "common/base/privacy.h"
#include "common/base/trace.h"
#include "server/coordinator/storage/output.h"

/* Submits the job and follows it on a thread of its own, while the main thread supervises the
 * processes. */
typedef struct follower {
    gw_local_cluster *cluster;
    const gw_settings *settings;
    Gw__OnChange on_change;
    gw_channel channel;
    gw_progress_view view;
    gw_local_phase last_phase; /* the last phase in which it still calls */
    Gw__JobStatus *job;
    gw_status outcome;
    gw_error why;
} follower;

/* The coordinator keeps a job's output under its state directory, so that place is made a link. */
static gw_status prepare_state(gw_local_options *options, const char *output, const char *job,
                               gw_error *error) {
    gw_path path;
    GW_TRY(gw_run_output_prepare(options, output, error));
    GW_TRY(gw_path_join(&path, options->state.text, "jobs", error));
    GW_TRY(gw_directory_create(path.text, error));
    GW_TRY(gw_path_join(&path, path.text, job, error));
    return symlink("../..", path.text) == 0 ? GW_OK : gw_fail_on_path(error, "create", path.text);
}

/* The coordinator would count the workers that are there when the job starts, and a death at that
 * moment must not change the result. */
static gw_status settle_slots(gw_settings *settings, uint64_t workers, const char *output,
                              gw_error *error) {
    if (settings->train.slots)
        return GW_OK;
    gw_history history;
    bool is_new = gw_output_read_history(output, &history, error) == GW_OK && history.slots == 0;
    gw_history_free(&history);
    char slots[32];
    gw_format(slots, sizeof slots, "%" PRIu64, GW_MIN(workers, settings->train.batch));
    return is_new ? gw_settings_set(settings, "train.slots", slots, "--workers", ".", error)
                  : GW_OK;
}

static gw_status check_cluster(void *context, gw_error *error) {
    follower *self = context;
    gw_local_cluster_note_step(self->cluster, self->job ? self->job->step : 0);
    if (gw_local_cluster_phase(self->cluster) > self->last_phase)
        return gw_fail(error, GW_FAILED, "the cluster has stopped");
    return GW_OK;
}

static gw_status submit_and_follow(follower *self, gw_error *error) {
    const char *name = self->settings->name;
    self->last_phase = GW_LOCAL_DRAINING;
    /* The workers are on this machine, so nothing is uploaded. */
    GW_TRY(gw_client_submit(&self->channel, self->settings, &(gw_uploads){0}, self->on_change,
                            &self->job, error));
    gw_status status = gw_client_follow(&self->channel, name, &self->view, &self->job, error);
    if (status == GW_OK || gw_local_cluster_phase(self->cluster) != GW_LOCAL_DRAINED)
        return status;
    self->last_phase = GW_LOCAL_DRAINED;
    return gw_client_get(&self->channel, name, &self->job, error);
}

static void *follow(void *context) {
    follower *self = context;
    self->outcome = submit_and_follow(self, &self->why);
    gw_local_cluster_release(self->cluster);
    return NULL;
}

static gw_status run_cluster(const gw_local_options *options, gw_node_options *node,
                             follower *following, gw_error *error) {
    GW_TRY(gw_local_cluster_start(options, &following->cluster, &node->coordinator, error));
    following->channel =
        (gw_channel){node, GW_DEFAULT_TIMEOUT, {check_cluster, following}, .was_reached = true};
    gw_thread thread = {0};
    GW_TRY(gw_thread_start(&thread, "gw-follower", follow, following, error));
    gw_status status = gw_local_cluster_supervise(following->cluster, error);
    gw_thread_join(&thread);
    if (status != GW_OK)
        return status;
    *error = following->why;
    return following->outcome;
}

static gw_status run_job(gw_invocation *invocation, gw_local_options *options, const char *output,
                         gw_settings *settings, Gw__OnChange on_change, gw_error *error) {
    GW_TRY(settle_slots(settings, options->workers, output, error));
    options->data_paths[0] = settings->model.from.text;
    options->data_paths[1] = settings->data.path.text;
    options->data_paths[2] = settings->data.validation.path.text;
    GW_TRY(prepare_state(options, output, settings->name, error));
    gw_log(GW_LOG_INFO, "job=%s workers=%" PRIu64 " servers=%" PRIu64 ", on %s, %s", settings->name,
           options->workers, options->servers, options->survey.gpus ? "GPUs" : "the CPU",
           options->survey.reason);
    follower following = {.settings = settings, on_change, .view = {.json = invocation->json}};
    gw_status status = run_cluster(options, &invocation->node, &following, error);
    bool was_interrupted = gw_local_cluster_was_interrupted(following.cluster);
    gw_local_cluster_destroy(following.cluster);
    gw_directory_remove(options->state.text);
    if (following.job)
        status =
            gw_client_conclude_local(invocation, output, following.job, was_interrupted, error);
    else if (was_interrupted)
        status = gw_fail(error, GW_FAILED, "interrupted before the job began");
    gw_wire_free(following.job);
    return status;
}

static gw_status size_cluster(gw_local_options *cluster, const gw_settings *settings,
                              gw_error *error) {
    if (cluster->workers == 0)
        cluster->workers = GW_MAX(settings->workers.min,
                                  cluster->device.ordinal < 0 ? (uint64_t)cluster->survey.gpus : 1);
    if (cluster->workers < settings->workers.min || cluster->workers > GW_LOCAL_NODE_LIMIT) {
        gw_error_set(error, GW_INVALID,
                     "the job would wait forever for %" PRIu64 " workers, with %" PRIu64,
                     settings->workers.min, GW_MIN(cluster->workers, GW_LOCAL_NODE_LIMIT));
        return gw_settings_prefix_origin(settings, "workers.min", error);
    }
    if (cluster->servers == 0)
        cluster->servers = gw_local_usual_servers(cluster->survey.gpus > 0);
    if (cluster->threads == 0)
        cluster->threads = GW_MAX(gw_usable_cores() / cluster->workers, 1);
    return GW_OK;
}

static gw_status secure_cluster(const char *directory, gw_security *ours, gw_error *error) {
    gw_local_forget_other_clusters();
    if (!directory)
        return GW_OK;
    gw_path path;
    gw_credentials *theirs;
    GW_TRY(gw_path_join(&path, directory, "node", error));
    GW_TRY(gw_credentials_open(path.text, GW_NODES, &theirs, error));
    int failure = setenv("GRADWIRE_TLS", gw_credentials_directory(theirs), 1);
    gw_credentials_release(theirs);
    if (failure)
        return gw_fail(error, GW_EXHAUSTED, "out of memory");
    GW_TRY(gw_path_join(&path, directory, "operator", error));
    return gw_credentials_open(path.text, GW_OPERATORS, &ours->tls, error);
}

/* A trained model contains its base's weights and can repeat its data, so it is private if they
 * are. */
static void inherit_privacy(const gw_settings *settings, const gw_inputs *inputs) {
    const char *base = settings->model.from.text;
    if ((base[0] && !gw_tree_is_public(base)) || !gw_file_set_is_public(&inputs->training_files) ||
        !gw_file_set_is_public(&inputs->validation_files))
        umask(umask(S_IRWXG | S_IRWXO) | S_IRWXG | S_IRWXO);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *path = NULL, *device = "auto", *output = NULL, *tls = NULL;
    const char *on_change_text = "error";
    gw_texts overrides = {0};
    gw_local_options cluster = {.is_followed = true};
    const gw_flag flags[] = {
        {"JOB.yaml", NULL, GW_FLAG_TEXT, &path, "the job file"},
        {"--workers", "N", GW_FLAG_COUNT, &cluster.workers,
         "workers to start (default: one for each GPU, or 1)", 1, GW_LOCAL_NODE_LIMIT},
        {"--servers", "N", GW_FLAG_COUNT, &cluster.servers,
         "aggregation servers to start (default: 1, or up to 4 on GPUs)", 1, GW_LOCAL_NODE_LIMIT},
        {"--threads", "N", GW_FLAG_COUNT, &cluster.threads,
         "for each worker (default: its share of the cores)", 1, 1024},
        {"--device", "DEVICE", GW_FLAG_TEXT, &device, "auto (the default), cpu, cuda or cuda:N"},
        {"--output", "DIR", GW_FLAG_TEXT, &output,
         "for final/, checkpoints and metrics; a job goes on from what is there (default: "
         "runs/NAME)"},
        {"--set", "KEY=VALUE", GW_FLAG_TEXTS, &overrides, "override a key; may be repeated"},
        GW_ON_CHANGE_FLAG(on_change_text),
        {"--tls", "DIR", GW_FLAG_TEXT, &tls,
         "use mutual TLS, with what `gradwire certs DIR` wrote"},
        GW_TRACE_FLAG(cluster.trace),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(secure_cluster(tls, &invocation->node.security, error));
    gw_settings settings;
    Gw__OnChange on_change;
    GW_TRY(gw_client_read_on_change(on_change_text, &on_change, error));
    GW_TRY(gw_device_choice_parse(device, &cluster.device, error));
    GW_TRY(gw_client_read_job(path, &overrides, &settings, error));
    gw_inputs inputs = {0};
    gw_status checked = gw_client_open_inputs(&settings, true, &inputs, error);
    inherit_privacy(&settings, &inputs);
    gw_inputs_close(&inputs);
    GW_TRY(checked);
    GW_TRY(gw_device_survey_machine(cluster.device, &cluster.survey, error));
    GW_TRY(size_cluster(&cluster, &settings, error));

    int lock;
    gw_path directory;
    GW_TRY(gw_path_absolute(&directory, output ? "." : "runs", output ? output : settings.name,
                            error));
    GW_TRY(gw_directory_create(directory.text, error));
    GW_TRY(gw_directory_lock(directory.text, &lock, error));
    gw_status status =
        cluster.trace && gw_trace_open(cluster.trace, "train", GW_TRACE_LIMIT_BYTES, error)
            ? gw_fail_within(error, "--trace")
            : run_job(invocation, &cluster, directory.text, &settings, on_change, error);
    gw_trace_close();
    gw_directory_unlock(directory.text, lock);
    return status;
}

const gw_command gw_train_command = {"train", "Run a job on this machine, through local processes",
                                     GW_COMMAND_LOCAL, run, gw_client_print_keys};
