/* `gradwire run`: a user's command as the workers of a private cluster, or of one that it joins. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/client/client.h"
#include "cli/client/join.h"
#include "cli/client/status_list.h"
#include "cli/output.h"
#include "cli/process/run_output.h"
#include "common/base/clock.h"
#include "common/base/log.h"

#define USAGE "gradwire run [options] -- python train.py"

enum {
    POLL_MS = 200,
    PROGRESS_MS = 5000,
    JOIN_TIMEOUT_MS = 20000
};

/* Follows the program's jobs on a thread of its own, while the main thread supervises. */
typedef struct follower {
    gw_local_cluster *cluster;
    const char *output;
    gw_channel channel;
    gw_progress_view view;
    Gw__JobStatus *job; /* the newest */
    int64_t shown_ms;
} follower;

static gw_status check_cluster(void *context, gw_error *error) {
    follower *self = context;
    if (gw_local_cluster_phase(self->cluster) == GW_LOCAL_STOPPED)
        return gw_fail(error, GW_FAILED, "the cluster has stopped");
    return GW_OK;
}

/* The program prints too, so progress is a line now and then, and not a bar. */
static void show(follower *self) {
    Gw__JobStatus status = *self->job;
    Gw__Metrics metrics = status.metrics ? *status.metrics : (Gw__Metrics)GW__METRICS__INIT;
    metrics.logged = metrics.step > 0 && gw_now_ms() - self->shown_ms >= PROGRESS_MS;
    status.metrics = &metrics;
    if (gw_local_cluster_phase(self->cluster) > GW_LOCAL_RUNNING) /* no worker is to come */
        status.waiting_for = "";
    self->shown_ms = metrics.logged ? gw_now_ms() : self->shown_ms;
    gw_progress_show(&self->view, &status);
    gw_run_output_show_job(self->output, status.name);
}

/* A lost rank fails the hook's job, which its launcher may yet begin again. */
static bool is_open(const Gw__JobStatus *job) {
    return !gw_job_state_is_final(job->state) ||
           (job->state == GW__JOB_STATE__JOB_STATE_FAILED && !job->is_program);
}

static gw_status look(follower *self, gw_status_list *jobs, gw_error *error) {
    GW_TRY(gw_list_jobs(&self->channel, jobs, error));
    uint64_t steps = 0;
    bool has_open_job = false;
    const Gw__JobStatus *newest = NULL;
    for (size_t i = 0; i < jobs->count; i++) {
        newest = jobs->items[i];
        steps += newest->step;
        has_open_job |= is_open(newest);
    }
    gw_local_cluster_note_step(self->cluster, steps);
    gw_local_cluster_note_open_job(self->cluster, has_open_job);
    if (!newest)
        return GW_OK;
    if (self->job && self->job->job_id != newest->job_id) {
        gw_wire_free(self->job);
        self->job = NULL;
        self->view = (gw_progress_view){self->view.json, .has_no_bar = true};
    }
    GW_TRY(gw_client_get(&self->channel, newest->name, &self->job, error));
    show(self);
    return GW_OK;
}

static void *follow(void *context) {
    follower *self = context;
    gw_status_list jobs = {0};
    gw_error ignored; /* a coordinator that stays away ends the cluster, with the cause */
    for (bool is_last = false; !is_last;) {
        is_last = gw_local_cluster_phase(self->cluster) >= GW_LOCAL_DRAINED;
        look(self, &jobs, &ignored);
        if (!is_last)
            usleep(1000 * POLL_MS);
    }
    gw_status_list_clear(&jobs);
    gw_local_cluster_release(self->cluster);
    return NULL;
}

static gw_status supervise(gw_invocation *invocation, const gw_local_options *options,
                           follower *following, gw_error *error) {
    gw_node_options *node = &invocation->node;
    GW_TRY(gw_local_cluster_start(options, &following->cluster, &node->coordinator, error));
    gw_address_text address = gw_address_format(&node->coordinator);
    gw_log(GW_LOG_INFO, "the results go to %s, and the coordinator is at %s", following->output,
           address.text);
    if (invocation->json)
        gw_print_json(json_pack("{s:s, s:s}", "event", "ready", "address", address.text));
    else if (options->ends_with_input && puts(address.text) >= 0)
        fflush(stdout);
    following->channel = (gw_channel){node,
                                      GW_DEFAULT_TIMEOUT,
                                      {check_cluster, following},
                                      .is_quiet = true,
                                      .was_reached = true};
    gw_thread thread = {0};
    GW_TRY(gw_thread_start(&thread, "gw-follower", follow, following, error));
    gw_status status = gw_local_cluster_supervise(following->cluster, error);
    gw_thread_join(&thread);
    return status;
}

