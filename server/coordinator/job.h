/* One job, from its first worker to its end: joining, the plan, and each step's commit.
 * A state machine without sockets, clocks, files or locks. The cluster owns it and its nodes. */
#pragma once

#include "common/manifest/manifest.h"
#include "common/settings/settings.h"
#include "server/coordinator/history.h"
#include "server/coordinator/node.h"

typedef struct gw_job gw_job;

/* A job for the built-in trainer, which is queued until gw_job_assign. */
gw_status gw_job_create(uint64_t id, const gw_settings *settings,
                        const Gw__SubmitJobRequest *request, const char *output, gw_job **job,
                        gw_error *error);

gw_status gw_job_take_history(gw_job *job, const gw_history *history, gw_moment at,
                              gw_error *error);

/* A job that its ranks bring, as the first of them describes it. */
gw_status gw_job_create_fixed(uint64_t id, const Gw__FixedRank *first, gw_moment at, gw_job **job,
                              gw_error *error);

/* A job from before a restart. One that had not ended has failed. */
gw_status gw_job_restore(const Gw__JobStatus *stored, gw_job **job, gw_error *error);

void gw_job_destroy(gw_job *job);

/* Points into the job, and is valid until its next event. */
const Gw__JobStatus *gw_job_status(gw_job *job);

const char *gw_job_name(const gw_job *job);
uint64_t gw_job_id(const gw_job *job);
bool gw_job_has_ended(const gw_job *job);
gw_codec gw_job_codec(const gw_job *job);

/* How many idle trainers a queued job would take, of those there are: 0 if it needs more, or is
 * not queued. It notes what it is waiting for. */
uint32_t gw_job_workers_wanted(gw_job *job, uint32_t workers, uint32_t servers, gw_moment at);
void gw_job_assign(gw_job *job, gw_node *const *workers, uint32_t count, gw_moment at);

/* Every worker has joined, and only servers are missing. */
bool gw_job_needs_plan(const gw_job *job);
void gw_job_plan(gw_job *job, gw_node *const *servers, uint32_t count, uint64_t generation,
                 gw_moment at);

/* Fails if the rank is turned away. A rank that disagrees with the others fails the whole job. */
gw_status gw_job_admit_rank(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at,
                            gw_error *error);

/* Why the job failed, if this rank belongs to it and is only late to hear; otherwise NULL. */
const gw_error *gw_job_verdict_for_latecomer(gw_job *job, const Gw__FixedRank *rank, gw_moment at);

/* Ignores what is stale, repeated, or from a node that has no part in the job. */
void gw_job_received(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at);

/* `why` is NULL if the node left on purpose. Afterwards the job holds no pointer to it. */
void gw_job_node_gone(gw_job *job, gw_node *node, const char *why, gw_moment at);

bool gw_job_needs_input(const gw_job *job, const char *id);

/* Whether it has asked a worker for this directory of its output; and that it has come. */
bool gw_job_expects_output(const gw_job *job, const char *name);
void gw_job_output_stored(gw_job *job, const char *name, gw_moment at);
void gw_job_output_done(gw_job *job, gw_output_task task, const gw_error *outcome, gw_moment at);

/* Gives the step that will be saved. */
gw_status gw_job_request_checkpoint(gw_job *job, uint64_t *step, gw_error *error);

void gw_job_tick(gw_job *job, gw_moment at);
