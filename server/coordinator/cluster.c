#include "server/coordinator/cluster.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/settings/setting_list.h"
#include "server/coordinator/roster.h"

#define JOB_LIMIT 65536
#define LISTED_JOB_LIMIT 1024U /* of one server */

static const gw_error job_is_gone = {GW_FAILED, "the job has ended"};

struct gw_cluster {
    int64_t lease_ms;
    gw_path jobs_directory;
    uint64_t generation, last_id;
    gw_roster roster;
    gw_job **jobs; /* the oldest first */
    size_t job_count, job_capacity;
    gw_node *workers[GW_NODE_LIMIT], *servers[GW_NODE_LIMIT]; /* scratch for scheduling */
};

gw_status gw_cluster_create(const gw_cluster_options *options, gw_cluster **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_cluster *cluster = *out;
    cluster->lease_ms = options->lease_ms;
    cluster->generation = options->generation;
    cluster->last_id = options->id_seed;
    snprintf(cluster->jobs_directory.text, sizeof(gw_path), "%s", options->jobs_directory);
    return GW_OK;
}

void gw_cluster_destroy(gw_cluster *cluster) {
    if (!cluster)
        return;
    for (size_t i = 0; i < cluster->job_count; i++)
        gw_job_destroy(cluster->jobs[i]);
    gw_roster_free(&cluster->roster);
    free(cluster->jobs);
    free(cluster);
}

/* Jobs are searched from the newest, as the running ones are. */
static gw_job *job_named(const gw_cluster *cluster, const char *name) {
    for (size_t i = cluster->job_count; i-- > 0;)
        if (strcmp(gw_job_name(cluster->jobs[i]), name) == 0)
            return cluster->jobs[i];
    return NULL;
}

static gw_job *job_with_id(const gw_cluster *cluster, uint64_t id) {
    for (size_t i = cluster->job_count; i-- > 0;)
        if (gw_job_id(cluster->jobs[i]) == id)
            return cluster->jobs[i];
    return NULL;
}

/* An `id` of 0 is made up. */
static gw_job_terms terms_for(gw_cluster *cluster, uint64_t id) {
    return (gw_job_terms){id ? id : gw_random(++cluster->last_id, 0) | 1, cluster->lease_ms,
                          &cluster->generation};
}

/* A job of the trainer goes on from whatever its name has left behind. */
static gw_status check_name_is_free(gw_cluster *cluster, const char *name, bool is_fixed,
                                    gw_error *error) {
    gw_job *holder = job_named(cluster, name);
    if (!holder && cluster->job_count >= JOB_LIMIT)
        return gw_fail(error, GW_EXHAUSTED, "the coordinator already has %d jobs: delete some",
                       JOB_LIMIT);
    if (holder && gw_job_status(holder)->state == GW__JOB_STATE__JOB_STATE_PAUSED)
        return gw_fail(error, GW_INVALID, "a job named %s is paused: resume it, or cancel it",
                       name);
    if (holder && !gw_job_has_ended(holder))
        return gw_fail(error, GW_INVALID, "a job named %s is already queued or running", name);
    if (holder && is_fixed && gw_job_status(holder)->digest[0])
        return gw_fail(error, GW_INVALID,
                       "a job named %s has already succeeded: give this one another name", name);
    return GW_OK;
}

static void remove_job_named(gw_cluster *cluster, const char *name) {
    size_t kept = 0;
    for (size_t i = 0; i < cluster->job_count; i++) {
        if (strcmp(gw_job_name(cluster->jobs[i]), name) == 0)
            gw_job_destroy(cluster->jobs[i]);
        else
            cluster->jobs[kept++] = cluster->jobs[i];
    }
    cluster->job_count = kept;
}

/* Takes ownership of `job`, which replaces any of its name. */
static gw_status add_job(gw_cluster *cluster, gw_job *job, gw_error *error) {
    if (gw_reserve(&cluster->jobs, &cluster->job_capacity, cluster->job_count + 1, sizeof(void *),
                   error) != GW_OK) {
        gw_job_destroy(job);
        return GW_EXHAUSTED;
    }
    remove_job_named(cluster, gw_job_name(job));
    cluster->jobs[cluster->job_count++] = job;
    return GW_OK;
}

