#include "server/coordinator/core/parts/flow.h"

#include <inttypes.h>
#include <math.h>

/* A step ends with every slot's last chunk going in turn through one server's link, and then every
 * result: so one chunk from each slot should take about this long; or this share of a longer step,
 * since each message costs processor time. */
#define ALL_SLOTS_CHUNK_S 0.008
#define ALL_SLOTS_CHUNK_SHARE 0.01
/* A job's first step also opens connections and touches its memory, so later ones send faster. */
#define WARM_RATE_FACTOR 1.5
/* A chunk must be worth its processor time, of which a slow link leaves more, and its header. */
#define CHEAP_CHUNK_BYTES (32 * GW_KIB)
#define CHEAP_CHUNK_S 0.0005
#define LEAST_CHUNK_BYTES (8 * GW_KIB)

/* Clouds limit one connection to twice this, and so does the core that takes its packets. */
#define CONNECTION_BYTES_PER_S 3e8

enum {
    CONNECTION_LIMIT = 8,
    TELLING_US = 20000, /* a shorter step says little about the links, and has little to gain */
    LOOK_EVERY_STEPS = 256
};

/* The worker that came last waited for no other, so the best rate is the links'. */
void gw_flow_measure(gw_flow_fit *flow, const gw_node *node, const Gw__Report *report) {
    if (report->sending_us == 0)
        return;
    double bytes = (double)flow->slot_bytes * node->member.sent_gradients;
    flow->rate = fmax(flow->rate, 1e6 * bytes / (double)report->sending_us);
}

static uint64_t nearest_power_of_two(double value) {
    uint64_t power = 1;
    while (1.4 * (double)power < value)
        power *= 2;
    return power;
}

/* A new plan opens new connections, so the gain has to be large. */
static bool fit_chunks(gw_flow_fit *flow, uint32_t slots, double workers_a_server) {
    double rate = flow->rate * (flow->steps == 1 ? WARM_RATE_FACTOR : 1);
    double server_rate = rate * fmax(workers_a_server, 1);
    double all_slots =
        fmax(server_rate * ALL_SLOTS_CHUNK_S, (double)flow->slot_bytes * ALL_SLOTS_CHUNK_SHARE);
    double ideal = fmin(all_slots / GW_MAX(slots, 8), GW_MOST_CHUNK_BYTES);
    uint64_t limit = flow->chunk_bytes ? flow->chunk_bytes : GW_MOST_CHUNK_BYTES;
    double least = GW_CLAMP(server_rate * CHEAP_CHUNK_S, LEAST_CHUNK_BYTES, CHEAP_CHUNK_BYTES);
    ideal = fmax(ideal, least);
    uint64_t wanted = nearest_power_of_two(ideal);
    bool shrinks = 1.7 * fmax(ideal, (double)wanted) < (double)flow->largest_bytes;
    bool grows = ideal >= 2 * (double)limit && 2 * flow->largest_bytes > limit;
    flow->chunk_bytes = shrinks || grows ? wanted : flow->chunk_bytes;
    return shrinks || grows;
}

/* While connections are the limit, each doubling doubles the rate, and so calls for the next. */
static bool fit_connections(gw_flow_fit *flow, uint32_t servers) {
    uint32_t present = flow->planned_connections;
    if (present < flow->connections || present >= CONNECTION_LIMIT ||
        flow->rate / servers / present < CONNECTION_BYTES_PER_S)
        return false;
    flow->connections = 2 * present;
    return true;
}

/* The fit is checked after 1, 2, 4 and so on steps, and then at intervals. On one host the rate is
 * the processors', which smaller chunks and more connections would only lower. */
bool gw_flow_refit(gw_flow_fit *flow, uint64_t step, gw_moment at) {
    const gw_plan *plan = flow->plan;
    const gw_spec *spec = plan->spec;
    if (flow->is_local || flow->rate == 0 || ++flow->steps < flow->next_look ||
        gw_plan_is_pinned(plan))
        return false;
    flow->next_look = flow->steps + GW_MIN(flow->steps, LOOK_EVERY_STEPS);
    bool is_telling = 1e6 * (double)flow->slot_bytes / flow->rate >= TELLING_US;
    bool is_set = spec->settings && spec->settings->exchange.connections;
    bool is_changed =
        (is_telling || flow->chunk_bytes) &&
        fit_chunks(flow, plan->sent_gradients, (double)plan->sender_count / plan->server_count);
    is_changed |= is_telling && !is_set && fit_connections(flow, plan->server_count);
    double chunk_bytes = (double)(flow->chunk_bytes ? flow->chunk_bytes : GW_MOST_CHUNK_BYTES);
    if (is_changed)
        gw_job_log(spec->name, GW_LOG_INFO, at,
                   "step=%" PRIu64 " sends %s a second: chunks of up to %s, connections=%u", step,
                   gw_bytes_text(flow->rate).text, gw_bytes_text(chunk_bytes).text,
                   GW_MAX(flow->connections, 1));
    flow->rate = 0;
    return is_changed;
}

