/* Slots follow the workers' measured speeds. Who computes a slot has no bearing on its bits. */
#include <stdlib.h>

#include "server/coordinator/core/job_state.h"

/* Speeds are taken over windows, and believed once several in a row agree. */
enum {
    WINDOW_MS = 1000,
    WINDOW_STEPS = 3,
    PERSISTENT_WINDOWS = 3
};

#define SLOW_RATIO 1.5 /* to the median worker's time for a token */
#define WORTHWHILE_GAIN 1.15

static int compare_paces(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double pace_of(const gw_node *node, bool is_dealt) {
    return is_dealt ? node->member.dealt_pace : node->member.pace;
}

/* The lower one, so that of two workers one can be slow. 1 if no pace is known. */
static double median_pace(const gw_job *job, bool is_dealt) {
    size_t count = 0;
    GW_EACH_MEMBER (job, node)
        if (pace_of(node, is_dealt) > 0 && count < job->slots)
            job->paces[count++] = pace_of(node, is_dealt);
    qsort(job->paces, count, sizeof(double), compare_paces);
    return count ? job->paces[(count - 1) / 2] : 1;
}

static bool outbids(const gw_bid *a, const gw_bid *b) {
    return a->end < b->end || (a->end == b->end && a->seniority < b->seniority);
}

/* Restores a heap with the best bid first, of which only the one at `place` is out of order. */
static void sink(gw_bid *bids, uint32_t count, uint32_t place) {
    gw_bid sinking = bids[place];
    for (uint32_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && outbids(&bids[child + 1], &bids[child]);
        if (!outbids(&bids[child], &sinking))
            break;
        bids[place] = bids[child];
    }
    bids[place] = sinking;
}

static uint32_t gather_bids(const gw_job *job, bool is_dealt) {
    double usual = median_pace(job, is_dealt);
    uint32_t count = 0;
    GW_EACH_MEMBER (job, node) {
        if (is_dealt ? !gw_job_is_held_by(job, node) : node->member.slot_count == 0)
            continue;
        double pace = pace_of(node, is_dealt) > 0 ? pace_of(node, is_dealt) : usual;
        job->bids[count] = (gw_bid){node, pace, .end = pace, .seniority = count};
        count++;
    }
    for (uint32_t place = count / 2; place-- > 0;)
        sink(job->bids, count, place);
    return count;
}

/* Each slot goes to whoever would finish it first, which is also the order in which the servers
 * need them; the last ones go to those who still have none. Equal workers take turns. Returns the
 * time of the step. `out` may be NULL. */
static double deal(const gw_job *job, bool is_dealt, gw_node **out) {
    uint32_t count = gather_bids(job, is_dealt), empty_handed = count;
    gw_bid *best = job->bids;
    double longest = 0;
    for (uint32_t slot = 0; slot < job->slots; slot++) {
        while (best->has_slot && job->slots - slot == empty_handed) {
            *best = job->bids[--count];
            sink(job->bids, count, 0);
        }
        if (out)
            out[slot] = best->node;
        longest = GW_MAX(longest, best->end);
        empty_handed -= !best->has_slot;
        best->has_slot = true;
        best->end += best->pace;
        sink(job->bids, count, 0);
    }
    return longest;
}

void gw_job_deal_slots(gw_job *job) {
    job->planned_count = gw_job_count_holders(job);
    GW_ASSERT(job->planned_count > 0 && job->planned_count <= job->slots);
    if (!job->fixed)
        deal(job, true, job->slot_members);
    GW_EACH_MEMBER (job, node) {
        node->member.window_us = node->member.window_weight = 0;
        if (job->fixed)
            job->slot_members[node->member.rank] = node;
    }
    for (uint32_t slot = 0; slot < job->slots; slot++)
        job->slot_members[slot]->member.slot_count++;
    job->window_steps = job->uneven_windows = 0;
}

/* A plan's first step, which warms things up, is left out. */
void gw_job_time_report(gw_job *job, gw_node *node, const Gw__Report *report) {
    node->member.compute_us = report->compute_us;
    if (job->window_steps == 0)
        return;
    node->member.window_us += report->compute_us;
    if (job->is_program) /* whose weights need not be a measure of its work */
        node->member.window_weight += node->member.slot_count;
    for (size_t i = 0; !job->is_program && i < report->n_losses; i++)
        node->member.window_weight += report->losses[i]->weight;
}

gw_node *gw_job_slowest(const gw_job *job) {
    gw_node *slowest = NULL;
    GW_EACH_MEMBER (job, node)
        if (node->member.is_slow && gw_job_is_held_by(job, node) &&
            (!slowest || node->member.pace > slowest->member.pace))
            slowest = node;
    return slowest;
}

void gw_job_name_slow_workers(gw_job *job) {
    double usual = median_pace(job, false);
    job->slow_count = 0;
    GW_EACH_MEMBER (job, node) {
        if (!node->member.is_slow || job->slow_count == GW_SLOW_LIMIT)
            continue;
        char *text = job->slow_list[job->slow_count] = job->slow[job->slow_count];
        gw_format(text, sizeof job->slow[0], "%s takes %.1f times as long as the others",
                  node->label, node->member.pace / usual);
        job->slow_count++;
    }
}

/* A slot with fewer sequences than another may take just as long, and so longer for each token. */
static double slow_ratio(const gw_job *job) {
    uint64_t batch = job->is_program ? job->slots : job->settings->train.batch;
    uint64_t most = GW_DIVIDE_UP(batch, job->slots), least = GW_MAX(batch / job->slots, 1);
    return SLOW_RATIO * (double)most / (double)least;
}

/* Returns the time of a step as the slots lie now. */
static double measure_paces(gw_job *job) {
    double longest = 0;
    GW_EACH_MEMBER (job, node) {
        gw_member *member = &node->member;
        if (member->window_weight > 0)
            member->pace = (double)member->window_us / (double)member->window_weight;
        member->window_us = member->window_weight = 0;
        longest = GW_MAX(longest, member->slot_count * member->pace);
    }
    double slow = slow_ratio(job) * median_pace(job, false);
    GW_EACH_MEMBER (job, node) {
        gw_member *member = &node->member;
        member->slow_windows = member->pace > slow ? member->slow_windows + 1 : 0;
        member->is_slow = member->slow_windows >= PERSISTENT_WINDOWS;
    }
    gw_job_name_slow_workers(job);
    return longest;
}

static void close_window(gw_job *job, gw_moment at) {
    double present = measure_paces(job);
    double gain = job->slots > job->planned_count ? present / deal(job, false, NULL) : 1;
    job->uneven_windows = gain > WORTHWHILE_GAIN ? job->uneven_windows + 1 : 0;
    if (job->uneven_windows < PERSISTENT_WINDOWS || job->step == job->steps)
        return;
    GW_EACH_MEMBER (job, node)
        node->member.dealt_pace = node->member.pace;
    gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_SLOTS_DEALT, at,
                      "the workers' speeds differ, and another deal should be %.1f times as fast",
                      gain);
    gw_job_want_new_plan(job, at);
}

void gw_job_time_step(gw_job *job, gw_moment at) {
    if (!job->fixed && !job->is_brittle)
        gw_job_weigh_step(job, at.now_ms - job->step_began_ms);
    job->longest_step_ms = GW_MAX(job->longest_step_ms, at.now_ms - job->step_began_ms);
    job->step_began_ms = at.now_ms;
    job->steps_timed += job->steps_timed < UINT32_MAX;
    if (job->fixed || job->is_brittle)
        return;
    bool is_whole =
        job->window_steps >= WINDOW_STEPS && at.now_ms - job->window_began_ms >= WINDOW_MS;
    if (is_whole)
        close_window(job, at);
    if (is_whole || job->window_steps == 0) {
        job->window_began_ms = at.now_ms;
        job->window_steps = 0;
    }
    job->window_steps++;
}
