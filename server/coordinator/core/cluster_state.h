/* The inside of a cluster, for cluster.c, cluster_admission.c and cluster_nodes.c. */
#pragma once

#include "server/coordinator/core/cluster.h"
#include "server/coordinator/core/foreign_jobs.h"
#include "server/coordinator/core/registry.h"

struct gw_cluster {
    int64_t lease_ms, ticked_ms;
    gw_path jobs_directory;
    uint64_t generation, last_id;
    gw_registry registry;
    gw_job **jobs; /* the oldest first */
    size_t job_count, job_capacity;
    gw_foreign_jobs foreign;
    gw_node *workers[GW_NODE_LIMIT], *servers[GW_NODE_LIMIT]; /* scratch for scheduling */
};

gw_job *gw_cluster_job_named(const gw_cluster *cluster, const char *name);
gw_job *gw_cluster_job_with_id(const gw_cluster *cluster, uint64_t id);

/* For a new job. An `id` of 0 is made up. */
gw_job_terms gw_cluster_terms(gw_cluster *cluster, uint64_t id);
gw_status gw_cluster_check_name_is_free(gw_cluster *cluster, const char *name, bool is_fixed,
                                        gw_error *error);

/* Takes ownership of `job`, which replaces any of its name. */
gw_status gw_cluster_add_job(gw_cluster *cluster, gw_job *job, gw_error *error);

/* Decides whether a worker that registers is welcome, and finds an elastic program's job. GW_FAILED
 * asks the worker to try again. */
gw_status gw_cluster_admit_worker(gw_cluster *cluster, gw_node *node, const Gw__Register *asked,
                                  gw_moment at, gw_error *error);

/* After the Welcome: gives a worker that is still at work on a job back to it, or releases it. */
void gw_cluster_take_back(gw_cluster *cluster, gw_node *node, const Gw__Register *asked,
                          gw_moment at);

/* After every event that may let a job move on, or end it. */
void gw_cluster_schedule(gw_cluster *cluster, gw_moment at);

void gw_cluster_take_local_checkpoint(gw_cluster *cluster, gw_node *node,
                                      const Gw__LocalCheckpoint *local, gw_moment at);

/* Scheduling does this too. No node points to a job that has ended afterwards, so it may go. */
void gw_cluster_tell_conclusions(gw_cluster *cluster, gw_moment at);
