/* The inside of a job, for the files that make up its state machine. docs/recovery.md tells the
 * story.
 *
 * A job steps under a plan. Whatever goes wrong or changes ends that plan, and the job regroups: it
 * looks at what it has, asks for the first thing that it lacks, and looks again at the next event.
 * So a fault during a recovery needs no code of its own. */
#pragma once

#include "server/coordinator/core/job.h"

typedef enum gw_phase {
    GW_PHASE_QUEUED,     /* for its first workers */
    GW_PHASE_REGROUPING, /* before each plan, and after the last */
    GW_PHASE_PLANNING,   /* for the servers to accept */
    GW_PHASE_STEPPING,
    GW_PHASE_CLOSING, /* for final/, or for a checkpoint that a verdict waits for */
    GW_PHASE_ENDED
} gw_phase;

enum {
    GW_DEVICE_KIND_LIMIT = 8,
    GW_NOTICE_LIMIT = 16,
    GW_EVENT_LIMIT = 100,
    GW_SLOW_LIMIT = 8,
    GW_CAUSE_BYTES = 384
};

typedef struct gw_job_server {
    gw_node *node;
    bool accepted;
} gw_job_server;

/* The slots' losses, kept apart so that they are always added in slot order. */
typedef struct gw_tally {
    uint64_t step, weight;
    double loss, aux_loss;
} gw_tally;

/* When a worker would finish one more slot, while they are being dealt. */
typedef struct gw_bid {
    gw_node *node;
    double pace, end;
    uint32_t seniority;
    bool has_slot;
} gw_bid;

/* A node that the job waits for to come back. */
typedef struct gw_absentee {
    uint64_t process_id;
    int64_t until_ms;
    bool is_server;
    uint32_t rank;
    char cause[GW_CAUSE_BYTES]; /* a rank's: the job's verdict, if it does not */
} gw_absentee;

/* The end of a job of fixed ranks, from the first rank's leaving until the last one's. */
typedef struct gw_leaving {
    bool has_begun;
    gw_error reason;  /* the first failure; or else, with GW_OK, which rank left first */
    int64_t since_ms; /* when that was heard */
} gw_leaving;

/* The steps of fixed ranks that were not finite, and the latest unbroken run of them. */
typedef struct gw_non_finite_steps {
    uint64_t count, run_first_step, run_last_step;
    uint32_t run_slot, run_tensor; /* in its first step */
} gw_non_finite_steps;

/* A process that the job does without for a while. */
typedef struct gw_bar {
    uint64_t process_id;
    int64_t since_ms;
    uint32_t count;
    uint64_t busy_bytes; /* that other jobs had of a server which had no room; or 0 */
} gw_bar;

/* A worker that was lost in the troubled step, and a bit for each slot that it had. */
typedef struct gw_casualty {
    uint64_t process_id, slots[GW_SLOT_LIMIT / 64];
} gw_casualty;

/* What has gone wrong at one step. */
typedef struct gw_trouble {
    uint64_t step;
    int64_t since_ms;
    uint32_t broken_links, disagreements;
    gw_casualty *casualties;
    size_t casualty_count, casualty_capacity;
} gw_trouble;

/* The events, and the clock of those that are not over. */
typedef struct gw_chronicle {
    Gw__Event *events[GW_EVENT_LIMIT];
    size_t count;
    int64_t halted_ms, planned_ms, transfer_ms, looked_ms;
    bool is_halted, is_transferring;
} gw_chronicle;

/* A checkpoint is copied, sent after the next commit, and then durable or given up. */
typedef struct gw_saving {
    const gw_node *copier, *sender; /* or NULL */
    uint64_t copied_step, sent_step, wanted_step, ordered_step, durable_step, unsaved_step;
    bool is_wanted_now;
    uint32_t failures; /* of the last step's */
} gw_saving;

