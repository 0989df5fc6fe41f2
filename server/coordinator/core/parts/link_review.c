#include "server/coordinator/core/parts/link_review.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/random.h"

enum {
    WINDOW_MS = 1000,
    PROBE_INTERVAL_MS = 10000,
    PROBE_DOUBLINGS = 6,
    PROBE_INTERVAL_FACTOR = 50, /* to the time that a probe has cost */
    FINDING_WINDOWS = 20,       /* that it takes to find a slow worker, at the most */
    REPLICA_BYTES_PER_VALUE = 12
};

#define SLOW_RATIO 2.0     /* of the best link's rate to a slow one's */
#define CAPPED_RATIO 1.5   /* likewise, if the best was itself held back by the other ends */
#define CHANGE_RATIO 1.5   /* a slow link's rate has changed, and not only its measurement */
#define NOTABLE_SHARE 0.2  /* of a step, for which a slow link is in use */
#define LIMITING_SHARE 0.6 /* likewise, for one that is suspect whatever the others seem to do */
#define NAMING_GAIN 1.25
#define WORTHWHILE_GAIN 1.15
#define NEGLIGIBLE_SPEED (1.0 / 32)

/* A probe must far exceed a shaper's burst, and take long enough to be timed. */
#define PROBE_BYTES (4.0 * GW_MIB)
#define MOST_PROBE_BYTES (256.0 * GW_MIB)
#define LEAST_PROBE_S 0.1
#define MOST_PROBE_S 3.0

/* By [is_server][direction], in bytes a second; and the servers' for each unit of their weight. */
typedef struct best_rates {
    double of_role[2][GW_DIRECTIONS], by_weight[GW_DIRECTIONS];
    double slow_ratio[2];
} best_rates;

void gw_link_review_free(gw_link_review *review) {
    gw_link_rates_free(&review->rates);
    gw_slow_nodes_free(&review->slow);
    GW_DROP(review->gains.workers, free);
}

/* A worker that is tried again starts with a clean record. */
void gw_link_review_mark_workers(gw_link_review *review, gw_moment at) {
    GW_EACH_MEMBER (review->plan->members, node) {
        gw_slow_node *slow = gw_slow_nodes_find(&review->slow, node);
        if (slow && slow->is_left_out && at.now_ms >= slow->retry_ms) {
            gw_slow_node_clear(slow);
            node->link.slow_rate = 0;
        }
        node->member.has_slow_link = slow && slow->has_slow_link;
        node->member.link_drag = slow ? slow->drag : 0;
        node->member.is_unwanted = false;
    }
}

/* With other nodes, the earlier decisions may be wrong. */
static void note_nodes(gw_link_review *review, gw_moment at) {
    uint64_t digest = 0;
    GW_EACH_LINK (&review->rates, link)
        digest += gw_random(link->node->process_id, 0);
    if (digest == review->nodes_digest)
        return;
    review->nodes_digest = digest;
    review->same_since_ms = at.now_ms;
    review->idle_probes = 0;
    review->next_probe_ms = 0;
    GW_EACH_SLOW_NODE (&review->slow, slow)
        if (slow->is_left_out && 2 * review->plan->worker_count <= slow->other_workers)
            slow->retry_ms = 0;
}

/* Every link carries at least the probe's volume, unless the busiest would carry too much. */
static uint64_t size_probe(const gw_link_review *review) {
    double workers = review->plan->worker_count, servers = review->plan->server_count;
    double rate = review->suspect_rate;
    double bytes = fmax(fmin(PROBE_BYTES, MOST_PROBE_S * rate), LEAST_PROBE_S * rate);
    return 1 + (uint64_t)fmin(bytes / fmin(workers, servers),
                              MOST_PROBE_BYTES / fmax(workers, servers));
}

