/* `gradwire train`: a real cluster on this machine, for the length of one job. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/children.h"
#include "cli/client.h"
#include "common/base/log.h"
#include "worker/backend/select.h"

enum {
    NODE_LIMIT = (GW_CHILD_LIMIT - 1) / 2
};

typedef struct local_cluster {
    uint64_t workers, servers, threads;
    gw_device_choice device;
    gw_device_survey survey;
    gw_path output, state, log;
} local_cluster;

/* The coordinator keeps a job's output under its state directory, so that place is made a link. */
static gw_status prepare_state(local_cluster *cluster, const char *job, gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&cluster->log, cluster->output.text, "cluster.log", error));
    GW_TRY(gw_path_join(&cluster->state, cluster->output.text, ".gradwire-cluster", error));
    gw_directory_remove(cluster->state.text); /* what a killed run left */
    GW_TRY(gw_path_join(&path, cluster->state.text, "jobs", error));
    GW_TRY(gw_directory_create(path.text, error));
    GW_TRY(gw_path_join(&path, path.text, job, error));
    return symlink("../..", path.text) == 0 ? GW_OK : gw_fail_on_path(error, "create", path.text);
}

static gw_status start_node(const local_cluster *cluster, const char *coordinator, bool is_worker,
                            uint64_t index, gw_error *error) {
    const char *role = is_worker ? "worker" : "server";
    uint64_t spare_cores = gw_usable_cores() / (cluster->workers + cluster->servers);
    char name[32], threads[32], device[32] = "cpu";
    gw_format(name, sizeof name, "%s-%" PRIu64, role, index + 1);
    gw_format(threads, sizeof threads, "%" PRIu64,
              is_worker ? cluster->threads : GW_CLAMP(spare_cores, 1, 4));
    if (cluster->survey.gpus > 0)
        gw_format(device, sizeof device, "cuda:%d",
                  cluster->device.ordinal >= 0 ? cluster->device.ordinal
                                               : (int)index % cluster->survey.gpus);
    const char *arguments[] = {role,        "--json", "--coordinator",
                               coordinator, "--name", name,
                               "--threads", threads,  is_worker ? "--device" : NULL,
                               device,      NULL};
    return gw_children_start(name, arguments, cluster->log.text, error);
}

static gw_status start_cluster(const local_cluster *cluster, gw_address *coordinator,
                               gw_error *error) {
    /* Every process is ours and on loopback. */
    unsetenv("GRADWIRE_TLS");
    /* Idle threads that spin would take the cores from the other processes. */
    if (cluster->workers * cluster->threads > gw_usable_cores())
        setenv("OMP_WAIT_POLICY", "passive", 0);
    const char *arguments[] = {"coordinator",       "--json", "--listen", "127.0.0.1:0", "--state",
                               cluster->state.text, NULL};
    GW_TRY(gw_children_start("the coordinator", arguments, cluster->log.text, error));
    GW_TRY(gw_children_await(coordinator, error));
    gw_address_text address = gw_address_format(coordinator);
    for (uint64_t i = 0; i < cluster->servers; i++)
        GW_TRY(start_node(cluster, address.text, false, i, error));
    for (uint64_t i = 0; i < cluster->workers; i++)
        GW_TRY(start_node(cluster, address.text, true, i, error));
    GW_TRY(gw_children_await(&(gw_address){0}, error));
    return gw_children_check(error);
}

/* Without the coordinator's last word, the result is what was last heard, and why it stopped. */
static gw_status conclude(gw_invocation *invocation, const local_cluster *cluster,
                          const Gw__JobStatus *heard, gw_status followed, gw_error *error) {
    gw_error cause = *error;
    Gw__JobStatus result = *heard;
    Gw__Fault fault;
    result.output = (char *)cluster->output.text;
    if (gw_children_were_interrupted() && !heard->digest[0]) {
        result.state = GW__JOB_STATE__JOB_STATE_CANCELLED;
        gw_error_set(&cause, GW_FAILED, "interrupted after step %" PRIu64, heard->step);
    } else if (followed != GW_OK) {
        result.state = GW__JOB_STATE__JOB_STATE_FAILED;
    }
    if (result.state != heard->state) {
        fault = gw_fault_from_error(&cause);
        result.fault = &fault;
    }
    return gw_client_conclude(invocation, &result, error);
}