gw_status gw_cluster_restore_job(gw_cluster *cluster, const Gw__JobRecord *record,
                                 const gw_history *history, gw_moment at, gw_error *error) {
    gw_job *job;
    GW_TRY(gw_job_restore(terms_for(cluster, record->status->job_id), record, history, at, &job,
                          error));
    return add_job(cluster, job, error);
}

static void dismiss_drained(gw_cluster *cluster, gw_moment at) {
    Gw__Dismissal dismissal = GW__DISMISSAL__INIT;
    for (size_t i = cluster->roster.count; i-- > 0;) {
        gw_node *node = cluster->roster.nodes[i];
        if (!node->is_draining || !node->welcomed || node->job || node->tenancies > 0)
            continue;
        gw_effects_log(at.effects, GW_LOG_INFO, "%s is drained", node->label);
        gw_effects_tell(at.effects, node->peer, GW_TO_NODE(DISMISSAL, dismissal, &dismissal));
        gw_effects_close(at.effects, node->peer, &(gw_error){GW_OK, ""});
        gw_roster_remove(&cluster->roster, node);
    }
}

/* The oldest job chooses first, and every job uses all the servers. Small jobs must not starve one
 * that needs many workers; but one that needs more than there are holds nobody up. */
static void schedule(gw_cluster *cluster, gw_moment at) {
    const gw_job *ahead = NULL;
    uint32_t trainers = 0;
    for (size_t i = 0; i < cluster->roster.count; i++)
        trainers += cluster->roster.nodes[i]->role == GW__ROLE__ROLE_TRAINER;
    for (size_t i = 0; i < cluster->job_count; i++) {
        gw_job *job = cluster->jobs[i];
        if (gw_job_has_ended(job))
            continue;
        const gw_roster *roster = &cluster->roster;
        gw_codec codec = gw_job_codec(job);
        gw_offering offering = {
            cluster->workers, cluster->servers,
            gw_roster_available(roster, GW__ROLE__ROLE_TRAINER, codec, cluster->workers),
            gw_roster_available(roster, GW__ROLE__ROLE_SERVER, codec, cluster->servers), ahead};
        gw_job_advance(job, &offering, at);
        uint32_t awaited = gw_job_workers_awaited(job);
        if (!ahead && awaited > offering.worker_count && awaited <= trainers)
            ahead = job;
    }
    dismiss_drained(cluster, at);
}

gw_status gw_cluster_check_request(gw_cluster *cluster, const Gw__SubmitJobRequest *request,
                                   gw_submission *submission, gw_error *error) {
    gw_settings *settings = &submission->settings;
    submission->request = request;
    GW_TRY(gw_settings_from_list(settings, request->settings, request->n_settings, error));
    if (request->n_inputs > GW_INPUT_LIMIT)
        return gw_fail(error, GW_INVALID, "a job has at most %d inputs", GW_INPUT_LIMIT);
    for (size_t i = 0; i < request->n_inputs; i++)
        GW_TRY(gw_input_check(request->inputs[i], error));
    if (!job_with_id(cluster, request->job_id))
        GW_TRY(check_name_is_free(cluster, settings->name, false, error));
    return gw_path_join(&submission->output, cluster->jobs_directory.text, settings->name, error);
}

gw_status gw_cluster_submit(gw_cluster *cluster, const gw_submission *submission, gw_moment at,
                            const Gw__JobStatus **status, gw_error *error) {
    const Gw__SubmitJobRequest *request = submission->request;
    gw_job *job = job_with_id(cluster, request->job_id);
    if (!job) {
        GW_TRY(gw_job_create(terms_for(cluster, request->job_id), &submission->settings, request,
                             submission->output.text, &job, error));
        if (gw_job_take_history(job, &submission->history, at, error) != GW_OK) {
            gw_job_destroy(job);
            return GW_EXHAUSTED;
        }
        GW_TRY(add_job(cluster, job, error));
        gw_job_submitted(job, at);
        schedule(cluster, at);
    }
    *status = gw_job_status(job);
    return GW_OK;
}