gw_status gw_link_review_begin_plan(gw_link_review *review, gw_moment at, gw_error *error) {
    gw_plan *plan = review->plan;
    GW_TRY(gw_link_rates_begin(&review->rates, plan, error));
    free(review->gains.workers);
    review->gains = (gw_link_gains){plan, &review->rates, review->gains.step_s};
    GW_TRY(GW_NEW(review->gains.workers, plan->members->count + 1, error));
    GW_EACH_SLOW_NODE (&review->slow, slow)
        slow->speed = plan->lack_of_room[0] ? 0 : slow->speed; /* even shards need the least */
    gw_slow_nodes_weigh_servers(&review->slow, plan);
    bool is_probing = review->stage == GW_REVIEW_WANTS_PROBE;
    review->stage = is_probing ? GW_REVIEW_PROBING : GW_REVIEW_WATCHING;
    review->probe_bytes = is_probing ? size_probe(review) : 0;
    note_nodes(review, at);
    return GW_OK;
}

/* A slow worker's backoff runs from when it leaves the job. */
static void note_seen(gw_link_review *review, gw_moment at) {
    GW_EACH_LINK (&review->rates, link) {
        gw_slow_node *slow = gw_slow_nodes_find(&review->slow, link->node);
        gw_node_link *shown = &link->node->link;
        if (slow) {
            slow->seen_ms = at.now_ms;
            slow->retry_ms = at.now_ms + slow->backoff_ms;
            slow->is_left_out &= link->is_server;
        }
        if (slow && slow->has_slow_link)
            shown->slow_rate = slow->rate;
        else if (fmin(link->rates[0], link->rates[1]) > SLOW_RATIO * shown->slow_rate)
            shown->slow_rate = 0; /* as another job had found it */
    }
}

void gw_link_review_start(gw_link_review *review, uint64_t slot_bytes, gw_moment at) {
    review->gains.slot_bytes = (double)slot_bytes;
    review->window_began_ms = at.now_ms;
    review->probe_cost_s = -1;
    review->window_steps = 0;
    note_seen(review, at);
}

/* In a probe, many nodes of one role may share the few links of the other. Their own links then
 * carry more than they show, and one that falls short of its even share is at its limit. */
static best_rates find_best(const gw_link_rates *rates, bool is_probed) {
    best_rates best = {0};
    GW_EACH_LINK (rates, link) {
        for (gw_direction way = 0; way < GW_DIRECTIONS; way++) {
            double rate = is_probed ? link->probed_rate : link->rates[way];
            best.of_role[link->is_server][way] = fmax(best.of_role[link->is_server][way], rate);
            if (link->is_server)
                best.by_weight[way] = fmax(best.by_weight[way], rate / link->node->weight);
        }
    }
    for (int role = 0; role < 2; role++) {
        bool is_capped =
            is_probed && best.of_role[!role][0] >= CAPPED_RATIO * best.of_role[role][0];
        best.slow_ratio[role] = is_capped ? CAPPED_RATIO : SLOW_RATIO;
    }
    return best;
}

/* The link's rate as a part of the best, or 1 if either is unknown. A server's weight says what to
 * expect of it. */
static double relative_rate(const gw_link *link, const best_rates *best, gw_direction way) {
    double expected =
        link->is_server ? best->by_weight[way] * link->node->weight : best->of_role[0][way];
    return expected > 0 && link->rates[way] > 0 ? gw_link_host_rate(link, way) / expected : 1;
}

static gw_direction worse_direction(const gw_link *link, const best_rates *best) {
    return relative_rate(link, best, GW_SENDING) < relative_rate(link, best, GW_RECEIVING)
               ? GW_SENDING
               : GW_RECEIVING;
}

static double worse_rate(const gw_link *link, const best_rates *best) {
    return gw_link_host_rate(link, worse_direction(link, best));
}

/* A network thread that lacks a core makes any link seem slow. */
static bool is_notable(const gw_link *link, gw_direction way, double step_s) {
    return gw_link_seconds(link, way) >= fmax(NOTABLE_SHARE * step_s, 2 * link->processor_s);
}

