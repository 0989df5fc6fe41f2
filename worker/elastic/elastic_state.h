/* The inside of an elastic program's worker. enlistment.c gives it a place in a job, errands.c
 * finds the program's next errand, and steps.c and orders.c turn the two kinds of duty into those.
 *
 * The program asks, and is never called back. So a duty that needs its help sets `errand`, returns,
 * and is entered again once that has been done. */
#pragma once

#include <stdatomic.h>

#include "worker/elastic/bundle.h"
#include "worker/exchange/attach.h"
#include "worker/member/custody.h"

/* What has become of its job, as the loop's thread hears it. */
typedef struct gw_news {
    bool is_welcomed, is_dismissed;
    gw_error fault;        /* that ends this worker */
    gw_sha256_text digest; /* once the job has succeeded */
} gw_news;

/* A checkpoint is copied after its step, and uploaded in the background after the next. */
typedef struct gw_archive {
    gw_bundle *copied, *sent;
    uint64_t copied_step, sent_step;
    gw_thread thread;
    bool is_busy; /* guarded by the station's monitor */
} gw_archive;

struct gw_elastic {
    /* Fixed once it is open. */
    gw_station station;
    gw_node_options node;
    gw_program program; /* its `should_stop` is ours, which remembers a yes */
    bool (*should_stop)(void *context);
    void *context;
    gw_settings settings;
    gw_tensor *manifest;
    size_t tensor_count;

    gw_session_listener listener;
    uint64_t enlisted_job_id; /* the loop's */
    gw_news news;             /* guarded by the station's monitor */

    atomic_bool is_draining;

    /* The rest is the caller's. */
    gw_checkpoint identity;   /* for its checkpoints */
    gw_engagement engagement; /* with an assignment and an exchange, or with neither */
    gw_exchange *exchange;
    gw_custody custody;
    gw_error fault; /* that every later call gives */
    gw_sha256_text digest;
    gw_errand errand;
    bool has_errand;

    /* The program's state. */
    uint64_t step;
    gw_bundle *start;   /* as it began: the job goes back there if it has no checkpoint */
    gw_bundle *current; /* as it is, or NULL */
    gw_bundle *offered;
    bool loads_start; /* and not what the custody has pulled */

    const Gw__Order *order; /* that is being carried out, or NULL */
    bool has_loaded;        /* for that order, or for the job's end */

    bool leads, is_stepping, is_checkpoint_due;
    int64_t began_us, ended_us; /* of the step at hand, and of the last; the latter may be 0 */
    Gw__Metrics metrics;        /* of the last step that was applied here, unless its own is 0 */
    gw_archive archive;
};

static inline gw_status gw_elastic_ask(gw_elastic *elastic, gw_errand_kind kind) {
    elastic->errand = (gw_errand){kind};
    elastic->has_errand = true;
    return GW_OK;
}

/* enlistment.c. Waits until `is_over` says so, under the station's monitor, or for a tenth of a
 * second at most. Fails if the program wants to stop. */
gw_status gw_elastic_wait(gw_elastic *elastic, bool (*is_over)(const gw_elastic *), bool *was,
                          gw_error *error);

/* identity.c. The description, which is NULL if there are no traits, is for gw_wire_free. */
gw_status gw_elastic_describe(const gw_elastic_options *options, Gw__Description **description,
                              gw_error *error);
gw_status gw_elastic_identify(gw_elastic *elastic, const Gw__Description *description,
                              gw_error *error);

/* errands.c */
gw_status gw_elastic_ask_load(gw_elastic *elastic, uint64_t step);
void gw_elastic_disengage(gw_elastic *elastic); /* once its engagement has ended */

/* steps.c */
gw_status gw_elastic_begin_step(gw_elastic *elastic, const gw_step *step, gw_error *error);
gw_status gw_elastic_conclude_step(gw_elastic *elastic, gw_error *error);
gw_status gw_elastic_await_upload(gw_elastic *elastic, gw_error *error);
void gw_elastic_end_upload(gw_elastic *elastic); /* waits for it, whatever the program says */

/* orders.c */
gw_status gw_elastic_obey(gw_elastic *elastic, gw_error *error);
void gw_elastic_stop_sharing(gw_elastic *elastic);