/* Where the steps' time goes, as running means. */
typedef struct gw_advice {
    uint64_t steps, slowest_id;
    double step_s, network_s, data_s, slowest_s;
    char slowest[sizeof((gw_node *)0)->label], hint[256];
} gw_advice;

/* How the job's chunks are fitted to its links. */
typedef struct gw_flow_fit {
    uint64_t chunk_bytes;               /* 0 until the links are known */
    uint32_t connections;               /* to each server, as is wanted; 0 stands for 1 */
    uint32_t planned_connections;       /* under the last plan, like the next three */
    uint64_t slot_bytes, largest_bytes; /* of all of a slot's chunks, and of the largest */
    bool is_local;                      /* all its nodes are on one host */
    uint64_t steps, next_look;          /* that were measured */
    double rate;                        /* a worker's best since the last look, in bytes a second */
} gw_flow_fit;

struct gw_job {
    gw_job_terms terms;
    char name[GW_NAME_BYTES];
    gw_phase phase;
    gw_settings *settings;         /* NULL for a job of fixed ranks, and after the end */
    Gw__SubmitJobRequest *request; /* likewise, but a program's stays after its success */
    Gw__Description *description;  /* a program's, for as long as the request; or NULL */
    char *output;
    double submitted_s, ended_s;
    bool is_pausing, is_paused, is_cancelled;
    bool fixed;
    bool is_program;   /* its workers are elastic programs */
    bool is_brittle;   /* it has a worker that cannot follow it to another plan */
    bool is_under_way; /* its workers have had a plan */
    bool has_stepped;  /* until then, a fault is likelier the job's than a node's */

    gw_coding coding;
    uint64_t seed, bucket_bytes, steps;
    uint32_t slots, in_flight, attempts;
    int64_t timeout_ms;

    gw_node **members; /* the longest-standing first */
    size_t member_capacity;
    uint32_t member_count;
    Gw__Join *reference; /* which all others must match */
    char referee[sizeof((gw_node *)0)->label];
    gw_absentee *absentees;
    size_t absentee_count, absentee_capacity;
    uint64_t *hearers; /* [rank]: the process that has heard of the job, or of its verdict; or 0 */
    gw_leaving leaving;
    gw_non_finite_steps non_finite_steps;
    gw_bar *bars;
    size_t bar_count, bar_capacity;
    char lack_of_room[GW_CAUSE_BYTES]; /* if that is why a server refused the last plan */
    uint64_t last_order;

    uint64_t generation;    /* 0 before the first plan */
    gw_node **slot_members; /* [slot], under a plan */
    gw_job_server *servers; /* likewise */
    uint64_t *server_ids;   /* of the last plan */
    uint32_t planned_count, server_count, server_id_count, accepted_count;
    Gw__Plan *plan;           /* until the workers have it */
    int64_t change_wanted_ms; /* since when another plan would be better; or GW_NEVER */

    /* The job's replica: that of the last commit. */
    uint64_t step, chain, fingerprint;
    bool is_anchored;         /* there has been one */
    int64_t mourned_until_ms; /* for a holder to come back, once none is left */
    Gw__Commit commit;        /* of `step`, unless its own is 0 */
    Gw__NonFinite commit_non_finite;
    char digest[GW_SHA256_TEXT_BYTES];
    uint64_t transfer_round; /* rises when a transfer has to begin anew */
    uint32_t ties;           /* since the last checkpoint */
    uint32_t falls;          /* back from the last step */

    uint32_t report_count;
    const gw_node *first_reporter;
    uint64_t report_digest, report_fingerprint;
    bool is_finite;
    Gw__NonFinite non_finite;
    gw_tally *losses, *validations;
    uint32_t validation_count; /* of the first slots, all of which have been validated */
    gw_trouble trouble;
    int64_t link_patience_ms; /* for a silent link, while a lease seems too little; or 0 */
    bool was_link_slow;       /* in this step */