void gw_flow_look_again(gw_flow_fit *flow) {
    flow->steps = flow->next_look = 0;
    flow->rate = 0;
}

uint32_t gw_flow_choose_connections(gw_flow_fit *flow) {
    const gw_plan *plan = flow->plan;
    const gw_spec *spec = plan->spec;
    bool all_pace = true;
    flow->is_local = true;
    for (uint32_t i = 0; i < spec->slots + plan->server_count; i++) {
        const gw_node *node =
            i < spec->slots ? plan->slot_members[i] : plan->servers[i - spec->slots].node;
        all_pace &= i >= spec->slots || node->paces;
        flow->is_local &= node->host == plan->slot_members[0]->host;
    }
    if (spec->settings && spec->settings->exchange.connections)
        flow->connections = (uint32_t)spec->settings->exchange.connections;
    uint32_t most = all_pace ? GW_SERVER_LIMIT / plan->server_count : 1;
    return flow->planned_connections = GW_CLAMP(flow->connections, 1, most);
}

gw_status gw_flow_note_cuts(gw_flow_fit *flow, const gw_cuts *cuts, gw_error *error) {
    gw_layout layout;
    GW_TRY(gw_layout_init(&layout, cuts, error));
    flow->largest_bytes = layout.most_chunk_bytes;
    flow->slot_bytes = 0;
    for (const gw_chunk *chunk = layout.chunks; chunk < layout.chunks + layout.chunk_count; chunk++)
        flow->slot_bytes += GW_MAX(chunk->bytes, chunk->result_bytes);
    gw_layout_free(&layout);
    return GW_OK;
}

/* The link of a server's host. In gradients, it carries `load` + `slope` times the host's share. */
typedef struct host_link {
    double speed, load, slope;
    double part; /* of the host's share that is this server's */
} host_link;

/* A host need not send or receive its own shard's result, but receives every other slot of it. */
static host_link link_of(const gw_plan *plan, const gw_plan_server *planned) {
    const gw_node *server = planned->node;
    double speed = 0, weights = 0, slots = 0, workers = 0;
    for (uint32_t i = 0; i < plan->server_count; i++) {
        const gw_node *other = plan->servers[i].node;
        speed = other->host == server->host ? fmax(speed, plan->servers[i].speed) : speed;
        weights += other->host == server->host ? plan->servers[i].speed : 0;
    }
    GW_EACH_MEMBER (plan->members, node) {
        slots += node->host == server->host ? node->member.sent_gradients : 0;
        workers += node->host == server->host && node->member.sent_gradients > 0;
    }
    return (host_link){speed, slots, fmax(plan->sent_gradients - slots - workers, 0.01),
                       planned->speed / weights};
}

static double share_within(const host_link *link, double time) {
    return link->part * fmax(time * link->speed - link->load, 0) / link->slope;
}

/* Bisects for the time in which the links, each filled to that, can take the whole gradient. */
void gw_flow_share_out(const gw_plan *plan, double *shares) {
    host_link links[GW_SERVER_LIMIT];
    double too_short = 0, enough = 0;
    for (uint32_t i = 0; i < plan->server_count; i++) {
        links[i] = link_of(plan, &plan->servers[i]);
        enough = fmax(enough, (links[i].load + links[i].slope) / links[i].speed);
    }
    for (int round = 0; round < 100; round++) {
        double time = (too_short + enough) / 2, sum = 0;
        for (uint32_t i = 0; i < plan->server_count; i++)
            sum += share_within(&links[i], time);
        *(sum < 1 ? &too_short : &enough) = time;
    }
    for (uint32_t i = 0; i < plan->server_count; i++)
        shares[i] = fmax(share_within(&links[i], enough), 1e-15);
}
