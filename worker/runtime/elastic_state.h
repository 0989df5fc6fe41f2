/* The inside of a gw_elastic, which makes a user's program a client of the runtime.
 * elastic_session.c registers the program and hears what becomes of its job, elastic_identity.c
 * describes it, elastic_errands.c turns the runtime's work into its errands, and elastic_sharing.c
 * passes results between its workers. */
#pragma once

#include <stdatomic.h>

#include "worker/runtime/runtime.h"

/* What has become of the program's job, as the loop's thread hears it. */
typedef struct gw_job_news {
    bool is_welcomed, is_dismissed;
    gw_error fault; /* that ends this worker */

    /* Once the job has succeeded. */
    gw_sha256_text digest;
    uint64_t last_step;
    bool leads;
} gw_job_news;

struct gw_elastic {
    /* These never change once it is open. */
    gw_worker_node node;
    gw_node_options node_options;
    gw_caller caller; /* asks the program's `should_stop`, and remembers a yes */
    bool (*should_stop)(void *context);
    void *context;
    gw_settings settings;
    Gw__Join *join; /* holds the manifest */

    gw_session_listener listener;
    uint64_t job_id;  /* belongs to the loop's thread */
    gw_job_news news; /* the node's monitor guards it */

    atomic_bool is_draining;

    /* The rest belongs to the program's thread. */
    gw_checkpoint identity;
    gw_assignment assignment; /* has no message while the worker has no place in the job */
    gw_runtime runtime;
    gw_error fault; /* that every later call gives */
    gw_job_news result;
    gw_errand errand;
    bool has_errand;

    gw_snapshot *start; /* the state as it began, to which a job without a checkpoint goes back */
    bool is_at_start;   /* the program's state is still that one */
    bool loads_start;   /* the present load is of that state, and not of files that were pulled */
    bool has_result;    /* it has loaded the last state of a job that succeeded without it */
};

static inline bool gw_elastic_is_at(const gw_elastic *elastic, gw_errand_kind kind) {
    return elastic->has_errand && elastic->errand.kind == kind;
}

static inline bool gw_elastic_has_commit(gw_elastic *elastic) {
    return gw_elastic_is_at(elastic, GW_ERRAND_STEP) && gw_runtime_has_commit(&elastic->runtime);
}

/* Waits until `is_over` says so, under the node's monitor, or for a tenth of a second at most.
 * Fails if the program wants to stop. */
gw_status gw_elastic_wait(gw_elastic *elastic, bool (*is_over)(const gw_elastic *), bool *was,
                          gw_error *error);

/* The description is for gw_wire_free. It is NULL if the program has no traits. */
gw_status gw_elastic_describe(const gw_elastic_options *options, Gw__Description **description,
                              gw_error *error);
gw_status gw_elastic_identify(gw_elastic *elastic, const Gw__Description *description,
                              gw_error *error);
