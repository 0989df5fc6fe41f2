#include "worker/runtime/backlog.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "worker/exchange/participant.h"

enum {
    BYTES_FOR_A_VALUE = 12, /* in a replica with AdamW's moments */
    REPLICAS_OF_ROOM = 4,
    LATE_MS = 5000, /* a commit's results may be late by this and three steps */
    SHORT_PAUSE_MS = 250,
    LOOKS_FOR_A_BURST = 8
};

typedef struct server_stream {
    uint64_t chunks, results; /* in a step, and received so far */
    bool has_ended;
} server_stream;

typedef struct gw_followed_plan {
    uint64_t generation, first_step, committed_step, commits;
    uint32_t job_slots, step_count; /* the latter counts the steps that point here */
    gw_layout layout;
    uint64_t *offsets; /* [chunk]: where its result lies; and then the size of all */
    server_stream *servers;
    gw_error last_loss;
    bool has_ended;
    struct gw_followed_plan *older;
} followed_plan;

typedef struct gw_missed_step {
    gw_replay replay;
    followed_plan *plan;
    uint32_t chunks_missing;
    uint64_t digest;
    Gw__Commit commit; /* valid if commit.step is not 0 */
    Gw__NonFinite non_finite;
    int64_t committed_ms;
    bool has_chunk[];
} missed_step;

static uint64_t step_bytes(const followed_plan *plan) {
    return plan->offsets[plan->layout.chunk_count];
}

static uint64_t after(const gw_backlog *backlog, uint64_t step) {
    return gw_round_after(backlog->rounds, step);
}

/* A round of local steps counts as one, here and in all that follows. */
static uint64_t count_up_to(const gw_backlog *backlog, uint64_t step) {
    return gw_rounds_between(backlog->rounds, backlog->taken_step, step);
}

static void free_plan(followed_plan *plan) {
    gw_layout_free(&plan->layout);
    free(plan->offsets);
    free(plan->servers);
    free(plan);
}

static void free_unused_plans(gw_backlog *backlog) {
    for (followed_plan **link = &backlog->plans, *plan; (plan = *link);) {
        if (plan->step_count > 0 || (plan == backlog->plans && backlog->order)) {
            link = &plan->older;
        } else {
            *link = plan->older;
            free_plan(plan);
        }
    }
}

static void free_step(gw_backlog *backlog, missed_step *step) {
    backlog->bytes -= step_bytes(step->plan);
    step->plan->step_count--;
    free(step->replay.results);
    free(step);
}

static void drop_steps_after(gw_backlog *backlog, uint64_t last) {
    while (backlog->count > count_up_to(backlog, last))
        free_step(backlog, backlog->steps[--backlog->count]);
}

void gw_backlog_stop(gw_backlog *backlog) {
    drop_steps_after(backlog, backlog->taken_step);
    backlog->order = 0;
    free_unused_plans(backlog);
    free(backlog->steps);
    gw_wire_free(backlog->fresh);
    *backlog = (gw_backlog){.plans = backlog->plans,
                            .replayed = backlog->replayed,
                            .bytes = backlog->bytes,
                            .now_ms = backlog->now_ms};
}

void gw_backlog_free(gw_backlog *backlog) {
    if (backlog->replayed)
        free_step(backlog, backlog->replayed);
    backlog->replayed = NULL;
    gw_backlog_stop(backlog);
}

void gw_backlog_begin(gw_backlog *backlog, const Gw__Order *fetch, uint64_t free_bytes) {
    gw_backlog_stop(backlog);
    for (followed_plan *plan = backlog->plans; plan; plan = plan->older)
        plan->generation = 0; /* only the step that is being replayed still needs it */
    backlog->order = fetch->number;
    backlog->free_bytes = free_bytes;
    backlog->fetched_step = backlog->taken_step = fetch->step;
    backlog->committed_step = backlog->whole_step = fetch->step;
    backlog->taken_chain = fetch->chain;
    backlog->step_ms = backlog->replay_ms = -1;
}

static bool is_collecting(const gw_backlog *backlog) {
    return backlog->order && backlog->fault.status == GW_OK;
}

void gw_backlog_give_up(gw_backlog *backlog, const gw_error *why) {
    if (!is_collecting(backlog))
        return;
    backlog->fault = *why;
    backlog->committed_step = backlog->whole_step;
    drop_steps_after(backlog, backlog->whole_step);
}

static missed_step *step_numbered(const gw_backlog *backlog, uint64_t number) {
    return backlog->steps[count_up_to(backlog, number) - 1];
}

static uint64_t chain_after(const gw_backlog *backlog, uint64_t number) {
    return number == backlog->taken_step ? backlog->taken_chain
                                         : step_numbered(backlog, number)->commit.chain;
}

