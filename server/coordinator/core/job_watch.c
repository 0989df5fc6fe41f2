/* What a job is waiting for, and when it has waited too long. */
#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "server/coordinator/core/cluster.h"
#include "server/coordinator/core/job_state.h"

enum {
    HUNG_STEPS = 10,
    IDLE_CHANGE_MS = 2000,
    NOTICE_MS = 2000,         /* a shorter wait is not worth a word */
    DISK_PATIENCE_MS = 600000 /* reading a model or syncing one shows no progress meanwhile */
};

void gw_job_wait_for(gw_job *job, const char *what, gw_moment at) {
    if (strcmp(job->waiting_for, what) == 0)
        return;
    gw_format(job->waiting_for, sizeof job->waiting_for, "%s", what);
    gw_effects_publish(at.effects, job->name);
    if (!what[0])
        return;
    gw_job_log(job, GW_LOG_INFO, at, "step=%" PRIu64 " waiting for %s", job->step, what);
    Gw__Waiting waiting = GW__WAITING__INIT;
    waiting.job_id = job->terms.id;
    waiting.reason = job->waiting_for;
    gw_job_tell_members(job, gw_effects_pack(at.effects, GW_TO_NODE(WAITING, waiting, &waiting)),
                        at);
}

void gw_job_moved(gw_job *job, gw_moment at) {
    job->moved_ms = at.now_ms;
    gw_job_wait_for(job, "", at);
}

bool gw_job_is_held_up(gw_job *job, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(job->obstacle, sizeof job->obstacle, format, arguments);
    va_end(arguments);
    return true;
}

void gw_job_heard(gw_job *job, gw_node *node, const Gw__Heartbeat *heartbeat, gw_moment at) {
    gw_member *member = &node->member;
    bool is_stepping = job->phase == GW_PHASE_STEPPING && member->slot_count > 0;
    if (heartbeat->progress != member->progress) {
        member->moved_ms = at.now_ms;
        if (is_stepping || (job->phase == GW_PHASE_CLOSING && node == job->saving.sender))
            gw_job_moved(job, at);
    }
    member->progress = heartbeat->progress;
    if (heartbeat->step == job->step + 1)
        member->is_waiting = heartbeat->waiting;
    if (!is_stepping || (node->recovers && heartbeat->generation != job->generation))
        return;
    if (heartbeat->step == job->step + 1)
        member->slots_sent = heartbeat->slots_sent;
    if (heartbeat->n_broken_links > 0)
        gw_job_links_broke(job, node, heartbeat, at);
}

/* A program may do what it likes between steps, for as long as no rank is waiting for it. */
bool gw_job_is_anyone_waiting(const gw_job *job) {
    if (!job->fixed || !job->is_under_way)
        return true;
    GW_EACH_MEMBER (job, node)
        if (node->member.is_waiting || node->member.has_reported)
            return true;
    return false;
}

/* The lowest missing slot is to blame: the later ones only wait for it. But all wait for a server
 * that has frozen, and its lease may be longer than our patience. */
static gw_node *blame_step(gw_job *job, gw_moment at) {
    for (uint32_t i = 0; i < job->server_count; i++) {
        gw_node *server = job->servers[i].node;
        if (at.now_ms - server->heard_ms > (at.now_ms - job->moved_ms) / 2) {
            gw_job_is_held_up(job, "%s, which is silent", server->label);
            return server;
        }
    }
    gw_node *blamed = NULL;
    uint32_t lowest = job->slots;
    GW_EACH_MEMBER (job, node)
        node->member.slots_seen = 0;
    for (uint32_t slot = 0; slot < job->slots && lowest == job->slots; slot++) {
        gw_member *member = &job->slot_members[slot]->member;
        if (!member->has_reported && member->slots_seen++ >= member->slots_sent)
            lowest = slot;
        else if (!member->has_reported && (!blamed || blamed->member.is_waiting))
            blamed = job->slot_members[slot];
    }
    if (lowest < job->slots) {
        blamed = job->slot_members[lowest];
        gw_job_is_held_up(job, "slot %u from %s", lowest, blamed->label);
    } else if (blamed) {
        gw_job_is_held_up(job, "%s to receive the servers' results and report", blamed->label);
    }
    return blamed;
}

static gw_node *blame_planning(gw_job *job) {
    uint32_t late = 0;
    while (job->servers[late].accepted)
        late++;
    gw_node *blamed = job->servers[late].node;
    gw_job_is_held_up(job, "%s to accept the plan (%u of %u servers have)", blamed->label,
                      job->accepted_count, job->server_count);
    return blamed;
}

/* A job that knows how long its steps take, and can spare a worker, need not wait for the default
 * timeout: a wrong guess costs only time. It does not know how long a plan's first step takes, in
 * which a newcomer's device warms up, and a cut link has to be reported first. */