    int64_t step_began_ms, longest_step_ms, window_began_ms;
    uint32_t steps_timed, window_steps, uneven_windows;
    double *paces; /* [slot], scratch */
    gw_bid *bids;  /* likewise */
    char slow[GW_SLOW_LIMIT][192], *slow_list[GW_SLOW_LIMIT];
    size_t slow_count;
    gw_advice advice;
    gw_flow_fit flow;

    Gw__Assignment *history;                            /* only its checkpoints */
    uint64_t survey_round, asked_round, surveyed_round; /* the first rises when they change */
    Gw__Metrics last_metrics;                           /* the last in the output, like the next */
    Gw__Validation last_validation;
    bool saves;
    gw_saving saving;
    uint64_t found_step, resumed_step, recorded_step, logged_step;
    gw_error coming_verdict; /* which waits for a checkpoint */
    char *notices[GW_NOTICE_LIMIT];
    size_t notice_count;
    gw_chronicle chronicle;
    int64_t published_ms;

    int64_t moved_ms;                     /* when anything last got done */
    char obstacle[256], waiting_for[256]; /* the first is told once it has lasted */
    gw_error verdict;

    char devices[GW_DEVICE_KIND_LIMIT][64], *device_list[GW_DEVICE_KIND_LIMIT];
    size_t device_count;
    Gw__Metrics metrics;
    Gw__Validation validation;
    Gw__Fault fault;
    Gw__JobStatus status;
};

#define GW_EACH_MEMBER(job, node)                                                                  \
    for (gw_node **at_ = (job)->members, *node;                                                    \
         at_ && at_ < (job)->members + (job)->member_count && (node = *at_); at_++)

static inline bool gw_job_has_plan(const gw_job *job) {
    return job->phase == GW_PHASE_PLANNING || job->phase == GW_PHASE_STEPPING;
}

static inline bool gw_job_is_at_last_step(const gw_job *job) {
    return job->is_anchored && !job->fixed && job->step == job->steps;
}

/* Whether it holds the job's replica. */
static inline bool gw_job_is_held_by(const gw_job *job, const gw_node *node) {
    const gw_member *member = &node->member;
    return job->is_anchored && member->has_replica && member->step == job->step &&
           member->chain == job->chain;
}

/* job.c: its life and its status. */

gw_status gw_job_create_bare(gw_job_terms terms, const char *name, const char *output,
                             const gw_settings *settings, gw_job **job, gw_error *error);
gw_status gw_job_fix_slots(gw_job *job, uint32_t slots, gw_error *error);
void gw_job_enter(gw_job *job, gw_phase phase, gw_moment at);
void gw_job_note_device(gw_job *job, const char *device);

/* To the coordinator's log, and to the job's own. */
void gw_job_log(const gw_job *job, gw_log_level level, gw_moment at, const char *format, ...)
    GW_PRINTF(4);

/* Ends the job for everyone, in the same words. */
void gw_job_end(gw_job *job, const gw_error *verdict, gw_moment at);
void gw_job_conclude(gw_job *job, gw_moment at, gw_status status, const char *format, ...)
    GW_PRINTF(4);

/* job_record.c */

void gw_job_store(gw_job *job, gw_moment at);

/* job_control.c: two stages, for a job that has no replica and for one that has. */

bool gw_job_pause_if_empty(gw_job *job, gw_moment at);
bool gw_job_pause_once_saved(gw_job *job, gw_moment at);

/* job_advice.c */

void gw_job_weigh_step(gw_job *job, int64_t step_ms);
void gw_job_advise(gw_job *job, Gw__JobStatus *status);

/* job_members.c: workers come and go. */

gw_status gw_job_seat(gw_job *job, gw_node *node, gw_moment at, gw_error *error);
void gw_job_unseat(gw_job *job, gw_node *node, gw_moment at);
void gw_job_release(gw_job *job, gw_node *node, const gw_error *why, gw_moment at);
void gw_job_recruit(gw_job *job, gw_offering *offering, gw_moment at);
void gw_job_joined(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at);
gw_status gw_job_compare_join(const gw_job *job, const Gw__Join *join, const char *who,
                              gw_error *error);