gw_status gw_cluster_job_status(gw_cluster *cluster, const char *name, const Gw__JobStatus **status,
                                gw_error *error) {
    gw_job *job = job_named(cluster, name);
    if (job) {
        *status = gw_job_status(job);
        return GW_OK;
    }
    gw_suggestion suggestion = {.typed = name};
    for (size_t i = 0; i < cluster->job_count; i++)
        gw_suggestion_consider(&suggestion, gw_job_name(cluster->jobs[i]));
    gw_error_set(error, GW_INVALID, "there is no job named '%.80s'", name);
    if (suggestion.best)
        gw_append(error->message, sizeof error->message, "; did you mean '%s'?", suggestion.best);
    return GW_INVALID;
}

static gw_status find_job(gw_cluster *cluster, const Gw__JobRequest *request, gw_job **job,
                          gw_error *error) {
    const Gw__JobStatus *status;
    GW_TRY(gw_cluster_job_status(cluster, request->name, &status, error));
    if (request->job_id && request->job_id != status->job_id)
        return gw_fail(error, GW_INVALID, "another job has taken the name %s", status->name);
    *job = job_named(cluster, request->name);
    return GW_OK;
}

gw_status gw_cluster_look_up(gw_cluster *cluster, const Gw__JobRequest *request,
                             const Gw__JobStatus **status, gw_error *error) {
    gw_job *job;
    GW_TRY(find_job(cluster, request, &job, error));
    *status = gw_job_status(job);
    return GW_OK;
}

gw_status gw_cluster_control(gw_cluster *cluster, const Gw__JobRequest *request, gw_control control,
                             gw_moment at, gw_error *error) {
    gw_job *job;
    GW_TRY(find_job(cluster, request, &job, error));
    GW_TRY(gw_job_control(job, control, at, error));
    schedule(cluster, at);
    return GW_OK;
}

gw_status gw_cluster_delete(gw_cluster *cluster, const Gw__JobRequest *request, gw_moment at,
                            gw_error *error) {
    gw_job *job;
    GW_TRY(find_job(cluster, request, &job, error));
    if (!gw_job_has_ended(job))
        return gw_fail(error, GW_INVALID, "job %s has not ended: cancel it first",
                       gw_job_name(job));
    gw_effects_delete(at.effects, gw_job_name(job));
    gw_effects_log(at.effects, GW_LOG_INFO, "job=%s deleted", gw_job_name(job));
    remove_job_named(cluster, request->name);
    return GW_OK;
}

void gw_cluster_each_job(gw_cluster *cluster, void (*visit)(void *context, const Gw__JobStatus *),
                         void *context) {
    for (size_t i = 0; i < cluster->job_count; i++)
        visit(context, gw_job_status(cluster->jobs[i]));
}

void gw_cluster_each_node(gw_cluster *cluster, gw_moment at,
                          void (*visit)(void *context, const Gw__NodeStatus *), void *context) {
    char *names[LISTED_JOB_LIMIT];
    for (size_t i = 0; i < cluster->roster.count; i++) {
        gw_node *node = cluster->roster.nodes[i];
        Gw__NodeStatus status = gw_node_status(node, at.now_ms);
        status.jobs = names;
        if (node->job)
            names[status.n_jobs++] = (char *)gw_job_name(node->job);
        for (size_t j = cluster->job_count;
             j-- > 0 && status.n_jobs < GW_MIN(node->tenancies, LISTED_JOB_LIMIT);)
            if (gw_job_is_served_by(cluster->jobs[j], node))
                names[status.n_jobs++] = (char *)gw_job_name(cluster->jobs[j]);
        if (node->welcomed)
            visit(context, &status);
    }
}

bool gw_cluster_needs_input(const gw_cluster *cluster, const char *id) {
    for (size_t i = cluster->job_count; i-- > 0;)
        if (gw_job_needs_input(cluster->jobs[i], id))
            return true;
    return false;
}

gw_status gw_cluster_expects_output(gw_cluster *cluster, uint64_t job_id, const char *name,
                                    const char **directory, gw_error *error) {
    gw_job *job = job_with_id(cluster, job_id);
    if (!job)
        return gw_fail(error, GW_FAILED, "no job is waiting for '%.80s'", name);
    GW_TRY(gw_job_expects_output(job, name, error));
    *directory = gw_job_status(job)->output;
    return GW_OK;
}