static bool seems_slow(const gw_link *link, const best_rates *best, double step_s) {
    for (gw_direction way = 0; way < GW_DIRECTIONS; way++)
        if (best->slow_ratio[link->is_server] * relative_rate(link, best, way) < 1 &&
            is_notable(link, way, step_s))
            return true;
    return false;
}

static bool is_known_slow(const gw_slow_node *slow) {
    return slow && (slow->has_slow_link || slow->speed > 0);
}

/* Marks the links that seem slow. Returns the lowest rate of those that were not known to be so
 * slow, or infinity. */
static double mark_suspects(gw_link_review *review, const best_rates *best) {
    double lowest = INFINITY;
    GW_EACH_LINK (&review->rates, link) {
        const gw_slow_node *slow = gw_slow_nodes_find(&review->slow, link->node);
        double rate = worse_rate(link, best);
        link->is_slow = seems_slow(link, best, review->gains.step_s);
        if (link->is_slow && (!is_known_slow(slow) || SLOW_RATIO * rate < slow->rate))
            lowest = fmin(lowest, rate);
    }
    return lowest;
}

/* A slow link also makes its peers' links seem slow, and so the gain seem small. */
static bool could_matter(const gw_link_review *review, best_rates *best) {
    GW_EACH_LINK (&review->rates, link)
        for (gw_direction way = 0; way < GW_DIRECTIONS && link->is_slow; way++)
            if (gw_link_seconds(link, way) >= LIMITING_SHARE * review->gains.step_s)
                return true;
    return gw_gain_if_mended(&review->gains, best->of_role) >= NAMING_GAIN;
}

/* A probe also shows whether a slow link is still slow, and whether the others' links could take
 * the slots of a worker that computes slowly. */
static bool has_open_question(const gw_link_review *review) {
    bool has_straggler = false;
    GW_EACH_LINK (&review->rates, link) {
        if (is_known_slow(gw_slow_nodes_find(&review->slow, link->node)))
            return true;
        has_straggler |= !link->is_server && link->node->member.is_slow;
    }
    uint32_t kept;
    return has_straggler && gw_gain_without_slow_workers(&review->gains, &kept) >= NAMING_GAIN;
}

/* The probe is sized for the slowest link; or without one, like a second of the job's traffic. */
static void ask_probe(gw_link_review *review, double lowest_rate) {
    double traffic = 0;
    GW_EACH_LINK (&review->rates, link) {
        const gw_slow_node *slow = gw_slow_nodes_find(&review->slow, link->node);
        lowest_rate = is_known_slow(slow) ? fmin(lowest_rate, slow->rate) : lowest_rate;
        traffic = fmax(traffic, link->bytes[GW_RECEIVING] / review->gains.step_s);
    }
    review->suspect_rate = isfinite(lowest_rate) ? lowest_rate : traffic / MOST_PROBE_S;
    review->stage = GW_REVIEW_WANTS_PROBE;
}

static gw_review_outcome watch(gw_link_review *review, gw_moment at) {
    bool is_any_notable = false, is_due = at.now_ms >= review->next_probe_ms;
    GW_EACH_LINK (&review->rates, link) {
        link->is_slow = false;
        for (gw_direction way = 0; way < GW_DIRECTIONS; way++)
            is_any_notable |= is_notable(link, way, review->gains.step_s);
    }
    best_rates best = find_best(&review->rates, false);
    double lowest = INFINITY;
    if (is_any_notable) {
        gw_link_rates_sum_hosts(&review->rates);
        lowest = mark_suspects(review, &best);
    }
    bool is_suspicious = isfinite(lowest) &&
                         (is_due || SLOW_RATIO * lowest < review->cleared_rate) &&
                         could_matter(review, &best);
    if (!is_suspicious && !(is_due && has_open_question(review)))
        return GW_REVIEW_KEEPS_PLAN;
    ask_probe(review, lowest);
    return GW_REVIEW_ASKS_PROBE;
}