/* The command may fail after its job has succeeded, or exit without having finished it. */
static gw_status conclude(gw_invocation *invocation, const follower *following, gw_status outcome,
                          bool was_interrupted, gw_error *error) {
    const Gw__JobStatus *job = following->job;
    bool has_succeeded = job && job->state == GW__JOB_STATE__JOB_STATE_SUCCEEDED;
    if (outcome == GW_OK && was_interrupted && (!job || has_succeeded))
        return gw_fail(error, GW_FAILED, "interrupted %s",
                       job ? "after the job had succeeded" : "before a job began");
    if (outcome != GW_OK && (!job || has_succeeded))
        return outcome;
    if (!job)
        return gw_fail(error, GW_INVALID,
                       "the command has ended without starting a job: it must use "
                       "gradwire.transformers.Trainer, gradwire.torch.Elastic or the hook");
    if (outcome == GW_OK)
        gw_error_set(error, GW_FAILED, "the command has ended before its job, after step %" PRIu64,
                     job->step);
    gw_path output = gw_run_output_of_job(following->output, job->name);
    return gw_client_conclude_local(invocation, output.text, job, was_interrupted, error);
}

static gw_status run_privately(gw_invocation *invocation, gw_local_options *options,
                               const char *output, gw_error *error) {
    follower following = {.output = output,
                          .view = {invocation->json && options->program, .has_no_bar = true},
                          .shown_ms = gw_now_ms()};
    options->is_followed = true;
    GW_TRY(gw_run_output_prepare(options, output, error));
    GW_TRY(gw_run_output_take_jobs(options, output, error));
    gw_status status = supervise(invocation, options, &following, error);
    bool was_interrupted = gw_local_cluster_was_interrupted(following.cluster);
    gw_local_cluster_destroy(following.cluster);
    gw_directory_remove(options->state.text);
    if (options->program)
        status = conclude(invocation, &following, status, was_interrupted, error);
    gw_wire_free(following.job);
    return status;
}

static gw_status run_in_output(gw_invocation *invocation, gw_local_options *options,
                               const char *output, gw_error *error) {
    char name[GW_NAME_BYTES] = "program";
    gw_path directory;
    int lock;
    if (options->program)
        gw_program_name(options->program->command, name, sizeof name);
    gw_local_forget_other_clusters();
    GW_TRY(gw_path_absolute(&directory, output ? "." : "runs", output ? output : name, error));
    GW_TRY(gw_directory_create(directory.text, error));
    GW_TRY(gw_directory_lock(directory.text, &lock, error));
    gw_status status = run_privately(invocation, options, directory.text, error);
    gw_directory_unlock(directory.text, lock);
    return status;
}

/* A node may not ask about jobs, so the command's own output is all that shows. */
static gw_status run_joined(gw_invocation *invocation, gw_local_options *options, const char *token,
                            gw_error *error) {
    gw_cluster_access access;
    GW_TRY(gw_join(token, JOIN_TIMEOUT_MS, &access, error));
    GW_TRY(gw_address_parse(access.coordinator.text, &options->joined, error));
    GW_TRY(gw_path_join(&options->log, access.tls.text, "server.log", error));
    gw_local_forget_other_clusters();
    if (setenv("GRADWIRE_TLS", access.tls.text, 1) != 0)
        return gw_fail(error, GW_EXHAUSTED, "out of memory");
    gw_log(GW_LOG_INFO, "joined the coordinator at %s", access.coordinator.text);
    gw_local_cluster *cluster = NULL;
    gw_status status =
        gw_local_cluster_start(options, &cluster, &invocation->node.coordinator, error);
    if (status == GW_OK)
        status = gw_local_cluster_supervise(cluster, error);
    if (status == GW_OK && gw_local_cluster_was_interrupted(cluster))
        status = gw_fail(error, GW_FAILED, "interrupted; the same command joins the job again");
    gw_local_cluster_destroy(cluster);
    if (status == GW_OK && invocation->json)
        gw_print_json(
            json_pack("{s:s, s:s}", "event", "finished", "coordinator", access.coordinator.text));
    return status;
}

/* A script may use those that the built-in trainer cannot. */
static int count_gpus(void) {
    const gw_backend_module *module;
    gw_error no_gpu;
    int count;
    return gw_module_find_gpus((gw_device_choice){GW_BACKEND_CUDA, -1}, &module, &count, &no_gpu)
               ? 0
               : count;
}

