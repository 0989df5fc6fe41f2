/* What a newcomer has missed: the results of the steps since the one whose replica it is fetching.
 * It collects them while the job trains on, and hands them out to be replayed in order. A state
 * machine without sockets, clocks or locks. */
#pragma once

#include "common/base/rounds.h"
#include "common/wire/protocol.h"
#include "worker/exchange/replay.h"

/* Starts as zeros, which means that the worker is not following. */
typedef struct gw_backlog {
    uint64_t order;  /* the FETCH that began it; or 0 */
    gw_error fault;  /* why no more results will come. GW_TIMEOUT if its link is too slow */
    Gw__Plan *fresh; /* a plan whose servers are yet to be dialled; the dialler takes it */

    struct gw_missed_step **steps; /* from the one after `taken_step` */
    size_t count, capacity;
    struct gw_followed_plan *plans;  /* the newest first */
    struct gw_missed_step *replayed; /* by the caller, now */
    uint64_t bytes, free_bytes;
    gw_rounds rounds; /* as its first plan had them */
    uint64_t fetched_step, taken_step, taken_chain, committed_step;
    uint64_t whole_step; /* up to which all are committed and have all their results */

    int64_t now_ms, committed_ms, replay_began_ms, first_replay_ms;
    int64_t step_ms, replay_ms; /* recent means, or -1 */
    uint32_t looks;
    bool is_near, has_told_near, has_told_fault; /* the first two hold for the newest plan */
} gw_backlog;

/* The owner gives the time before any other call. Gives up if results have stopped coming. */
void gw_backlog_set_time(gw_backlog *backlog, int64_t now_ms);

/* `free_bytes` is the host's memory that is not in use. */
void gw_backlog_begin(gw_backlog *backlog, const Gw__Order *fetch, uint64_t free_bytes);

/* Drops all but the step that is being replayed. Freeing drops that one too. */
void gw_backlog_stop(gw_backlog *backlog);
void gw_backlog_free(gw_backlog *backlog);

/* No more results will be taken. The steps that are whole can still be replayed. */
void gw_backlog_give_up(gw_backlog *backlog, const gw_error *why);

void gw_backlog_take_plan(gw_backlog *backlog, const Gw__Plan *plan);
void gw_backlog_take_commit(gw_backlog *backlog, const Gw__Commit *commit);
void gw_backlog_take_result(gw_backlog *backlog, uint32_t server, const Gw__Result *result,
                            gw_reader payload, uint64_t digest);
void gw_backlog_stream_ended(gw_backlog *backlog, uint64_t generation, uint32_t server,
                             const gw_error *why);

/* Whether the streams of that plan may still bring anything of use. */
bool gw_backlog_needs_plan(const gw_backlog *backlog, uint64_t generation);

/* Whether a committed step is waiting to be replayed, or will be once its results are here. */
bool gw_backlog_has_work(const gw_backlog *backlog);

/* For a worker that has its replica, between two duties: ends the last replay, and gives the next
 * with its commit, or NULL. Both are valid until the next call. */
gw_replay *gw_backlog_next(gw_backlog *backlog, const Gw__Commit **commit);

/* Returns true if the coordinator should be told `news`. Its fault is `backlog->fault`, if any. */
bool gw_backlog_has_news(const gw_backlog *backlog);
bool gw_backlog_take_news(gw_backlog *backlog, Gw__Following *news);

/* How many bytes of the replica may have been pulled by now. Ask ten times a second. */
uint64_t gw_backlog_pull_limit(gw_backlog *backlog);
