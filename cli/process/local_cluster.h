/* A coordinator, servers and workers as children of this process, which are started again when they
 * end. For the main thread, except where it says otherwise; one for each process. */
#pragma once

#include "cli/process/program.h"
#include "common/base/files.h"
#include "common/rpc/address.h"
#include "worker/backend/select.h"

#define GW_LOCAL_NODE_LIMIT 1024 /* of each role */

typedef struct gw_local_options {
    uint64_t workers, servers, threads;
    gw_device_choice device;
    gw_device_survey survey;
    gw_path state, log;
    const char *data_paths[3]; /* that the workers may read; some may be empty */
    const char *trace;         /* the file that this process traces to, for the nodes; or NULL */

    const gw_program *program; /* that the workers run; or NULL for the built-in trainer */
    gw_address joined; /* another cluster's coordinator, in place of one of its own; or empty */
    gw_address listen; /* its coordinator's; a free port on loopback if this is empty */
    const char *const *coordinator_flags, *const *server_flags; /* NULL, or they end with NULL */
    bool is_followed;     /* by a thread that notes the steps, and releases the cluster */
    bool ends_with_input; /* the end of standard input counts as Ctrl-C */
} gw_local_options;

/* A GPU makes gradients faster than one server takes them, and leaves the cores to the servers. */
uint64_t gw_local_usual_servers(bool has_gpus);

typedef enum gw_local_phase {
    GW_LOCAL_STARTING,
    GW_LOCAL_RUNNING,
    GW_LOCAL_DRAINING, /* after Ctrl-C or a failure: the workers save the job, and leave */
    GW_LOCAL_DRAINED,
    GW_LOCAL_STOPPED
} gw_local_phase;

typedef struct gw_local_cluster gw_local_cluster;

/* Unsets the variables that would give the children another cluster's settings. */
void gw_local_forget_other_clusters(void);

/* The host by which other machines most likely reach one that listens there, with port 0. */
gw_address gw_local_address(const gw_address *listen);

/* Returns once every process is ready. Destroy the cluster in any case. From here on, SIGINT,
 * SIGTERM and SIGHUP do not end this process. */
gw_status gw_local_cluster_start(const gw_local_options *options, gw_local_cluster **cluster,
                                 gw_address *coordinator, gw_error *error);

/* Keeps the processes running until the cluster is released, and then stops them. One that nobody
 * follows is released once it is drained, as it is when all copies of a program have exited. Stops
 * them at once on a second Ctrl-C, and if one keeps dying. That is a failure, as a program's is. */
gw_status gw_local_cluster_supervise(gw_local_cluster *cluster, gw_error *error);

bool gw_local_cluster_was_interrupted(const gw_local_cluster *cluster);
void gw_local_cluster_destroy(gw_local_cluster *cluster);

/* For any thread. A step that is higher than all before it resets the count of deaths. */
gw_local_phase gw_local_cluster_phase(const gw_local_cluster *cluster);
void gw_local_cluster_note_step(gw_local_cluster *cluster, uint64_t step);
void gw_local_cluster_note_open_job(gw_local_cluster *cluster, bool is_open);
void gw_local_cluster_release(gw_local_cluster *cluster);
