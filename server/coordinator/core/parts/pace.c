#include "server/coordinator/core/parts/pace.h"

#include "common/base/memory.h"

/* Speeds are taken over windows, and believed once several in a row agree. */
enum {
    WINDOW_MS = 1000,
    WINDOW_STEPS = 3,
    PERSISTENT_WINDOWS = 3
};

#define SLOW_RATIO 1.5    /* to the median worker's time for a token */
#define NOTABLE_SHARE 0.1 /* of a window, by which a slow worker's computing is longer */
#define WORTHWHILE_GAIN 1.15

/* When a worker would finish one more slot, while the slots are being dealt. */
typedef struct gw_bid {
    gw_node *node;
    double pace, end;
    uint32_t seniority;
    bool has_slot;
} gw_bid;

gw_status gw_pace_allocate(gw_pace *pace, gw_error *error) {
    GW_TRY(GW_NEW(pace->paces, pace->spec->slots, error));
    return GW_NEW(pace->bids, pace->spec->slots, error);
}

void gw_pace_free(gw_pace *pace) {
    GW_DROP(pace->paces, free);
    GW_DROP(pace->bids, free);
}

static int compare_paces(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double pace_of(const gw_node *node, bool is_dealt) {
    return is_dealt ? node->member.dealt_pace : node->member.pace;
}

static double with_link(const gw_node *node, double pace) {
    return pace * (1 + node->member.link_drag);
}

/* The lower median, so that of two workers one can be slow. It is 1 if no pace is known. */
static double median_pace(gw_pace *pace, bool is_dealt) {
    size_t count = 0;
    GW_EACH_MEMBER (pace->replica->members, node)
        if (pace_of(node, is_dealt) > 0 && count < pace->spec->slots)
            pace->paces[count++] = pace_of(node, is_dealt);
    qsort(pace->paces, count, sizeof(double), compare_paces);
    return count ? pace->paces[(count - 1) / 2] : 1;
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

static uint32_t gather_bids(gw_pace *pace, bool is_dealt) {
    double usual = median_pace(pace, is_dealt);
    uint32_t count = 0;
    GW_EACH_MEMBER (pace->replica->members, node) {
        if (is_dealt ? !gw_replicas_is_held_by(pace->replica, node) : node->member.slot_count == 0)
            continue;
        double own = with_link(node, pace_of(node, is_dealt) > 0 ? pace_of(node, is_dealt) : usual);
        pace->bids[count] = (gw_bid){node, own, .end = own, .seniority = count};
        count++;
    }
    for (uint32_t place = count / 2; place-- > 0;)
        sink(pace->bids, count, place);
    return count;
}

/* Each slot goes to the worker that would finish it first, which is also the order in which the
 * servers need them. The last slots go to workers that still have none. Equal workers take turns.
 * Returns the time of the step. `out` may be NULL. */
static double deal(gw_pace *pace, bool is_dealt, gw_node **out) {
    uint32_t count = gather_bids(pace, is_dealt), without_slot = count, slots = pace->spec->slots;
    gw_bid *best = pace->bids;
    double longest = 0;
    for (uint32_t slot = 0; slot < slots; slot++) {
        while (best->has_slot && slots - slot == without_slot) {
            *best = pace->bids[--count];
            sink(pace->bids, count, 0);
        }
        if (out)
            out[slot] = best->node;
        longest = GW_MAX(longest, best->end);
        without_slot -= !best->has_slot;
        best->has_slot = true;
        best->end += best->pace;
        sink(pace->bids, count, 0);
    }
    return longest;
}

void gw_pace_deal_slots(gw_pace *pace, gw_node **slot_members) {
    deal(pace, true, slot_members);
}

void gw_pace_start_plan(gw_pace *pace, gw_moment at) {
    GW_EACH_MEMBER (pace->replica->members, node)
        node->member.window_us = node->member.window_weight = 0;
    pace->window_steps = pace->uneven_windows = 0;
    pace->step_began_ms = at.now_ms;
}

/* A plan's first step, which warms things up, is left out. */
void gw_pace_time_report(const gw_pace *pace, gw_node *node, const Gw__Report *report) {
    node->member.compute_us = report->compute_us;
    if (pace->window_steps == 0)
        return;
    node->member.window_us += report->compute_us;
    if (pace->spec->rules->counts_tokens)
        for (size_t i = 0; i < report->n_losses; i++)
            node->member.window_weight += report->losses[i]->weight;
    else
        node->member.window_weight += node->member.slot_count;
}

gw_node *gw_pace_slowest(const gw_pace *pace) {
    gw_node *slowest = NULL;
    GW_EACH_MEMBER (pace->replica->members, node)
        if ((node->member.is_slow || node->member.has_slow_link) &&
            gw_replicas_is_held_by(pace->replica, node) &&
            (!slowest ||
             with_link(node, node->member.pace) > with_link(slowest, slowest->member.pace)))
            slowest = node;
    return slowest;
}

void gw_pace_name_slow_workers(gw_pace *pace) {
    double usual = median_pace(pace, false);
    pace->slow_count = 0;
    GW_EACH_MEMBER (pace->replica->members, node) {
        if (!node->member.is_slow || pace->slow_count == GW_SLOW_LIMIT)
            continue;
        char *text = pace->slow_list[pace->slow_count] = pace->slow[pace->slow_count];
        gw_format(text, sizeof pace->slow[0], "%s takes %.1f times as long as the others",
                  node->label, node->member.pace / usual);
        pace->slow_count++;
    }
}

/* A slot with fewer sequences than another may take just as long, and so longer for each token. */
static double slow_ratio(const gw_spec *spec) {
    uint64_t batch = spec->rules->counts_tokens ? spec->settings->train.batch : spec->slots;
    uint64_t most = GW_DIVIDE_UP(batch, spec->slots), least = GW_MAX(batch / spec->slots, 1);
    return SLOW_RATIO * (double)most / (double)least;
}

/* Returns the time of a step with the present deal. */
static double measure_paces(gw_pace *pace, int64_t window_ms) {
    double longest = 0;
    GW_EACH_MEMBER (pace->replica->members, node) {
        gw_member *member = &node->member;
        if (member->window_weight > 0)
            member->pace = (double)member->window_us / (double)member->window_weight;
        longest = GW_MAX(longest, member->slot_count * with_link(node, member->pace));
    }
    double usual = median_pace(pace, false), slow = slow_ratio(pace->spec) * usual;
    GW_EACH_MEMBER (pace->replica->members, node) {
        gw_member *member = &node->member;
        double excess_ms = (member->pace - usual) * (double)member->window_weight / 1e3;
        bool is_slow = member->pace > slow && excess_ms >= NOTABLE_SHARE * (double)window_ms;
        member->window_us = member->window_weight = 0;
        member->slow_windows = is_slow ? member->slow_windows + 1 : 0;
        member->is_slow = member->slow_windows >= PERSISTENT_WINDOWS;
    }
    gw_pace_name_slow_workers(pace);
    return longest;
}

static double close_window(gw_pace *pace, uint32_t workers, gw_moment at) {
    double present = measure_paces(pace, at.now_ms - pace->window_began_ms);
    double gain = pace->spec->slots > workers ? present / deal(pace, false, NULL) : 1;
    pace->uneven_windows = gain > WORTHWHILE_GAIN ? pace->uneven_windows + 1 : 0;
    if (pace->uneven_windows < PERSISTENT_WINDOWS || gw_replicas_is_final(pace->replica))
        return 0;
    GW_EACH_MEMBER (pace->replica->members, node)
        node->member.dealt_pace = node->member.pace;
    return gain;
}

double gw_pace_time_step(gw_pace *pace, uint32_t workers, gw_moment at) {
    pace->last_step_ms = at.now_ms - pace->step_began_ms;
    pace->longest_step_ms = GW_MAX(pace->longest_step_ms, pace->last_step_ms);
    pace->step_began_ms = at.now_ms;
    pace->steps_timed += pace->steps_timed < UINT32_MAX;
    if (gw_spec_is_fixed(pace->spec))
        return 0;
    bool is_whole =
        pace->window_steps >= WINDOW_STEPS && at.now_ms - pace->window_began_ms >= WINDOW_MS;
    double gain = is_whole ? close_window(pace, workers, at) : 0;
    if (is_whole || pace->window_steps == 0) {
        pace->window_began_ms = at.now_ms;
        pace->window_steps = 0;
    }
    pace->window_steps++;
    return gain;
}