static void give_up_as_slow(gw_backlog *backlog) {
    gw_error why;
    gw_error_set(&why, GW_TIMEOUT,
                 "its link does not keep up with the job's results, which are %s a step",
                 gw_bytes_text((double)step_bytes(backlog->plans)).text);
    gw_backlog_give_up(backlog, &why);
}

void gw_backlog_set_time(gw_backlog *backlog, int64_t now_ms) {
    backlog->now_ms = now_ms;
    if (is_collecting(backlog) && backlog->whole_step < backlog->committed_step &&
        now_ms - step_numbered(backlog, after(backlog, backlog->whole_step))->committed_ms >
            LATE_MS + 3 * backlog->step_ms)
        give_up_as_slow(backlog);
}

static gw_status fill_plan(followed_plan *followed, const Gw__Plan *plan, gw_error *error) {
    const gw_layout *layout = &followed->layout;
    *followed =
        (followed_plan){plan->generation, plan->step, .job_slots = (uint32_t)plan->n_slot_workers};
    GW_TRY(gw_layout_from_plan(&followed->layout, plan, error));
    GW_TRY(GW_NEW(followed->offsets, layout->chunk_count + 1, error));
    GW_TRY(GW_NEW(followed->servers, layout->server_count, error));
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        followed->offsets[i + 1] = followed->offsets[i] + layout->chunks[i].result_bytes;
        followed->servers[layout->chunks[i].server].chunks++;
    }
    return GW_OK;
}

static gw_status add_plan(gw_backlog *backlog, const Gw__Plan *plan, gw_error *error) {
    if (backlog->count == 0)
        backlog->rounds = gw_plan_rounds(plan);
    if (plan->step != after(backlog, backlog->committed_step) ||
        plan->chain != chain_after(backlog, backlog->committed_step))
        return gw_fail(error, GW_FAILED, "it has missed the steps before step %" PRIu64,
                       plan->step);
    followed_plan *added;
    GW_TRY(GW_NEW(added, 1, error));
    gw_wire_free(backlog->fresh);
    backlog->fresh = fill_plan(added, plan, error) ? NULL : gw_wire_copy(&plan->base, error);
    if (!backlog->fresh) {
        free_plan(added);
        return gw_error_status(error);
    }
    drop_steps_after(backlog, backlog->committed_step);
    added->older = backlog->plans;
    backlog->plans = added;
    free_unused_plans(backlog);
    backlog->committed_ms = backlog->now_ms;
    backlog->is_near = backlog->has_told_near = false;
    return GW_OK;
}

void gw_backlog_take_plan(gw_backlog *backlog, const Gw__Plan *plan) {
    gw_error error;
    if (is_collecting(backlog) && add_plan(backlog, plan, &error) != GW_OK)
        gw_backlog_give_up(backlog, &error);
}

static followed_plan *find_plan(const gw_backlog *backlog, uint64_t generation) {
    followed_plan *plan = is_collecting(backlog) && generation ? backlog->plans : NULL;
    while (plan && plan->generation != generation)
        plan = plan->older;
    return plan;
}

static uint64_t replica_bytes(const followed_plan *plan) {
    return BYTES_FOR_A_VALUE * plan->layout.tensor_offsets[plan->layout.tensor_count];
}

static uint64_t room_bytes(const gw_backlog *backlog, const followed_plan *plan) {
    return GW_MIN(GW_MAX(REPLICAS_OF_ROOM * replica_bytes(plan), GW_GIB), backlog->free_bytes / 2);
}

static gw_status check_room(const gw_backlog *backlog, const followed_plan *plan, gw_error *error) {
    uint64_t limit = room_bytes(backlog, plan);
    if (backlog->bytes + step_bytes(plan) <= limit)
        return GW_OK;
    return gw_fail(error, GW_EXHAUSTED,
                   "it is %zu steps behind, and their results have filled the %s that it has for "
                   "them",
                   backlog->count, gw_bytes_text((double)limit).text);
}