static gw_status run_job(gw_invocation *invocation, local_cluster *cluster,
                         const gw_settings *settings, gw_error *error) {
    GW_TRY(prepare_state(cluster, settings->name, error));
    gw_log(GW_LOG_INFO, "job=%s workers=%" PRIu64 " servers=%" PRIu64 ", on %s, %s", settings->name,
           cluster->workers, cluster->servers, cluster->survey.gpus ? "GPUs" : "the CPU",
           cluster->survey.reason);
    gw_children_catch_signals();
    Gw__JobStatus *job = NULL;
    gw_status status = start_cluster(cluster, &invocation->node.coordinator, error);
    if (status == GW_OK) /* the workers are on this machine, so nothing is uploaded */
        status = gw_client_submit(&invocation->node.coordinator, settings, &(gw_uploads){0}, &job,
                                  error);
    if (status == GW_OK)
        status = gw_client_follow(invocation, settings->name, gw_children_check, &job, error);
    gw_children_stop();
    gw_directory_remove(cluster->state.text);
    if (job)
        status = conclude(invocation, cluster, job, status, error);
    else if (gw_children_were_interrupted())
        status = gw_fail(error, GW_FAILED, "interrupted before the job began");
    gw_wire_free(job);
    return status;
}

static gw_status size_cluster(local_cluster *cluster, const gw_settings *settings,
                              gw_error *error) {
    if (cluster->workers == 0)
        cluster->workers = GW_MAX(settings->workers.min,
                                  cluster->device.ordinal < 0 ? (uint64_t)cluster->survey.gpus : 1);
    if (cluster->workers < settings->workers.min || cluster->workers > NODE_LIMIT) {
        gw_error_set(error, GW_INVALID,
                     "the job would wait forever for %" PRIu64 " workers, with %" PRIu64,
                     settings->workers.min, GW_MIN(cluster->workers, NODE_LIMIT));
        return gw_settings_blame(settings, "workers.min", error);
    }
    if (cluster->threads == 0)
        cluster->threads = GW_MAX(gw_usable_cores() / cluster->workers, 1);
    return GW_OK;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *path = NULL, *device = "auto", *output = NULL;
    gw_texts overrides = {0};
    local_cluster cluster = {.servers = 1};
    const gw_flag flags[] = {
        {"JOB.yaml", NULL, GW_FLAG_TEXT, &path, "the job file"},
        {"--workers", "N", GW_FLAG_COUNT, &cluster.workers, "(default: one for each GPU, or 1)", 1,
         NODE_LIMIT},
        {"--servers", "N", GW_FLAG_COUNT, &cluster.servers, "(default: 1)", 1, NODE_LIMIT},
        {"--threads", "N", GW_FLAG_COUNT, &cluster.threads,
         "for each worker (default: its share of the cores)", 1, 1024},
        {"--device", "DEVICE", GW_FLAG_TEXT, &device, "auto (the default), cpu, cuda or cuda:N"},
        {"--output", "DIR", GW_FLAG_TEXT, &output,
         "for final/, checkpoints and metrics; a job goes on from what is there (default: "
         "runs/NAME)"},
        {"--set", "KEY=VALUE", GW_FLAG_TEXTS, &overrides, "override a key; may be repeated"},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_settings settings;
    GW_TRY(gw_device_choice_parse(device, &cluster.device, error));
    GW_TRY(gw_client_read_job(path, &overrides, &settings, error));
    gw_inputs inputs = {0};
    gw_status checked = gw_client_open_inputs(&settings, true, &inputs, error);
    gw_inputs_close(&inputs);
    GW_TRY(checked);
    GW_TRY(gw_device_survey_machine(cluster.device, &cluster.survey, error));
    GW_TRY(size_cluster(&cluster, &settings, error));

    int lock;
    GW_TRY(gw_path_absolute(&cluster.output, output ? "." : "runs", output ? output : settings.name,
                            error));
    GW_TRY(gw_directory_create(cluster.output.text, error));
    GW_TRY(gw_directory_lock(cluster.output.text, &lock, error));
    gw_status status = run_job(invocation, &cluster, &settings, error);
    close(lock);
    return status;
}

const gw_command gw_train_command = {"train", "Run a job on this machine, through local processes",
                                     GW_REACH_LOCAL, run, gw_client_print_keys};