void gw_cluster_output_stored(gw_cluster *cluster, uint64_t job_id, const char *name,
                              gw_moment at) {
    gw_job *job = job_with_id(cluster, job_id);
    if (job)
        gw_job_output_stored(job, name, at);
    schedule(cluster, at);
}

void gw_cluster_output_done(gw_cluster *cluster, uint64_t job_id, gw_output_task task,
                            const gw_error *outcome, gw_moment at) {
    gw_job *job = job_with_id(cluster, job_id);
    if (job)
        gw_job_output_done(job, task, outcome, at);
    schedule(cluster, at);
}

void gw_cluster_surveyed(gw_cluster *cluster, uint64_t job_id, const gw_history *history,
                         gw_moment at) {
    gw_job *job = job_with_id(cluster, job_id);
    gw_error error;
    if (job && !gw_job_has_ended(job) && gw_job_take_history(job, history, at, &error) != GW_OK)
        gw_job_output_done(job, GW_OUTPUT_SURVEY, &error, at);
    schedule(cluster, at);
}

static void drain(gw_cluster *cluster, gw_node *node, gw_moment at) {
    if (!node->is_draining)
        gw_effects_log(at.effects, GW_LOG_INFO, "%s is draining", node->label);
    node->is_draining = true;
    schedule(cluster, at);
}

gw_status gw_cluster_drain(gw_cluster *cluster, const char *name, gw_moment at, gw_peer *peer,
                           gw_error *error) {
    gw_node *node;
    GW_TRY(gw_roster_find_named(&cluster->roster, name, &node, error));
    if (node->role == GW__ROLE__ROLE_LIBRARY || !node->recovers)
        return gw_fail(error, GW_INVALID, "%s cannot hand its work over: it is %s", node->label,
                       node->recovers ? "a program's own rank" : "of an earlier release");
    *peer = node->peer;
    Gw__Drain news = GW__DRAIN__INIT;
    gw_effects_tell(at.effects, node->peer, GW_TO_NODE(DRAIN, drain, &news));
    drain(cluster, node, at);
    return GW_OK;
}

gw_status gw_cluster_request_checkpoint(gw_cluster *cluster, const char *name, uint64_t *step,
                                        gw_error *error) {
    const Gw__JobStatus *status;
    GW_TRY(gw_cluster_job_status(cluster, name, &status, error));
    return gw_job_request_checkpoint(job_named(cluster, name), step, error);
}

static void welcome(gw_cluster *cluster, gw_node *node, gw_moment at) {
    Gw__Welcome message = GW__WELCOME__INIT;
    message.name = node->name;
    message.lease_ms = (uint64_t)cluster->lease_ms;
    message.heartbeat_ms = GW_TICK_MS;
    message.recovers = true;
    node->welcomed = true;
    node->heard_ms = at.now_ms;
    gw_effects_tell(at.effects, node->peer, GW_TO_NODE(WELCOME, welcome, &message));
    gw_effects_log(at.effects, GW_LOG_INFO, "%s registered", node->label);
}

static void refuse(gw_peer peer, const char *who, const gw_error *why, gw_moment at) {
    gw_effects_log(at.effects, GW_LOG_WARN, "refused %s: %s", who, why->message);
    gw_effects_close(at.effects, peer, why);
}

/* `why` is NULL for a node that left on purpose. */
static void remove_node(gw_cluster *cluster, gw_node *node, const char *why, gw_moment at) {
    if (why)
        gw_effects_log(at.effects, GW_LOG_WARN, "lost %s: %s", node->label, why);
    else
        gw_effects_log(at.effects, GW_LOG_INFO, "%s left", node->label);
    for (size_t i = 0; i < cluster->job_count; i++)
        gw_job_node_gone(cluster->jobs[i], node, why, at);
    gw_roster_remove(&cluster->roster, node);
}