/* Gives each link the rate that the probe has shown. The probe is as slow as the slower direction,
 * so the readings of a link that they too show as slow say which that is. One probe alone may have
 * met with bad luck: it counts only for a link that is about as slow as a suspect, behind which it
 * was hidden. A sound link that the other ends held back counts with the most that it has shown. */
static void confirm(gw_link_review *review, const best_rates *best) {
    double step_s = review->gains.step_s;
    GW_EACH_LINK (&review->rates, link) {
        if (link->probed_rate == 0)
            continue;
        bool was_suspect = seems_slow(link, best, step_s);
        bool is_busy = 2 * link->processor_s > NOTABLE_SHARE * step_s;
        double read[GW_DIRECTIONS] = {link->rates[GW_SENDING], link->rates[GW_RECEIVING]};
        link->rates[GW_SENDING] = link->rates[GW_RECEIVING] = link->probed_rate;
        link->is_slow = seems_slow(link, best, step_s) &&
                        (was_suspect ||
                         (!is_busy && worse_rate(link, best) < SLOW_RATIO * review->suspect_rate));
        for (gw_direction way = 0; way < GW_DIRECTIONS; way++) {
            if (link->is_slow && was_suspect && read[way] > SLOW_RATIO * read[!way] &&
                read[!way] > 0)
                link->rates[way] =
                    fmax(link->probed_rate, fmin(read[way], best->of_role[link->is_server][way]));
            if (!link->is_slow && best->slow_ratio[link->is_server] == CAPPED_RATIO)
                link->rates[way] =
                    fmax(link->probed_sum, fmin(read[way], best->of_role[!link->is_server][way]));
            link->node->link.rates[way] = link->rates[way];
        }
    }
}

static bool is_mended(const gw_link *link, const gw_slow_node *slow, const best_rates *best) {
    gw_direction way = worse_direction(link, best);
    return link->probed_rate > 0 &&
           best->slow_ratio[link->is_server] * relative_rate(link, best, way) >= 1 &&
           link->rates[way] >= CHANGE_RATIO * slow->rate;
}

/* A server that has only been given too large a weight gets a smaller shard, but is not named. */
static void record(gw_link *link, gw_slow_node *slow, const best_rates *best) {
    gw_direction way = worse_direction(link, best);
    slow->rate = worse_rate(link, best);
    slow->others_rate = best->of_role[link->is_server][way];
    bool is_named = best->slow_ratio[link->is_server] * slow->rate < slow->others_rate;
    link->is_news = is_named && !slow->has_slow_link;
    slow->has_slow_link |= is_named;
    link->node->link.slow_rate = slow->has_slow_link ? slow->rate : 0;
    if (link->is_server) {
        slow->speed = fmin(fmax(relative_rate(link, best, way), 1e-6), 1);
        return;
    }
    double gradients = GW_MAX(link->node->member.sent_gradients, 1);
    double bytes = link->bytes[GW_SENDING] / gradients;
    double own_s = gw_link_seconds(link, GW_SENDING) / gradients;
    double usual_s = fmax(link->compute_s, bytes / fmax(best->of_role[0][GW_SENDING], 1));
    slow->drag = fmax(own_s / fmax(usual_s, 1e-9) - 1, 0);
}

/* Returns whether anything is new. */
static bool update_records(gw_link_review *review, const best_rates *best, bool is_gainful,
                           gw_moment at) {
    bool is_changed = false;
    GW_EACH_LINK (&review->rates, link) {
        gw_slow_node *slow = gw_slow_nodes_find(&review->slow, link->node);
        bool is_new = link->is_slow && is_gainful;
        if (is_known_slow(slow) && is_mended(link, slow, best)) {
            link->is_news = slow->has_slow_link;
            link->node->link.slow_rate = 0;
            gw_slow_node_clear(slow);
            is_changed = true;
        } else if (is_known_slow(slow)) {
            double ratio = worse_rate(link, best) / slow->rate;
            is_new = (is_new && ratio < 1 / CHANGE_RATIO) ||
                     (link->probed_rate > 0 && ratio > CHANGE_RATIO);
        }
        if (is_new && (slow = gw_slow_nodes_add(&review->slow, link->node, at)))
            record(link, slow, best);
        link->is_slow = is_known_slow(slow);
        is_changed |= is_new;
    }
    return is_changed;
}