static gw_status count_workers(gw_local_options *options, gw_program *program, gw_error *error) {
    if (gw_program_is_launcher(program->command)) {
        if (options->workers > 1)
            return gw_fail(
                error, GW_INVALID,
                "--workers: the command is a launcher, which starts its ranks by itself");
        options->workers = 1;
        return GW_OK;
    }
    program->gpus = count_gpus();
    if (options->workers > 0)
        return GW_OK;
    options->workers = (uint64_t)GW_CLAMP(program->gpus, 1, GW_PROGRAM_COPY_LIMIT);
    if (program->gpus > 0)
        gw_log(GW_LOG_INFO, "starting a worker for each GPU, %" PRIu64 " in all", options->workers);
    else
        gw_log(GW_LOG_INFO, "starting one worker, since no GPU was found; --workers starts more");
    return GW_OK;
}

/* The number of threads is left alone, since a job's bits may depend on it. */
static gw_status set_environment(const gw_local_options *options, uint64_t threads,
                                 gw_error *error) {
    char number[32];
    gw_format(number, sizeof number, "%" PRIu64, threads);
    if ((threads && setenv("OMP_NUM_THREADS", number, 1)) || setenv("PYTHONUNBUFFERED", "1", 0) ||
        (options->workers > 1 && setenv("OMP_WAIT_POLICY", "passive", 0)))
        return gw_fail(error, GW_EXHAUSTED, "out of memory");
    return GW_OK;
}

/* Leaves only this command's own arguments in the invocation. */
static char *const *split_off_command(gw_invocation *invocation) {
    for (int at = 0; at < invocation->count; at++) {
        if (strcmp(invocation->arguments[at], "--") == 0) {
            invocation->count = at;
            return invocation->arguments[at + 1] ? &invocation->arguments[at + 1] : NULL;
        }
    }
    return NULL;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *output = NULL, *token = NULL;
    uint64_t threads = 0;
    gw_local_options options = {.servers = UINT64_MAX};
    gw_program program = {split_off_command(invocation)};
    const gw_flag flags[] = {
        {"--workers", "N", GW_FLAG_COUNT, &options.workers,
         "copies of the command to start (default: one for each GPU, or 1)", 1,
         GW_PROGRAM_COPY_LIMIT},
        {"--servers", "N", GW_FLAG_COUNT, &options.servers,
         "aggregation servers to start (default: 1, or up to 4 on GPUs; may be 0 with --join)", 0,
         GW_LOCAL_NODE_LIMIT},
        {"--threads", "N", GW_FLAG_COUNT, &threads, "sets OMP_NUM_THREADS for each copy", 1, 1024},
        {"--output", "DIR", GW_FLAG_TEXT, &output,
         "for final/, checkpoints and metrics; a job goes on from what is there (default: "
         "runs/SCRIPT)"},
        GW_JOIN_FLAG(token),
        {"--serve", NULL, GW_FLAG_SWITCH, &options.ends_with_input,
         "run no command: print the coordinator's address, and stop when standard input ends"},
        {0}};
    if (gw_flags_parse(invocation, flags, error) != GW_OK) {
        if (!program.command)
            gw_append(error->message, sizeof error->message, ". Write: " USAGE);
        return gw_error_status(error);
    }
    if (options.ends_with_input && (program.command || token || options.workers))
        return gw_fail(error, GW_INVALID, "--serve takes no command, no --workers and no --join");
    if (!options.ends_with_input && !program.command)
        return gw_fail(error, GW_INVALID, "the command is missing. Write: " USAGE);
    token = program.command ? gw_join_token(token) : NULL;
    if (token && output)
        return gw_fail(error, GW_INVALID,
                       "with a join token the results stay at the coordinator, so --output has no "
                       "use: run `gradwire fetch` there");
    if (options.servers == UINT64_MAX)
        options.servers = gw_local_usual_servers(!token && count_gpus() > 0);
    if (!token && options.servers == 0)
        return gw_fail(error, GW_INVALID, "--servers: a private cluster needs at least one");
    if (program.command) {
        program.output = invocation->json ? STDERR_FILENO : STDOUT_FILENO;
        options.program = &program;
        GW_TRY(count_workers(&options, &program, error));
        GW_TRY(set_environment(&options, threads, error));
    }
    return token ? run_joined(invocation, &options, token, error)
                 : run_in_output(invocation, &options, output, error);
}

static void print_usage(void) {
    puts("\nThe command follows the options: " USAGE);
}

const gw_command gw_run_command = {"run",
                                   "Run your own script, on this machine or as part of a cluster",
                                   GW_COMMAND_LOCAL, run, print_usage};
