/* The inside of a job, for the files that make up its state machine:
 * job.c (life and status), job_start.c (workers and the plan), job_step.c (commits and results)
 * and job_watch.c (what it waits for, and for how long). */
#pragma once

#include "server/coordinator/job.h"

typedef enum gw_phase {
    GW_PHASE_QUEUED,   /* for workers */
    GW_PHASE_JOINING,  /* for each to bring its manifest, and then for a server */
    GW_PHASE_PLANNING, /* for the servers to accept */
    GW_PHASE_STEPPING,
    GW_PHASE_FINISHING,  /* for the last validation and the digests */
    GW_PHASE_COLLECTING, /* for the model */
    GW_PHASE_ENDED
} gw_phase;

/* Member m computes slots m, m + member_count, and so on. */
typedef struct gw_member {
    gw_node *node; /* NULL for a rank that has not come, and after the end */
    bool joined, reported, finished, waiting;
    uint64_t progress;
    uint32_t slots_sent;
} gw_member;

typedef struct gw_job_server {
    gw_node *node;
    bool accepted;
} gw_job_server;

/* The slots' losses, kept apart so that they are always added in slot order. */
typedef struct gw_tally {
    uint64_t step, weight;
    double loss;
} gw_tally;

enum {
    GW_DEVICE_KIND_LIMIT = 8
};

struct gw_job {
    uint64_t id;
    char name[GW_NAME_BYTES];
    gw_phase phase;
    gw_settings *settings;         /* NULL for a job of fixed ranks, and after the end */
    Gw__SubmitJobRequest *request; /* likewise */
    char *output;
    bool fixed;

    gw_codec codec;
    uint64_t seed, bucket_bytes, steps;
    uint32_t slots, in_flight;
    int64_t timeout_ms;

    gw_member *members;
    uint32_t member_count, joined_count;
    Gw__Join *first_join; /* which all others must match */
    uint32_t first_joiner;

    gw_job_server *servers;
    uint32_t server_count, accepted_count;
    Gw__Plan *plan; /* until the workers have it */
    uint64_t generation;

    uint64_t step, chain;  /* of the last commit */
    uint32_t answer_count; /* reports of this step, or final digests */
    uint32_t first_answerer;
    uint64_t report_digest;
    bool is_finite;
    Gw__NonFinite non_finite;
    gw_tally *losses, *validations;
    uint32_t validation_count;

    int64_t moved_ms; /* when anything last got done */
    char waiting_for[256];
    gw_error verdict;
    char digest[GW_SHA256_TEXT_BYTES];
    bool has_model_to_collect;
    char devices[GW_DEVICE_KIND_LIMIT][64], *device_list[GW_DEVICE_KIND_LIMIT];
    size_t device_count;
    Gw__Metrics metrics;
    Gw__Validation validation;
    Gw__Fault fault;
    Gw__JobStatus status;
};

/* Ends the job for everyone, in the same words. */
void gw_job_end(gw_job *job, const gw_error *verdict, gw_moment at);
void gw_job_conclude(gw_job *job, gw_moment at, gw_status status, const char *format, ...)
    GW_PRINTF(4);

void gw_job_enter(gw_job *job, gw_phase phase, gw_moment at);
void gw_job_moved(gw_job *job, gw_moment at);
void gw_job_wait_for(gw_job *job, const char *what, gw_moment at); /* "" for nothing */
bool gw_job_is_anyone_waiting(const gw_job *job);
void gw_job_tell_members(gw_job *job, gw_effect packed, gw_moment at);
void gw_job_note_device(gw_job *job, const char *device);
gw_status gw_job_make_room(gw_job *job, uint32_t members, gw_error *error);

static inline const char *gw_member_label(const gw_job *job, uint32_t member) {
    return job->members[member].node->label;
}

void gw_job_joined(gw_job *job, uint32_t member, const Gw__Join *join, gw_moment at);
void gw_job_plan_accepted(gw_job *job, gw_job_server *server, const Gw__PlanAccepted *accepted,
                          gw_moment at);
void gw_job_reported(gw_job *job, uint32_t member, const Gw__Report *report, gw_moment at);
void gw_job_evaluated(gw_job *job, uint32_t member, const Gw__Evaluation *evaluation, gw_moment at);
void gw_job_finished(gw_job *job, uint32_t member, const Gw__Finished *finished, gw_moment at);
void gw_job_heard(gw_job *job, uint32_t member, const Gw__Heartbeat *heartbeat, gw_moment at);