uint32_t gw_job_count_holders(const gw_job *job);
uint32_t gw_job_least_workers(const gw_job *job);
void gw_job_tell_members(gw_job *job, gw_effect packed, gw_moment at);
gw_absentee *gw_job_await(gw_job *job, uint64_t process_id, int64_t until_ms, gw_moment at);
gw_absentee *gw_job_find_absentee(const gw_job *job, uint64_t process_id);

/* job_ranks.c: what is particular to fixed ranks. */

void gw_job_rank_gone(gw_job *job, gw_node *node, const char *why, gw_moment at);
bool gw_job_await_ranks(gw_job *job, gw_moment at);
void gw_job_list_ranks(const gw_job *job, uint64_t *process_ids); /* [rank], of those not gone */

/* Returns false for a message that has no bearing on the job's end. */
bool gw_job_rank_said(gw_job *job, gw_node *node, const Gw__NodeMessage *message, gw_moment at);

/* job_non_finite.c: at the commit of a step that is not finite. */

void gw_job_name_non_finite_step(gw_job *job, gw_moment at);

/* job_program.c: what is particular to elastic programs. */

gw_status gw_job_keep_description(gw_job *job, const Gw__Description *description, gw_error *error);
const char *gw_job_suspect(const gw_job *job); /* when replicas differ */

/* job_replicas.c: what the workers hold, and the orders that change it. Like every function named
 * for a stage of regrouping, those that return a bool say whether the job has to wait. */

void gw_job_order(gw_job *job, gw_node *node, Gw__Order order, gw_moment at);
void gw_job_take_position(gw_job *job, gw_node *node, const Gw__Position *position);
void gw_job_answered(gw_job *job, gw_node *node, const Gw__Position *position, gw_moment at);
void gw_job_finished(gw_job *job, gw_node *node, const Gw__Finished *finished, gw_moment at);
void gw_job_catch_up(gw_job *job, gw_node *node, gw_moment at);
bool gw_job_await_orders(gw_job *job, Gw__OrderKind kind);
bool gw_job_is_mourning(const gw_job *job, gw_moment at); /* a lost replica may yet come back */
bool gw_job_find_replica(gw_job *job, gw_moment at);
bool gw_job_compare_replicas(gw_job *job, gw_moment at);
bool gw_job_spread_replica(gw_job *job, gw_moment at);

/* job_plan.c */

void gw_job_plan(gw_job *job, gw_node *const *servers, uint32_t count, gw_moment at);
void gw_job_plan_accepted(gw_job *job, gw_job_server *server, const Gw__PlanAccepted *accepted,
                          gw_moment at);
gw_job_server *gw_job_find_server(const gw_job *job, uint64_t process_id);
void gw_job_drop_servers(gw_job *job, gw_moment at);
void gw_job_end_plan(gw_job *job, gw_moment at);      /* now, if there is one */
void gw_job_want_new_plan(gw_job *job, gw_moment at); /* at the next commit */

/* job_flow.c */

void gw_job_measure_flow(gw_job *job, const gw_node *node, const Gw__Report *report);
void gw_job_fit_flow(gw_job *job, gw_moment at); /* at each commit */

/* For a plan whose slots and servers have been chosen. The first gives the connections. */
uint32_t gw_job_plan_connections(gw_job *job);
void gw_job_share_out(const gw_job *job, double *shares); /* [server] */
gw_status gw_job_note_cuts(gw_job *job, const gw_cuts *cuts, gw_error *error);

/* job_step.c */

void gw_job_reported(gw_job *job, gw_node *node, const Gw__Report *report, gw_moment at);
void gw_job_evaluated(gw_job *job, const Gw__Evaluation *evaluation, gw_moment at);
void gw_job_keep_commit(gw_job *job, const Gw__Commit *commit);
bool gw_job_complete_validation(gw_job *job, gw_moment at);