/* A server's memory for the job grows with its share. What other jobs have is counted as this
 * one's.
 */
static bool fits_servers(const gw_link_review *review) {
    double shares[GW_SERVER_LIMIT];
    gw_flow_share_out(review->plan, shares);
    for (uint32_t i = 0; i < review->rates.server_count; i++) {
        const gw_link *link = &review->rates.links[i];
        if (link->share > 0 && shares[i] > link->share &&
            (double)link->node->memory_reserved * shares[i] / link->share >
                (double)link->node->memory_bytes)
            return false;
    }
    return true;
}

static bool has_slow_server(const gw_link_review *review) {
    GW_EACH_LINK (&review->rates, link)
        if (link->is_server && link->is_slow)
            return true;
    return false;
}

/* Leaves out the slow servers whose speed is below that, and returns a step's time then. */
static double leave_out_below(gw_link_review *review, double speed) {
    GW_EACH_SLOW_NODE (&review->slow, slow)
        slow->is_left_out =
            slow->is_server ? slow->speed > 0 && slow->speed < speed : slow->is_left_out;
    gw_slow_nodes_weigh_servers(&review->slow, review->plan);
    return gw_seconds_as_weighed(&review->gains);
}

/* Slow servers keep shards only if that is worth while, and the very slow ones never do. */
static void size_shards(gw_link_review *review) {
    review->sized_workers = review->plan->worker_count;
    double with_s = leave_out_below(review, NEGLIGIBLE_SPEED);
    if (leave_out_below(review, INFINITY) >= WORTHWHILE_GAIN * with_s || !fits_servers(review))
        leave_out_below(review, NEGLIGIBLE_SPEED);
    if (fits_servers(review))
        return;
    GW_EACH_SLOW_NODE (&review->slow, slow)
        slow->speed = 0;
    leave_out_below(review, 0);
}

static bool leaves_out_usable_server(const gw_link_review *review) {
    GW_EACH_SLOW_NODE (&review->slow, slow)
        if (slow->is_server && slow->is_left_out && slow->speed >= NEGLIGIBLE_SPEED)
            return true;
    return false;
}

/* A link seems faster than it is while a slower one sets the pace. So a server that was left out
 * may turn out to be needed, once the others carry its shard. */
static bool takes_servers_back(gw_link_review *review) {
    if (!leaves_out_usable_server(review))
        return false;
    size_shards(review);
    return !leaves_out_usable_server(review);
}

/* A trial costs the replica's way to the worker, and slow steps until it is found out again. */
static double trial_seconds(const gw_link_review *review, const gw_link *link, double gain,
                            gw_moment at) {
    const Gw__Join *reference = review->plan->spec->reference;
    double bytes = 0, rate = link->rates[GW_RECEIVING];
    for (size_t i = 0; i < reference->n_manifest; i++)
        bytes += REPLICA_BYTES_PER_VALUE * (double)gw_tensor_values(reference->manifest[i]);
    double finding_s = fmin((double)(at.now_ms - review->same_since_ms) / 1e3,
                            FINDING_WINDOWS * fmax(review->gains.step_s, WINDOW_MS / 1e3));
    return (rate > 0 ? bytes / rate : 0) + finding_s * (1 - 1 / fmax(gain, 1));
}

/* A slow worker that stays may yet be replaced by a spare, so it gets a backoff too. Returns
 * whether any is to go. */
