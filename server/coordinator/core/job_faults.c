/* What a fault means for the job: whom it does without, and when it gives up. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/coordinator/core/job_state.h"

enum {
    BAR_MS = 30000,
    BAR_IN_NEED_MS = 1000,
    BAR_DOUBLINGS = 4,
    BAR_LIMIT = 1024,
    CASUALTY_LIMIT = 4096
};

static gw_bar *find_bar(const gw_job *job, uint64_t process_id) {
    for (size_t i = 0; i < job->bar_count; i++)
        if (job->bars[i].process_id == process_id)
            return &job->bars[i];
    return NULL;
}

gw_bar *gw_job_bar(gw_job *job, const gw_node *node, gw_moment at) {
    gw_bar *bar = find_bar(job, node->process_id);
    if (!bar && job->bar_count == BAR_LIMIT)
        memmove(job->bars, job->bars + 1, --job->bar_count * sizeof *bar);
    if (!bar && gw_reserve(&job->bars, &job->bar_capacity, job->bar_count + 1, sizeof *bar,
                           &at.effects->fault) == GW_OK)
        *(bar = &job->bars[job->bar_count++]) = (gw_bar){node->process_id};
    if (bar) {
        bar->since_ms = at.now_ms;
        bar->count++;
        bar->busy_bytes = 0;
    }
    return bar;
}

/* A server that was busy is worth asking again once it has more room. */
static bool is_barred(const gw_job *job, const gw_node *node, bool is_in_need, gw_moment at) {
    const gw_bar *bar = find_bar(job, node->process_id);
    if (!bar || node->memory_reserved < bar->busy_bytes)
        return false;
    int64_t unit_ms = is_in_need && !bar->busy_bytes ? BAR_IN_NEED_MS : BAR_MS;
    return at.now_ms - bar->since_ms < unit_ms << GW_MIN(bar->count - 1, BAR_DOUBLINGS);
}

uint32_t gw_job_sift(const gw_job *job, gw_node **nodes, uint32_t count, bool is_in_need,
                     gw_moment at) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        gw_node *node = nodes[i];
        if (is_barred(job, node, is_in_need, at))
            continue;
        nodes[i] = nodes[kept];
        nodes[kept++] = node;
    }
    return kept;
}

void gw_job_recover_from(gw_job *job, const gw_upset *upset, gw_moment at) {
    if (job->is_brittle) {
        gw_job_end(job, &upset->cause, at);
        return;
    }
    Gw__Event *event = gw_job_note_event(job, upset->kind, at, "%s", upset->cause.message);
    if (event)
        event->detect_seconds = (double)upset->detect_ms / 1e3;
    gw_job_end_plan(job, at);
}

/* It outlasts a return to a checkpoint, in case the job comes to grief at the same step again. */
static gw_trouble *trouble_now(gw_job *job, gw_moment at) {
    gw_trouble *trouble = &job->trouble;
    if (trouble->step != job->step + 1)
        *trouble = (gw_trouble){job->step + 1, at.now_ms, .casualties = trouble->casualties,
                                .casualty_capacity = trouble->casualty_capacity};
    return trouble;
}

static bool had_slot(const gw_casualty *casualty, uint32_t slot) {
    return casualty->slots[slot / 64] >> slot % 64 & 1;
}

/* Many workers may be lost in one step by chance. A slot that kills is one that they all had. */
static void count_casualty(gw_job *job, const gw_node *worker, const gw_error *cause,
                           gw_moment at) {
    gw_trouble *trouble = trouble_now(job, at);
    if (trouble->casualty_count == CASUALTY_LIMIT ||
        gw_reserve(&trouble->casualties, &trouble->casualty_capacity, trouble->casualty_count + 1,
                   sizeof(gw_casualty), &at.effects->fault) != GW_OK)
        return;
    gw_casualty *added = &trouble->casualties[trouble->casualty_count++];
    *added = (gw_casualty){worker->process_id};
    for (uint32_t slot = 0; slot < job->slots && job->coming_verdict.status == GW_OK; slot++) {
        if (job->slot_members[slot] != worker)
            continue;
        added->slots[slot / 64] |= (uint64_t)1 << slot % 64;
        uint32_t losses = 0;
        for (size_t i = 0; i < trouble->casualty_count; i++)
            losses += had_slot(&trouble->casualties[i], slot);
        if (losses >= job->attempts)
            gw_error_set(&job->coming_verdict, GW_FAILED,
                         "step %" PRIu64
                         " has cost %u workers that had slot %u (workers.attempts); "
                         "the last time: %s",
                         trouble->step, losses, slot, cause->message);
    }
}

