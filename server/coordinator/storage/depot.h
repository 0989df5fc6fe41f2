/* The artifacts that the coordinator keeps: jobs' inputs in a cache, and their outputs.
 * Owned by the loop's thread. Each function that is given a stream takes it over. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/base/file_set.h"

typedef struct gw_depot_options {
    gw_cache cache;
    bool (*is_needed)(void *context, const char *input_id); /* by a job that has not ended */
    /* A directory of a job's output is whole and durable. */
    void (*stored)(void *context, uint64_t job_id, const char *name);
    void *context;
} gw_depot_options;

typedef struct gw_depot gw_depot;

gw_status gw_depot_create(gw_loop *loop, const gw_depot_options *options, gw_depot **depot,
                          gw_error *error);

/* Stop it, destroy the loop, and then destroy it. Both take NULL. */
void gw_depot_stop(gw_depot *depot);
void gw_depot_destroy(gw_depot *depot);

/* Checks that an input has been uploaded, and keeps it for as long as it is needed. */
gw_status gw_depot_keep_input(gw_depot *depot, const Gw__Input *input, gw_error *error);

/* `output` is the job's directory, or NULL for an input. */
void gw_depot_take_upload(gw_depot *depot, const Gw__UploadLabel *label, const char *output,
                          gw_stream *stream);

void gw_depot_cancel_uploads(gw_depot *depot, uint64_t job_id);

void gw_depot_serve_input(gw_depot *depot, const char *id, gw_stream *stream);

/* Those who give the same `name` share one reading of the files, and it may empty the set. A set
 * with no names is its whole directory as it is now, while a job may be adding to it. */
void gw_depot_serve_files(gw_depot *depot, const char *name, gw_file_set *files, gw_stream *stream);

/* Closes what nobody needs any more. Call it every so often. */
void gw_depot_sweep(gw_depot *depot);

/* Whether anyone is pulling just that directory. */
bool gw_depot_is_serving(const gw_depot *depot, const char *directory);