/* Makes room for the newest plan's steps, up to that one. */
static gw_status extend_to(gw_backlog *backlog, uint64_t number, gw_error *error) {
    followed_plan *plan = backlog->plans;
    while (backlog->count < count_up_to(backlog, number)) {
        GW_TRY(check_room(backlog, plan, error));
        GW_TRY(gw_reserve(&backlog->steps, &backlog->capacity, backlog->count + 1, sizeof(void *),
                          error));
        missed_step *step = gw_allocate(1, sizeof *step + plan->layout.chunk_count, error);
        uint8_t *results = step ? gw_allocate_aligned(step_bytes(plan), error) : NULL;
        if (!results) {
            free(step);
            return GW_EXHAUSTED;
        }
        uint64_t before = backlog->count ? backlog->steps[backlog->count - 1]->replay.step.number
                                         : backlog->taken_step;
        backlog->steps[backlog->count++] = step;
        step->replay =
            (gw_replay){{after(backlog, before), plan->job_slots}, &plan->layout, results};
        step->plan = plan;
        step->chunks_missing = plan->layout.chunk_count;
        plan->step_count++;
        backlog->bytes += step_bytes(plan);
    }
    return GW_OK;
}

/* The chain shows that a step's results are the very ones that were committed. */
static gw_status note_whole_steps(gw_backlog *backlog, gw_error *error) {
    while (backlog->whole_step < backlog->committed_step) {
        const missed_step *step = step_numbered(backlog, after(backlog, backlog->whole_step));
        if (step->chunks_missing > 0)
            break;
        if (step->commit.chain !=
            gw_random(chain_after(backlog, backlog->whole_step), step->digest))
            return gw_fail(error, GW_FAILED,
                           "it received other results for step %" PRIu64 " than the workers did",
                           step->commit.step);
        backlog->whole_step = step->commit.step;
    }
    return GW_OK;
}

/* A server cuts off a follower that is several steps behind, and cannot tell it why. */
static void check_streams(gw_backlog *backlog, const followed_plan *plan) {
    for (uint32_t i = 0; plan->last_loss.status && i < plan->layout.server_count; i++) {
        const server_stream *server = &plan->servers[i];
        if (!server->has_ended || server->results >= plan->commits * server->chunks)
            continue;
        if (server->results > 0 &&
            server->results + server->chunks < plan->commits * server->chunks)
            give_up_as_slow(backlog);
        else
            gw_backlog_give_up(backlog, &plan->last_loss);
    }
}

static int64_t recent_mean(int64_t mean, int64_t sample) {
    return mean < 0 ? sample : (3 * mean + sample + 2) / 4;
}

static void keep_commit(gw_backlog *backlog, const Gw__Commit *commit) {
    missed_step *step = step_numbered(backlog, commit->step);
    backlog->committed_step = step->plan->committed_step = commit->step;
    gw_commit_copy(&step->commit, &step->non_finite, commit);
    step->replay.outcome = gw_outcome_of(commit, &step->plan->layout);
    step->committed_ms = backlog->now_ms;
    step->plan->commits++;
    step->plan->has_ended |= commit->ends_plan;
    backlog->step_ms = recent_mean(backlog->step_ms, backlog->now_ms - backlog->committed_ms);
    backlog->committed_ms = backlog->now_ms;
}

void gw_backlog_take_commit(gw_backlog *backlog, const Gw__Commit *commit) {
    gw_error error;
    followed_plan *plan = find_plan(backlog, commit->generation);
    if (!plan || plan != backlog->plans ||
        commit->step != after(backlog, backlog->committed_step) ||
        (backlog->rounds.last_step && commit->step > backlog->rounds.last_step))
        return;
    gw_status status = extend_to(backlog, commit->step, &error);
    if (status == GW_OK)
        keep_commit(backlog, commit);
    if (status != GW_OK || note_whole_steps(backlog, &error) != GW_OK)
        gw_backlog_give_up(backlog, &error);
    check_streams(backlog, plan);
}

static gw_status keep_result(gw_backlog *backlog, followed_plan *plan, uint32_t server,
                             const Gw__Result *result, gw_reader payload, uint64_t digest,
                             gw_error *error) {
    GW_TRY(gw_result_check(result, payload.remaining, &plan->layout, server, error));
    GW_TRY(extend_to(backlog, result->step, error));
    missed_step *step = step_numbered(backlog, result->step);
    if (step->has_chunk[result->chunk])
        return GW_OK;
    gw_reader_take(&payload, step->replay.results + plan->offsets[result->chunk],
                   payload.remaining);
    step->has_chunk[result->chunk] = true;
    step->chunks_missing--;
    step->digest += digest;
    plan->servers[server].results++;
    return note_whole_steps(backlog, error);
}

/* An earlier plan's last step may have been called off. */
void gw_backlog_take_result(gw_backlog *backlog, uint32_t server, const Gw__Result *result,
                            gw_reader payload, uint64_t digest) {
    gw_error error;
    followed_plan *plan = find_plan(backlog, result->generation);
    if (!plan || result->step <= backlog->whole_step || result->step < plan->first_step ||
        (plan != backlog->plans && result->step > plan->committed_step))
        return;
    if (keep_result(backlog, plan, server, result, payload, digest, &error) != GW_OK)
        gw_backlog_give_up(backlog, &error);
}