/* A process has one session, so it has given up any earlier one. */
static void end_earlier_session(gw_cluster *cluster, uint64_t process_id, gw_moment at) {
    static const gw_error why = {GW_UNREACHABLE, "it has connected anew"};
    gw_node *earlier = gw_roster_find_process(&cluster->roster, process_id);
    if (!earlier)
        return;
    gw_effects_close(at.effects, earlier->peer, &why);
    remove_node(cluster, earlier, why.message, at);
}

static void take_back(gw_cluster *cluster, gw_node *node, uint64_t job_id, gw_moment at) {
    gw_job *job = job_with_id(cluster, job_id);
    if (job)
        gw_job_take_back(job, node, at);
    else
        gw_effects_send(at.effects, node->peer,
                        gw_effects_pack_release(at.effects, job_id, &job_is_gone));
}

static void register_node(gw_cluster *cluster, gw_peer peer, const char *host,
                          const Gw__NodeMessage *message, gw_moment at) {
    gw_error error = {GW_INVALID, "a session must begin with Register"};
    if (message->kind_case != GW__NODE_MESSAGE__KIND_REGISTRATION) {
        refuse(peer, host, &error, at);
        return;
    }
    const Gw__Register *asked = message->registration;
    gw_node *node;
    end_earlier_session(cluster, asked->process_id, at);
    if (gw_roster_add(&cluster->roster, peer, host, asked, &node, &error) != GW_OK) {
        refuse(peer, host, &error, at);
    } else if (node->role == GW__ROLE__ROLE_SERVER) {
        gw_effects_probe(at.effects, peer, node->address);
    } else {
        welcome(cluster, node, at);
        if (node->role == GW__ROLE__ROLE_TRAINER && node->recovers && asked->job_id)
            take_back(cluster, node, asked->job_id, at);
    }
    schedule(cluster, at);
}

void gw_cluster_probed(gw_cluster *cluster, gw_peer peer, uint64_t process_id, const char *why,
                       gw_moment at) {
    gw_node *node = gw_roster_find(&cluster->roster, peer);
    if (!node || node->welcomed)
        return;
    if (process_id == node->process_id) {
        welcome(cluster, node, at);
        schedule(cluster, at);
        return;
    }
    gw_error error;
    gw_error_set(&error, GW_INVALID,
                 "it advertises %s, but dialling that failed (%s): set --advertise to an address "
                 "at which the other nodes reach it",
                 node->address, process_id ? "another server answers there" : why);
    refuse(peer, node->name, &error, at);
    gw_roster_remove(&cluster->roster, node);
}

void gw_cluster_peer_lost(gw_cluster *cluster, gw_peer peer, const char *why, gw_moment at) {
    gw_node *node = gw_roster_find(&cluster->roster, peer);
    if (!node)
        return;
    remove_node(cluster, node, why, at);
    schedule(cluster, at);
}

static gw_status join_as_rank(gw_cluster *cluster, gw_node *node, const char *host,
                              const Gw__Join *join, gw_moment at, gw_error *error) {
    const Gw__FixedRank *asked = join->fixed;
    GW_TRY(gw_rank_check(asked, error));
    if (node->role != GW__ROLE__ROLE_LIBRARY || node->job)
        return gw_fail(error, GW_INVALID, "only a library without a job may ask for a rank");
    gw_format(node->label, sizeof node->label, "rank %u (%s)", asked->rank, host);

    uint64_t known_id = join->position ? join->position->job_id : 0;
    gw_job *job = known_id ? job_with_id(cluster, known_id) : job_named(cluster, asked->job_name);
    if (job && !known_id)
        gw_job_give_way(job, node, join, at);
    const gw_error *verdict = job        ? gw_job_verdict_for_latecomer(job, node, join, at)
                              : known_id ? &job_is_gone
                                         : NULL;
    if (verdict) {
        *error = *verdict;
        return error->status = gw_error_status(error);
    }
    if (!job || gw_job_has_ended(job)) {
        GW_TRY(check_name_is_free(cluster, asked->job_name, true, error));
        GW_TRY(gw_job_create_fixed(terms_for(cluster, 0), asked, at, &job, error));
        GW_TRY(add_job(cluster, job, error));
    }
    return gw_job_admit_rank(job, node, join, at, error);
}