static int64_t patience_for_step(const gw_job *job) {
    if (job->fixed || job->is_program || job->is_brittle || job->steps_timed < HUNG_STEPS ||
        job->window_steps == 0 || job->link_patience_ms > 0 ||
        job->planned_count <= gw_job_least_workers(job) ||
        gw_settings_origin(job->settings, "exchange.timeout"))
        return job->timeout_ms;
    int64_t least_ms = job->terms.lease_ms + GW_TICK_MS;
    return GW_MIN(GW_MAX(HUNG_STEPS * job->longest_step_ms, least_ms), job->timeout_ms);
}

static int64_t patience_for_disk(const gw_job *job) {
    return GW_MAX(job->timeout_ms, DISK_PATIENCE_MS);
}

static gw_upset overdue(const gw_job *job, int64_t still_ms, const char *what) {
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_WORKER_HUNG, still_ms};
    gw_error_set(&upset.cause, GW_TIMEOUT,
                 "no progress for %s after step %" PRIu64 ", waiting for %s",
                 gw_duration_text((double)still_ms / 1e3).text, job->step, what);
    return upset;
}

/* Those who are loading, or under an order, have a clock each. A fetch waits for the offers. */
static void watch_members(gw_job *job, gw_moment at) {
    bool is_offering = false;
    GW_EACH_MEMBER (job, node)
        is_offering |=
            node->member.order && node->member.order_kind == GW__ORDER_KIND__ORDER_KIND_OFFER;
    for (uint32_t i = job->member_count; i-- > 0 && !gw_job_has_ended(job);) {
        gw_node *node = job->members[i];
        gw_member *member = &node->member;
        if (is_offering && member->order_kind == GW__ORDER_KIND__ORDER_KIND_FETCH)
            member->moved_ms = at.now_ms;
        bool is_on_disk = !member->has_joined || gw_job_is_at_last_step(job) ||
                          member->order_kind == GW__ORDER_KIND__ORDER_KIND_RESTORE ||
                          member->order_kind == GW__ORDER_KIND__ORDER_KIND_SAVE;
        int64_t patience_ms = is_on_disk ? patience_for_disk(job) : job->timeout_ms;
        if ((member->has_joined && !member->order) || at.now_ms - member->moved_ms < patience_ms)
            continue;
        gw_upset upset = overdue(job, patience_ms, node->label);
        gw_job_evict(job, node, &upset, at);
    }
}

static void give_up_on(gw_job *job, gw_node *blamed, int64_t patience_ms, gw_moment at) {
    gw_upset upset = overdue(job, patience_ms, job->obstacle);
    if (job->coming_verdict.status != GW_OK) {
        gw_job_end(job, &job->coming_verdict, at);
    } else if (!blamed || (job->fixed && blamed->job)) {
        gw_job_end(job, &upset.cause, at);
    } else if (blamed->job) {
        gw_job_evict(job, blamed, &upset, at);
    } else {
        upset.kind = GW__EVENT_KIND__EVENT_KIND_SERVER_FAILED;
        gw_job_bar(job, blamed, at);
        gw_job_recover_from(job, &upset, at);
    }
}

/* A trainer's job waits for nodes for as long as it takes. Ranks have a caller to answer. */
static int64_t patience_now(const gw_job *job) {
    if (job->phase == GW_PHASE_STEPPING)
        return patience_for_step(job);
    if (job->phase == GW_PHASE_CLOSING)
        return patience_for_disk(job);
    return job->fixed || job->phase == GW_PHASE_PLANNING ? job->timeout_ms : GW_NEVER;
}

void gw_job_tick(gw_job *job, gw_moment at) {
    watch_members(job, at);
    if (job->phase == GW_PHASE_QUEUED || job->phase == GW_PHASE_ENDED)
        return;
    /* Ranks may be idle for any time, and a new plan costs them only a resend. */
    if (job->fixed && at.now_ms - IDLE_CHANGE_MS >= job->change_wanted_ms)
        gw_job_end_plan(job, at);
    if (!gw_job_is_anyone_waiting(job))
        job->moved_ms = at.now_ms;
    int64_t patience_ms = patience_now(job), still_ms = at.now_ms - job->moved_ms;
    if (still_ms < GW_MIN(NOTICE_MS, patience_ms)) {
        if (strcmp(job->waiting_for, job->obstacle) != 0)
            gw_job_wait_for(job, "", at);
        return;
    }
    gw_node *blamed = job->phase == GW_PHASE_STEPPING   ? blame_step(job, at)
                      : job->phase == GW_PHASE_PLANNING ? blame_planning(job)
                                                        : NULL;
    if (job->phase == GW_PHASE_CLOSING)
        gw_job_is_held_up(job, "%s",
                          job->coming_verdict.status == GW_OK
                              ? "the coordinator's disk to take " GW_FINAL_DIRECTORY "/"
                              : "a checkpoint to arrive");
    if (still_ms < patience_ms)
        gw_job_wait_for(job, job->obstacle, at);
    else
        give_up_on(job, blamed, patience_ms, at);
}