/* One that comes back with its replica was not killed. */
void gw_job_acquit(gw_job *job, const gw_node *worker) {
    gw_trouble *trouble = &job->trouble;
    for (size_t i = trouble->casualty_count; worker->member.has_replica && i-- > 0;)
        if (trouble->casualties[i].process_id == worker->process_id)
            trouble->casualties[i] = trouble->casualties[--trouble->casualty_count];
}

/* A newcomer's loss costs the job nothing. Returns false if the job has ended. */
static bool do_without(gw_job *job, gw_node *worker, const gw_upset *upset, bool is_suspect,
                       gw_moment at) {
    if (job->phase == GW_PHASE_CLOSING)
        return true;
    if (is_suspect && job->phase == GW_PHASE_STEPPING && worker->member.slot_count > 0)
        count_casualty(job, worker, &upset->cause, at);
    if (job->is_brittle || gw_job_is_held_by(job, worker) || worker->member.order)
        gw_job_recover_from(job, upset, at);
    return !gw_job_has_ended(job);
}

static void send_away(gw_job *job, gw_node *worker, const gw_upset *upset, bool is_suspect,
                      gw_moment at) {
    if (!gw_job_is_held_by(job, worker) && !worker->member.order && !job->is_brittle)
        gw_job_notice(job, at, "going on without a worker: %s", upset->cause.message);
    if (!do_without(job, worker, upset, is_suspect, at))
        return;
    gw_job_bar(job, worker, at);
    gw_job_release(job, worker, &upset->cause, at);
}

void gw_job_evict(gw_job *job, gw_node *worker, const gw_upset *upset, gw_moment at) {
    send_away(job, worker, upset, true, at);
}

/* A worker may report a broken link first, and so end the plan. The loss explains that: it is the
 * event to tell, and no reason to do without the server if it returns. */
static bool is_missed(gw_job *job, const gw_node *server) {
    gw_bar *bar = find_bar(job, server->process_id);
    if (bar)
        *bar = job->bars[--job->bar_count];
    for (uint32_t i = 0; job->phase == GW_PHASE_REGROUPING && i < job->server_id_count; i++)
        if (job->server_ids[i] == server->process_id)
            return !job->is_brittle && !gw_job_is_at_last_step(job);
    return false;
}

static void server_gone(gw_job *job, gw_job_server *server, const gw_upset *upset, gw_moment at) {
    if (!server) {
        gw_job_recover_from(job, upset, at);
        return;
    }
    server->node->tenancies--;
    *server = job->servers[--job->server_count];
    if (gw_job_has_plan(job))
        gw_job_recover_from(job, upset, at);
}

void gw_job_node_gone(gw_job *job, gw_node *node, const char *why, gw_moment at) {
    gw_job_server *server = gw_job_find_server(job, node->process_id);
    bool is_server = (why && node->role == GW__ROLE__ROLE_SERVER && is_missed(job, node)) || server;
    if (node->job != job && !is_server)
        return;
    if (job->fixed && !is_server) {
        gw_job_rank_gone(job, node, why, at);
        return;
    }
    int64_t silent_ms = at.now_ms - node->heard_ms;
    gw_upset upset = {is_server ? GW__EVENT_KIND__EVENT_KIND_SERVER_LOST
                                : GW__EVENT_KIND__EVENT_KIND_WORKER_LOST,
                      silent_ms >= job->terms.lease_ms ? silent_ms : 0};
    gw_error_set(&upset.cause, GW_FAILED, "%s%s%s after step %" PRIu64 "%s%s", why ? "lost " : "",
                 node->label, why ? "" : " left", job->step, why ? ": " : "", why ? why : "");
    if (is_server) {
        server_gone(job, server, &upset, at);
        return;
    }
    if (why && (gw_job_is_held_by(job, node) || node->member.held_generation))
        job->mourned_until_ms = at.now_ms + job->terms.lease_ms;
    bool is_done =
        job->digest[0] && job->saving.sender != node; /* its weights have been compared */
    if (is_done || do_without(job, node, &upset, why != NULL, at))
        gw_job_unseat(job, node, at);
}

static bool has_found_a_server_busy(const gw_job *job) {
    for (size_t i = 0; i < job->bar_count; i++)
        if (job->bars[i].busy_bytes && !gw_job_find_server(job, job->bars[i].process_id))
            return true;
    return false;
}