static void join(gw_cluster *cluster, gw_node *node, const char *host,
                 const Gw__NodeMessage *message, gw_moment at) {
    gw_error error = job_is_gone;
    uint64_t id = 0;
    bool taken;
    if (message->join->job_case == GW__JOIN__JOB_FIXED) {
        taken = join_as_rank(cluster, node, host, message->join, at, &error) == GW_OK;
    } else {
        id = message->join->assigned_job_id;
        taken = node->role == GW__ROLE__ROLE_TRAINER && node->job && gw_job_id(node->job) == id;
        if (taken)
            gw_job_received(node->job, node, message, at);
    }
    if (!taken)
        gw_effects_send(at.effects, node->peer, gw_effects_pack_release(at.effects, id, &error));
    schedule(cluster, at);
}

static gw_job *job_addressed(const gw_cluster *cluster, const gw_node *node,
                             const Gw__NodeMessage *message) {
    switch (message->kind_case) {
    case GW__NODE_MESSAGE__KIND_PLAN_ACCEPTED:
        return job_with_id(cluster, message->plan_accepted->job_id);
    case GW__NODE_MESSAGE__KIND_REPORT:
        return job_with_id(cluster, message->report->job_id);
    case GW__NODE_MESSAGE__KIND_PROGRESS:
        return job_with_id(cluster, message->progress->job_id);
    case GW__NODE_MESSAGE__KIND_EVALUATION:
        return job_with_id(cluster, message->evaluation->job_id);
    case GW__NODE_MESSAGE__KIND_FINISHED:
        return job_with_id(cluster, message->finished->job_id);
    case GW__NODE_MESSAGE__KIND_POSITION:
        return job_with_id(cluster, message->position->job_id);
    case GW__NODE_MESSAGE__KIND_NOTICE:
        return job_with_id(cluster, message->notice->job_id);
    case GW__NODE_MESSAGE__KIND_FAILURE:
        return job_with_id(cluster, message->failure->job_id);
    default:
        return node->job;
    }
}

static void route(gw_cluster *cluster, gw_node *node, const Gw__NodeMessage *message,
                  gw_moment at) {
    Gw__Heartbeat answer = GW__HEARTBEAT__INIT;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_HEARTBEAT) {
        gw_effects_tell(at.effects, node->peer, GW_TO_NODE(HEARTBEAT, heartbeat, &answer));
        node->memory_reserved = message->heartbeat->memory_reserved;
    }
    gw_job *job = job_addressed(cluster, node, message);
    if (job && !gw_job_has_ended(job) && gw_job_received(job, node, message, at))
        schedule(cluster, at);
}

void gw_cluster_received(gw_cluster *cluster, gw_peer peer, const char *host,
                         const Gw__NodeMessage *message, gw_moment at) {
    gw_node *node = gw_roster_find(&cluster->roster, peer);
    if (!node) {
        register_node(cluster, peer, host, message, at);
        return;
    }
    node->heard_ms = at.now_ms;
    if (message->kind_case == GW__NODE_MESSAGE__KIND_LEAVE) {
        gw_effects_close(at.effects, peer, &(gw_error){GW_OK, ""});
        gw_cluster_peer_lost(cluster, peer, NULL, at);
    } else if (message->kind_case == GW__NODE_MESSAGE__KIND_JOIN) {
        join(cluster, node, host, message, at);
    } else if (message->kind_case == GW__NODE_MESSAGE__KIND_DRAIN) {
        drain(cluster, node, at);
    } else {
        route(cluster, node, message, at);
    }
}

void gw_cluster_tick(gw_cluster *cluster, gw_moment at) {
    for (size_t i = cluster->roster.count; i-- > 0;) {
        gw_node *node = cluster->roster.nodes[i];
        if (!node->welcomed || at.now_ms - node->heard_ms < cluster->lease_ms)
            continue;
        gw_error why;
        gw_error_set(&why, GW_UNREACHABLE, "it was silent for %s",
                     gw_duration_text((double)cluster->lease_ms / 1e3).text);
        gw_effects_close(at.effects, node->peer, &why);
        remove_node(cluster, node, why.message, at);
    }
    for (size_t i = 0; i < cluster->job_count; i++)
        gw_job_tick(cluster->jobs[i], at);
    schedule(cluster, at);
}
