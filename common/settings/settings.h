/* A job's settings. One table (keys.c) says what each key means, and drives reading, checking and
 * writing them; docs/job-file.md describes them. */
#pragma once

#include "common/base/files.h"
#include "common/base/rounds.h"
#include "common/base/text.h"

typedef enum gw_schedule {
    GW_SCHEDULE_COSINE,
    GW_SCHEDULE_LINEAR,
    GW_SCHEDULE_CONSTANT
} gw_schedule;

typedef enum gw_optimizer_kind {
    GW_OPTIMIZER_ADAMW,
    GW_OPTIMIZER_MUON
} gw_optimizer_kind;

/* A share of the training data, or a file of its own. */
typedef struct gw_validation {
    double fraction;
    gw_path path; /* empty unless it is a file */
} gw_validation;

#define GW_SETTING_LIMIT 64

/* Choices hold an index into their key's list of names; 0 stands for a count that was left open. */
typedef struct gw_settings {
    char name[GW_NAME_BYTES];
    struct {
        gw_path from;
        char from_as_written[200]; /* which may be a name on the hub; empty if it is longer */
        uint64_t family, layers, heads, width, vocab, context;
        uint64_t hidden_width, kv_heads, head_width, window, tied, experts, experts_per_token;
        double rope_theta, dropout;
    } model;
    struct {
        gw_path path;
        uint64_t format, prefetch, mounted;
        gw_validation validation;
    } data;
    struct {
        uint64_t steps, epochs, batch, slots, micro_batch, recompute, precision, seed, log_every,
            eval_every, local_steps;
        double aux_weight;
    } train;
    struct {
        double lr, min_lr, beta1, beta2, eps, weight_decay, clip;
        uint64_t kind, warmup, schedule;
    } optimizer;
    struct {
        double lr, momentum;
    } outer;
    struct {
        uint64_t codec, bucket_bytes, in_flight, connections, timeout_ms, least_rate;
        double ratio;
    } exchange;
    struct {
        uint64_t min, attempts;
    } workers;
    struct {
        uint64_t every, interval_ms, keep;
    } checkpoint;

    /* For each row of the table: where its value came from, or "" if it was not given. */
    char origins[GW_SETTING_LIMIT][128];
} gw_settings;

void gw_settings_init(gw_settings *settings); /* sets the defaults */

/* `origin` begins any message ("job.yaml:7"). A relative path is taken from `directory`. */
gw_status gw_settings_set(gw_settings *settings, const char *key, const char *value,
                          const char *origin, const char *directory, gw_error *error);

/* Unsets a count that has no default. */
void gw_settings_drop_count(gw_settings *settings, const char *key);

/* For a job that is being submitted: sets the keys whose defaults follow from other keys as if they
 * had been given, so that the job and its checkpoints keep those values. Then checks them all. */
gw_status gw_settings_complete(gw_settings *settings, gw_error *error);

/* Checks that nothing is missing, and that the values agree with each other. */
gw_status gw_settings_check(const gw_settings *settings, gw_error *error);

static inline bool gw_settings_have_rounds(const gw_settings *settings) {
    return settings->train.local_steps > 1;
}

static inline gw_rounds gw_settings_rounds(const gw_settings *settings) {
    return (gw_rounds){settings->train.local_steps, settings->train.steps};
}

/* The time between two checkpoints, or 0 if they go by steps alone. */
uint64_t gw_settings_checkpoint_interval_ms(const gw_settings *settings);

/* Where a key was set, or NULL if it has its default. */
const char *gw_settings_origin(const gw_settings *settings, const char *key);

/* Prefixes a fault that the value of `key` caused with the key and the place where it was set. */
gw_status gw_settings_prefix_origin(const gw_settings *settings, const char *key, gw_error *error);
