/* What clients hear of a job, and when: no answer reports a change that a crash could take back,
 * unless it says that the disk is late. */
#include <string.h>

#include "common/base/memory.h"
#include "server/coordinator/service/coordinator_state.h"

/* A request that has waited so long for a disk that fails is told why, and may be repeated. */
#define FAULT_PATIENCE_MS 5000

typedef struct gw_held_answer {
    Gw__JobStatus *status; /* or NULL */
    gw_error error;
    gw_answer_time time;
    uint64_t record;
    int64_t since_ms;
} gw_held_answer;

/* A job that is stepping does not wait for the record of its last recovery. */
Gw__JobStatus gw_coordinator_show(const gw_coordinator *coordinator, const Gw__JobStatus *job) {
    const gw_write_barrier *barrier = coordinator->barrier;
    const char *obstacle = gw_write_barrier_obstacle(barrier);
    Gw__JobStatus shown = *job;
    if (obstacle && (gw_write_barrier_holds_job(barrier, job->job_id) ||
                     (job->state != GW__JOB_STATE__JOB_STATE_RUNNING &&
                      gw_write_barrier_pending_record(barrier, job->job_id))))
        shown.waiting_for = (char *)obstacle;
    return shown;
}

void gw_caller_drop_answer(gw_caller *caller) {
    if (!caller->answer)
        return;
    caller->coordinator->held_answers--;
    gw_wire_free(caller->answer->status);
    GW_DROP(caller->answer, free);
}

static void answer_now(gw_caller *to, const Gw__JobStatus *status, gw_error error) {
    if (status && !to->follows_log) {
        Gw__JobStatus shown = gw_coordinator_show(to->coordinator, status);
        gw_stream_send(to->stream, &shown.base, NULL);
    }
    gw_caller_hang_up(to, status ? NULL : &error);
}

static bool is_due(const gw_write_barrier *barrier, const gw_held_answer *answer) {
    return gw_write_barrier_is_durable(barrier, answer->record) ||
           (answer->time == GW_ANSWER_SOON && gw_write_barrier_is_late(barrier));
}

/* To a watcher, a job runs until its end is durable. */
static void explain_held_answer(gw_caller *watcher) {
    if (watcher->purpose->sort != GW_CALL_WATCH || watcher->follows_log ||
        !watcher->answer->status || !gw_write_barrier_obstacle(watcher->coordinator->barrier))
        return;
    Gw__JobStatus shown = gw_coordinator_show(watcher->coordinator, watcher->answer->status);
    shown.state = GW__JOB_STATE__JOB_STATE_RUNNING;
    shown.fault = NULL;
    shown.digest = "";
    shown.ended_time = 0;
    gw_stream_send_latest(watcher->stream, &shown.base);
}

void gw_caller_answer(gw_caller *to, gw_answer_time time, const Gw__JobStatus *status,
                      const gw_error *error) {
    gw_coordinator *coordinator = to->coordinator;
    gw_held_answer answer = {.time = time, .since_ms = coordinator->running_ms};
    if (!status)
        answer.error = *error;
    if (status || time == GW_ANSWER_ALL_DURABLE)
        answer.record = gw_write_barrier_pending_record(
            coordinator->barrier, time == GW_ANSWER_ALL_DURABLE ? 0 : status->job_id);
    if (is_due(coordinator->barrier, &answer)) {
        answer_now(to, status, answer.error);
        return;
    }
    answer.status = status ? gw_wire_copy(&status->base, &answer.error) : NULL;
    to->answer = gw_duplicate(&answer, 1, sizeof answer, &answer.error);
    if (to->answer) {
        coordinator->held_answers++;
        explain_held_answer(to);
    } else {
        gw_wire_free(answer.status);
        gw_caller_hang_up(to, &answer.error);
    }
}

static void refuse_as_unsaved(gw_caller *waiting, const Gw__JobStatus *job) {
    gw_error why;
    gw_error_set(&why, GW_FAILED, "%s",
                 job->fault                            ? job->fault->message
                 : job->digest[0]                      ? "it finished first"
                 : job->unsaved_step && job->n_notices ? job->notices[job->n_notices - 1]
                 : waiting->awaits_pause               ? "it was resumed meanwhile"
                                                       : "it was paused first");
    gw_caller_hang_up(waiting, &why);
}

/* A job's last record is written after the last line of its log, so a follower misses none. */
void gw_caller_inform(gw_caller *watcher, const Gw__JobStatus *status) {
    uint64_t awaited = watcher->awaited_step;
    bool has_ended = gw_job_state_is_final(status->state);
    bool is_paused = status->state == GW__JOB_STATE__JOB_STATE_PAUSED;
    if (watcher->answer || (watcher->follows_log && !has_ended))
        return;
    if (watcher->awaits_pause ? is_paused
        : awaited             ? status->checkpoint_step >= awaited
                              : has_ended) {
        gw_caller_answer(watcher, awaited ? GW_ANSWER_SOON : GW_ANSWER_JOB_DURABLE, status, NULL);
    } else if (!awaited && !watcher->awaits_pause) {
        Gw__JobStatus shown = gw_coordinator_show(watcher->coordinator, status);
        gw_stream_send_latest(watcher->stream, &shown.base);
    } else if (awaited ? has_ended || is_paused || status->unsaved_step >= awaited
                       : !status->is_pausing) {
        refuse_as_unsaved(watcher, status);
    }
}

void gw_coordinator_publish(gw_coordinator *coordinator, const char *name) {
    const Gw__JobStatus *status;
    gw_error error;
    if (gw_cluster_job_status(coordinator->cluster, name, &status, &error) != GW_OK)
        return;
    for (size_t i = coordinator->caller_count; i-- > 0;) {
        if (strcmp(coordinator->callers[i]->watching, name) == 0)
            gw_caller_inform(coordinator->callers[i], status);
    }
}

/* Returns whether the caller is still there. */
static bool go_on_holding(gw_caller *caller) {
    const gw_coordinator *coordinator = caller->coordinator;
    const gw_held_answer *answer = caller->answer;
    const gw_error *fault = gw_write_barrier_fault(coordinator->barrier);
    gw_error why;
    if (is_due(coordinator->barrier, answer)) {
        answer_now(caller, answer->status, answer->error);
        return false;
    }
    if (!fault || caller->purpose->sort != GW_CALL_REQUEST ||
        coordinator->running_ms - answer->since_ms < FAULT_PATIENCE_MS)
        return true;
    gw_error_set(&why, GW_UNREACHABLE, "it has made the change, but cannot store it yet: %s",
                 fault->message);
    gw_caller_hang_up(caller, &why);
    return false;
}

static void tell_of_obstacle(gw_caller *watcher) {
    const Gw__JobStatus *status;
    gw_error error;
    if (watcher->answer)
        explain_held_answer(watcher);
    else if (watcher->watching[0] &&
             gw_cluster_job_status(watcher->coordinator->cluster, watcher->watching, &status,
                                   &error) == GW_OK)
        gw_caller_inform(watcher, status);
}

void gw_coordinator_send_answers(gw_coordinator *coordinator) {
    bool has_obstacle = gw_write_barrier_obstacle(coordinator->barrier) != NULL;
    bool has_changed = has_obstacle != coordinator->is_obstacle_shown;
    coordinator->is_obstacle_shown = has_obstacle;
    for (size_t i = coordinator->caller_count;
         i-- > 0 && (has_changed || coordinator->held_answers > 0);) {
        gw_caller *caller = coordinator->callers[i];
        if ((!caller->answer || go_on_holding(caller)) && has_changed)
            tell_of_obstacle(caller);
    }
}