/* Jobs take turns at the servers' memory. Returns false if no other job is in the way. */
static bool wait_for_room(gw_job *job, const gw_node *server, bool is_busy, const gw_error *cause,
                          gw_moment at) {
    gw_format(job->lack_of_room, sizeof job->lack_of_room, "%s", cause->message);
    if (job->phase != GW_PHASE_PLANNING || (!is_busy && !has_found_a_server_busy(job)))
        return false;
    gw_bar *bar = gw_job_bar(job, server, at);
    if (bar && is_busy)
        bar->busy_bytes = server->memory_reserved;
    gw_job_end_plan(job, at);
    gw_job_drop_servers(job, at);
    return true;
}

/* Bad input would be as bad for the next worker, unless the others are already at work on it. */
void gw_job_node_failed(gw_job *job, gw_node *node, const Gw__Failure *failure, gw_moment at) {
    bool is_server = node->job != job;
    gw_upset upset = {is_server ? GW__EVENT_KIND__EVENT_KIND_SERVER_FAILED
                                : GW__EVENT_KIND__EVENT_KIND_WORKER_FAILED};
    gw_error_from_fault(&upset.cause, failure->fault);
    gw_error_prefix(&upset.cause, "%s", node->label);
    gw_status status = upset.cause.status;
    if (is_server && status == GW_EXHAUSTED &&
        wait_for_room(job, node, failure->is_busy, &upset.cause, at))
        return;
    bool is_newcomer = !is_server && !gw_job_is_held_by(job, node) && gw_job_count_holders(job) > 0;
    bool is_final = job->has_stepped ? !is_server && !is_newcomer && status == GW_INVALID
                                     : status != GW_UNREACHABLE && !is_newcomer;
    if (job->is_brittle || (job->phase != GW_PHASE_CLOSING && is_final)) {
        gw_job_end(job, &upset.cause, at);
    } else if (!is_server) {
        gw_job_evict(job, node, &upset, at);
    } else {
        gw_job_bar(job, node, at);
        gw_job_notice(job, at, "going on without %s", upset.cause.message);
        gw_job_recover_from(job, &upset, at);
    }
}

/* Ranks have already been given their results, and cannot take them back. */
void gw_job_disagreed(gw_job *job, const gw_upset *upset, gw_moment at) {
    if (job->fixed || ++trouble_now(job, at)->disagreements > job->attempts)
        gw_job_end(job, &upset->cause, at);
    else
        gw_job_recover_from(job, upset, at);
}

/* A server is the cheaper one to lose, unless the worker reaches none. A server that is silent to
 * us as well is to blame in any case. */
static bool is_worker_to_blame(const gw_job *job, const gw_node *server, size_t broken,
                               gw_moment at) {
    return broken >= (size_t)job->server_count * job->flow.planned_connections &&
           at.now_ms - server->heard_ms < job->terms.lease_ms / 2 &&
           job->planned_count > gw_job_least_workers(job);
}

/* A link so slow that a chunk takes a lease looks cut, and would under every plan. So each silence
 * doubles the patience for the next, until a step does without. It stays below the timeout, which
 * would blame a worker. */
static bool bear_silence(gw_job *job, int64_t silent_ms) {
    if (silent_ms == 0)
        return false;
    job->was_link_slow = true;
    if (silent_ms < job->link_patience_ms)
        return true;
    job->link_patience_ms =
        GW_MIN(2 * GW_MAX(job->link_patience_ms, job->terms.lease_ms), job->timeout_ms * 3 / 4);
    return false;
}

/* A stream that has merely ended is opened once more, by a new plan, before anyone is blamed. */
void gw_job_links_broke(gw_job *job, gw_node *worker, const Gw__Heartbeat *heartbeat,
                        gw_moment at) {
    const Gw__BrokenLink *link = heartbeat->broken_links[0];
    const gw_job_server *found = gw_job_find_server(job, link->server);
    int64_t silent_ms = (int64_t)GW_MIN(link->silent_ms, INT32_MAX);
    if (!found || bear_silence(job, silent_ms))
        return;
    const gw_node *server = found->node;
    gw_trouble *trouble = trouble_now(job, at);
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_LINK_LOST, silent_ms};
    gw_error_set(&upset.cause, GW_FAILED, "%s lost %s: %s", worker->label, server->label,
                 link->reason);
    if (trouble->broken_links++ == 0)
        trouble->since_ms = at.now_ms;
    bool is_blamed = silent_ms > 0 || trouble->broken_links > 1;
    if (job->fixed && at.now_ms - trouble->since_ms > job->timeout_ms &&
        trouble->broken_links > job->attempts) {
        gw_job_end(job, &upset.cause, at);
    } else if (is_blamed && is_worker_to_blame(job, server, heartbeat->n_broken_links, at)) {
        send_away(job, worker, &upset, false, at);
    } else {
        if (is_blamed)
            gw_job_bar(job, server, at);
        gw_job_recover_from(job, &upset, at);
    }
}
