/* The inside of a job, for the files that make up its state machine:
 * job.c (life and status), job_start.c (workers and the plan), job_step.c (commits and results),
 * job_output.c (metrics and checkpoints) and job_watch.c (what it waits for, and for how long). */
#pragma once

#include "server/coordinator/job.h"

typedef enum gw_phase {
    GW_PHASE_QUEUED,   /* for workers */
    GW_PHASE_JOINING,  /* for each to bring its manifest, and then for a server */
    GW_PHASE_PLANNING, /* for the servers to accept */
    GW_PHASE_STEPPING,
    GW_PHASE_FINISHING,  /* for the last validation and the digests */
    GW_PHASE_COLLECTING, /* for a last checkpoint, and final/ */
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
    double loss, aux_loss;
} gw_tally;

enum {
    GW_DEVICE_KIND_LIMIT = 8,
    GW_NOTICE_LIMIT = 16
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

    Gw__Assignment *history;  /* only its checkpoints */
    Gw__Metrics last_metrics; /* of an earlier run, like the next */
    Gw__Validation last_validation;
    bool saves, is_checkpoint_wanted;
    /* A checkpoint is copied, then sent, and then durable or given up. */
    uint64_t copied_step, sent_step, checkpoint_step, unsaved_step;
    uint64_t resumed_step, recorded_step;
    gw_error coming_verdict; /* which waits for a checkpoint that is on its way */
    char *notices[GW_NOTICE_LIMIT];
    size_t notice_count;
    int64_t published_ms;

    int64_t moved_ms; /* when anything last got done */
    char waiting_for[256];
    gw_error verdict;
    char digest[GW_SHA256_TEXT_BYTES];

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

void gw_job_notice(gw_job *job, gw_moment at, const char *format, ...) GW_PRINTF(3);
void gw_job_keep_notice(gw_job *job, const char *text);
void gw_job_ask_output(gw_job *job, gw_output_task task, gw_moment at);
void gw_job_resume(gw_job *job, uint64_t step, uint64_t steps);
void gw_job_progressed(gw_job *job, const Gw__Metrics *metrics, gw_moment at);
void gw_job_record_if_whole(gw_job *job, gw_moment at);
bool gw_job_plan_checkpoint(gw_job *job); /* at each commit: whether its step is one */
void gw_job_noticed(gw_job *job, const Gw__Notice *notice, gw_moment at);
void gw_job_fail_once_saved(gw_job *job, const gw_error *verdict, gw_moment at);
void gw_job_collect(gw_job *job, gw_moment at);