static bool choose_workers(gw_link_review *review, double mended_gain, gw_moment at) {
    uint32_t kept, count = review->rates.count - review->rates.server_count;
    review->gain = gw_gain_without_slow_workers(&review->gains, &kept);
    kept = review->gain >= WORTHWHILE_GAIN ? kept : count;
    for (uint32_t i = 0; i < count; i++) {
        const gw_link *link = review->gains.workers[i].link;
        link->node->member.is_unwanted = i >= kept;
        gw_slow_node *slow = i >= kept || (link->is_slow && link->is_news)
                                 ? gw_slow_nodes_add(&review->slow, link->node, at)
                                 : NULL;
        if (!slow)
            continue;
        double gain = fmax(review->gain, mended_gain);
        gw_slow_node_back_off(slow, trial_seconds(review, link, gain, at), at);
        slow->other_workers = kept;
    }
    return kept < count;
}

static void schedule_probe(gw_link_review *review, bool is_changed, gw_moment at) {
    review->idle_probes = is_changed ? 0 : GW_MIN(review->idle_probes + 1, PROBE_DOUBLINGS);
    review->cleared_rate = is_changed ? INFINITY : review->suspect_rate;
    int64_t cost_ms = is_changed ? 0 : (int64_t)(1e3 * review->probe_cost_s);
    review->next_probe_ms = at.now_ms + GW_MAX((int64_t)PROBE_INTERVAL_MS << review->idle_probes,
                                               PROBE_INTERVAL_FACTOR * cost_ms);
}

static gw_review_outcome conclude(gw_link_review *review, gw_moment at) {
    gw_link_rates_sum_probe(&review->rates);
    gw_link_rates_sum_hosts(&review->rates);
    best_rates best = find_best(&review->rates, true);
    confirm(review, &best);
    double sound[2][GW_DIRECTIONS]; /* what any link has been seen to carry */
    for (gw_direction way = 0; way < GW_DIRECTIONS; way++)
        sound[0][way] = sound[1][way] = fmax(best.of_role[0][way], best.of_role[1][way]);
    double gain = gw_gain_if_mended(&review->gains, sound);
    bool is_changed = update_records(review, &best, gain >= WORTHWHILE_GAIN, at);
    bool is_stale = review->sized_workers != review->plan->worker_count && has_slow_server(review);
    if (is_changed || is_stale)
        size_shards(review);
    is_changed = is_changed || is_stale || takes_servers_back(review);
    if (!gw_spec_is_fixed(review->plan->spec))
        is_changed |= choose_workers(review, gain, at);
    schedule_probe(review, is_changed, at);
    review->stage = is_changed ? GW_REVIEW_DECIDED : GW_REVIEW_WATCHING;
    return is_changed ? GW_REVIEW_CHANGES_PLAN : GW_REVIEW_KEEPS_PLAN;
}

gw_review_outcome gw_link_review_step(gw_link_review *review, gw_moment at) {
    gw_link_rates_time_compute(&review->rates);
    int64_t window_ms = at.now_ms - review->window_began_ms;
    review->window_steps++;
    if (review->stage == GW_REVIEW_PROBING && review->probe_cost_s < 0) {
        review->probe_cost_s = fmax((double)window_ms / 1e3 - review->gains.step_s, 0);
        review->window_began_ms = at.now_ms;
        gw_link_rates_average_compute(&review->rates, 1);
        review->window_steps = 0;
        return GW_REVIEW_NOT_DUE;
    }
    if (window_ms < WINDOW_MS)
        return GW_REVIEW_NOT_DUE;
    gw_link_rates_average_compute(&review->rates, review->window_steps);
    review->gains.step_s = (double)window_ms / 1e3 / review->window_steps;
    review->window_began_ms = at.now_ms;
    review->window_steps = 0;
    note_seen(review, at);
    if (!gw_link_rates_are_known(&review->rates) || gw_plan_is_pinned(review->plan))
        return GW_REVIEW_KEEPS_PLAN;
    if (review->stage == GW_REVIEW_WATCHING)
        return watch(review, at);
    return review->stage == GW_REVIEW_PROBING && gw_link_rates_is_probe_over(&review->rates)
               ? conclude(review, at)
               : GW_REVIEW_KEEPS_PLAN;
}