/* job_faults.c: who is to blame, and how often a step is tried. */

typedef struct gw_upset {
    Gw__EventKind kind;
    int64_t detect_ms;
    gw_error cause; /* the verdict, for a job that cannot recover */
} gw_upset;

void gw_job_recover_from(gw_job *job, const gw_upset *upset, gw_moment at);
void gw_job_evict(gw_job *job, gw_node *worker, const gw_upset *upset, gw_moment at);
void gw_job_node_failed(gw_job *job, gw_node *node, const Gw__Failure *failure, gw_moment at);
void gw_job_links_broke(gw_job *job, gw_node *worker, const Gw__Heartbeat *heartbeat, gw_moment at);
void gw_job_disagreed(gw_job *job, const gw_upset *upset, gw_moment at);
void gw_job_acquit(gw_job *job, const gw_node *worker);
gw_bar *gw_job_bar(gw_job *job, const gw_node *node, gw_moment at);

/* Moves those that are not barred to the front, and counts them. A job in need forgives sooner. */
uint32_t gw_job_sift(const gw_job *job, gw_node **nodes, uint32_t count, bool is_in_need,
                     gw_moment at);

/* job_pace.c: how fast each worker is, and which slots it gets. */

void gw_job_deal_slots(gw_job *job);
void gw_job_time_report(gw_job *job, gw_node *node, const Gw__Report *report);
void gw_job_time_step(gw_job *job, gw_moment at);
void gw_job_name_slow_workers(gw_job *job);
gw_node *gw_job_slowest(const gw_job *job); /* NULL unless one is persistently slow */

/* job_events.c */

Gw__Event *gw_job_note_event(gw_job *job, Gw__EventKind kind, gw_moment at, const char *format, ...)
    GW_PRINTF(4);
void gw_chronicle_add(gw_chronicle *chronicle, const Gw__Event *event);
void gw_chronicle_halt(gw_chronicle *chronicle, gw_moment at);
void gw_chronicle_transfer(gw_chronicle *chronicle, bool is_transferring, gw_moment at);
bool gw_job_close_events(gw_job *job, gw_moment at); /* whether there were any */

/* job_output.c: metrics, notices and checkpoints. */

void gw_job_notice(gw_job *job, gw_moment at, const char *format, ...) GW_PRINTF(3);
void gw_job_keep_notice(gw_job *job, const char *text);
void gw_job_noticed(gw_job *job, const Gw__Notice *notice, gw_moment at);
void gw_job_ask_output(gw_job *job, gw_output_task task, gw_moment at);
void gw_job_restart(gw_job *job, const gw_node *node, const Gw__Restart *restart, gw_moment at);
void gw_job_begin_output(gw_job *job, gw_moment at);
void gw_job_progressed(gw_job *job, const Gw__Metrics *metrics, gw_moment at);
void gw_job_record_if_whole(gw_job *job, gw_moment at);
bool gw_job_plan_checkpoint(gw_job *job); /* at each commit: whether its step is one */
void gw_job_forget_saver(gw_job *job, const gw_node *node);
bool gw_job_save(gw_job *job, gw_moment at);
bool gw_job_save_if_wanted(gw_job *job, gw_moment at);
void gw_job_fail_once_saved(gw_job *job, const gw_error *verdict, gw_moment at);
void gw_job_close_if_saved(gw_job *job, gw_moment at);

/* job_watch.c: what it waits for, and for how long. */

void gw_job_moved(gw_job *job, gw_moment at);
void gw_job_wait_for(gw_job *job, const char *what, gw_moment at);         /* "" for nothing */
bool gw_job_is_held_up(gw_job *job, const char *format, ...) GW_PRINTF(2); /* returns true */
bool gw_job_is_anyone_waiting(const gw_job *job);
void gw_job_heard(gw_job *job, gw_node *node, const Gw__Heartbeat *heartbeat, gw_moment at);