void gw_backlog_stream_ended(gw_backlog *backlog, uint64_t generation, uint32_t server,
                             const gw_error *why) {
    followed_plan *plan = find_plan(backlog, generation);
    if (!plan)
        return;
    plan->servers[server].has_ended = plan->has_ended = true;
    gw_error_set(&plan->last_loss, GW_UNREACHABLE, "it lost the results of a server: %s",
                 why->status ? why->message : "the stream ended");
    check_streams(backlog, plan);
}

bool gw_backlog_needs_plan(const gw_backlog *backlog, uint64_t generation) {
    const followed_plan *plan = find_plan(backlog, generation);
    return plan && (plan == backlog->plans || plan->committed_step > backlog->whole_step);
}

bool gw_backlog_has_work(const gw_backlog *backlog) {
    return backlog->committed_step > backlog->taken_step;
}

static int64_t remaining_ms(const gw_backlog *backlog) {
    return (int64_t)count_up_to(backlog, backlog->committed_step) * GW_MAX(backlog->replay_ms, 0);
}

/* The job will wait for the rest, so that must be short. A program that spends nearly all of a step
 * outside its slots gains too slowly for that, and may then take a tenth of the time so far. */
static bool is_near(const gw_backlog *backlog) {
    if (!gw_backlog_has_work(backlog))
        return true;
    int64_t tenth_ms = (backlog->now_ms - backlog->first_replay_ms) / 10;
    return backlog->replay_ms >= 0 &&
           after(backlog, backlog->whole_step) >= backlog->committed_step &&
           remaining_ms(backlog) <= GW_MAX(GW_MAX(backlog->step_ms / 2, SHORT_PAUSE_MS), tenth_ms);
}

static void end_replay(gw_backlog *backlog) {
    if (!backlog->replayed)
        return;
    if (backlog->taken_step > backlog->fetched_step)
        backlog->replay_ms =
            recent_mean(backlog->replay_ms, backlog->now_ms - backlog->replay_began_ms);
    free_step(backlog, backlog->replayed);
    backlog->replayed = NULL;
    free_unused_plans(backlog);
}

gw_replay *gw_backlog_next(gw_backlog *backlog, const Gw__Commit **commit) {
    end_replay(backlog);
    backlog->is_near = is_collecting(backlog) && backlog->plans && is_near(backlog);
    if (backlog->whole_step == backlog->taken_step)
        return NULL;
    missed_step *step = backlog->replayed = backlog->steps[0];
    memmove(backlog->steps, backlog->steps + 1, --backlog->count * sizeof(void *));
    if (backlog->taken_step == backlog->fetched_step)
        backlog->first_replay_ms = backlog->now_ms;
    backlog->taken_step = step->commit.step;
    backlog->taken_chain = step->commit.chain;
    backlog->replay_began_ms = backlog->now_ms;
    *commit = &step->commit;
    return &step->replay;
}

bool gw_backlog_has_news(const gw_backlog *backlog) {
    return backlog->fault.status ? !backlog->has_told_fault
                                 : backlog->is_near && !backlog->has_told_near;
}

bool gw_backlog_take_news(gw_backlog *backlog, Gw__Following *news) {
    if (!gw_backlog_has_news(backlog))
        return false;
    gw__following__init(news);
    news->order = backlog->order;
    news->remaining_ms = (uint64_t)remaining_ms(backlog);
    *(backlog->fault.status ? &backlog->has_told_fault : &backlog->has_told_near) = true;
    return true;
}

/* The replica shares the senders' links with their gradients, and this link with the results. So
 * it comes only as fast as it must for the results to fill half of their room: as a rule, with half
 * as many bytes as they have. It gets an eighth of the time if that gives more. Results that are
 * late go first. */
uint64_t gw_backlog_pull_limit(gw_backlog *backlog) {
    const followed_plan *plan = is_collecting(backlog) ? backlog->plans : NULL;
    if (backlog->fault.status || backlog->whole_step < backlog->committed_step)
        return 0;
    if (!plan || !plan->generation || plan->has_ended || backlog->looks++ % LOOKS_FOR_A_BURST == 0)
        return UINT64_MAX;
    double share = 2.0 * (double)replica_bytes(plan) / (double)GW_MAX(room_bytes(backlog, plan), 1);
    uint64_t commits =
        gw_rounds_between(backlog->rounds, backlog->fetched_step, backlog->committed_step);
    uint64_t results = (commits + 1) * step_bytes(plan);
    return (uint64_t)GW_MIN(GW_MAX(share, 0.5) * (double)results, 0x1p63);
}
