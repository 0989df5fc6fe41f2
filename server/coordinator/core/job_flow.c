/* Fits a job's chunks, connections and shards to its links. None of it has a bearing on its bits.
 */
#include <inttypes.h>
#include <math.h>

#include "common/manifest/planner.h"
#include "server/coordinator/core/job_state.h"

/* A step ends with every slot's last chunk going in turn through one server's link, and then every
 * result: so one chunk from each slot should take about this long; or this share of a longer step,
 * since each message costs processor time. */
#define ALL_SLOTS_CHUNK_S 0.008
#define ALL_SLOTS_CHUNK_SHARE 0.01
/* A job's first step also opens connections and touches its memory, so later ones send faster. */
#define WARM_RATE_FACTOR 1.5
#define LEAST_CHUNK_BYTES (32 * GW_KIB)

/* Clouds limit one connection to twice this, and so does the core that takes its packets. */
#define CONNECTION_BYTES_PER_S 3e8

enum {
    CONNECTION_LIMIT = 8,
    TELLING_US = 20000, /* a shorter step says little about the links, and has little to gain */
    LOOK_EVERY_STEPS = 256
};

/* The worker that came last waited for no other, so the best rate is the links'. */
void gw_job_measure_flow(gw_job *job, const gw_node *node, const Gw__Report *report) {
    if (report->sending_us == 0)
        return;
    double bytes = (double)job->flow.slot_bytes * node->member.slot_count;
    job->flow.rate = fmax(job->flow.rate, 1e6 * bytes / (double)report->sending_us);
}

static uint64_t nearest_power_of_two(double value) {
    uint64_t power = 1;
    while (1.4 * (double)power < value)
        power *= 2;
    return power;
}

/* A new plan opens new connections, so it has to promise much. */
static bool fit_chunks(gw_flow_fit *flow, uint32_t slots, double workers_a_server) {
    double rate = flow->rate * (flow->steps == 1 ? WARM_RATE_FACTOR : 1);
    double server_rate = rate * fmax(workers_a_server, 1);
    double all_slots =
        fmax(server_rate * ALL_SLOTS_CHUNK_S, (double)flow->slot_bytes * ALL_SLOTS_CHUNK_SHARE);
    double ideal = fmin(all_slots / GW_MAX(slots, 8), GW_MOST_CHUNK_BYTES);
    uint64_t limit = flow->chunk_bytes ? flow->chunk_bytes : GW_MOST_CHUNK_BYTES;
    uint64_t wanted = GW_MAX(nearest_power_of_two(ideal), LEAST_CHUNK_BYTES);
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

/* It looks after 1, 2, 4 and so on steps, and then at intervals. On one host the rate is the
 * processors', which smaller chunks and more connections would only lower. */
void gw_job_fit_flow(gw_job *job, gw_moment at) {
    gw_flow_fit *flow = &job->flow;
    if (job->is_brittle || flow->is_local || flow->rate == 0 || ++flow->steps < flow->next_look)
        return;
    flow->next_look = flow->steps + GW_MIN(flow->steps, LOOK_EVERY_STEPS);
    bool is_telling = 1e6 * (double)flow->slot_bytes / flow->rate >= TELLING_US;
    bool is_told = job->settings && job->settings->exchange.connections;
    double workers = 0;
    GW_EACH_MEMBER (job, node)
        workers += node->member.slot_count > 0;
    bool has_other_chunks = (is_telling || flow->chunk_bytes) &&
                            fit_chunks(flow, job->slots, workers / job->server_count);
    if ((is_telling && !is_told && fit_connections(flow, job->server_count)) || has_other_chunks) {
        gw_job_log(
            job, GW_LOG_INFO, at,
            "step=%" PRIu64 " sends %s a second: chunks of up to %s, connections=%u", job->step,
            gw_bytes_text(flow->rate).text,
            gw_bytes_text((double)(flow->chunk_bytes ? flow->chunk_bytes : GW_MOST_CHUNK_BYTES))
                .text,
            GW_MAX(flow->connections, 1));
        gw_job_want_new_plan(job, at);
    }
    flow->rate = 0;
}

uint32_t gw_job_plan_connections(gw_job *job) {
    gw_flow_fit *flow = &job->flow;
    uint64_t host = job->slot_members[0]->host;
    bool all_pace = true;
    flow->is_local = true;
    for (uint32_t i = 0; i < job->slots + job->server_count; i++) {
        const gw_node *node =
            i < job->slots ? job->slot_members[i] : job->servers[i - job->slots].node;
        all_pace &= node->paces;
        flow->is_local &= node->host == host;
    }
    if (job->settings && job->settings->exchange.connections)
        flow->connections = (uint32_t)job->settings->exchange.connections;
    uint32_t most = all_pace ? GW_SERVER_LIMIT / job->server_count : 1;
    return flow->planned_connections = GW_CLAMP(flow->connections, 1, most);
}

gw_status gw_job_note_cuts(gw_job *job, const gw_cuts *cuts, gw_error *error) {
    gw_layout layout;
    GW_TRY(gw_layout_init(&layout, cuts, error));
    job->flow.largest_bytes = layout.most_chunk_bytes;
    job->flow.slot_bytes = 0;
    for (const gw_chunk *chunk = layout.chunks; chunk < layout.chunks + layout.chunk_count; chunk++)
        job->flow.slot_bytes += GW_MAX(chunk->bytes, chunk->result_bytes);
    gw_layout_free(&layout);
    return GW_OK;
}

/* The link of a server's host. In gradients, it carries `load` + `slope` times the host's share. */
typedef struct host_link {
    double speed, load, slope;
    double part; /* of the host's share that is this server's */
} host_link;

/* What a host sums it need not send, nor get back; but it takes that in from all the other slots.
 */
static host_link link_of(const gw_job *job, const gw_node *server) {
    double speed = 0, weights = 0, slots = 0, workers = 0;
    for (uint32_t i = 0; i < job->server_count; i++) {
        const gw_node *other = job->servers[i].node;
        speed = other->host == server->host ? fmax(speed, other->weight) : speed;
        weights += other->host == server->host ? other->weight : 0;
    }
    GW_EACH_MEMBER (job, node) {
        slots += node->host == server->host ? node->member.slot_count : 0;
        workers += node->host == server->host && node->member.slot_count > 0;
    }
    return (host_link){speed, slots, fmax(job->slots - slots - workers, 0.01),
                       server->weight / weights};
}

static double share_within(const host_link *link, double time) {
    return link->part * fmax(time * link->speed - link->load, 0) / link->slope;
}

/* Bisects for the time in which the links, each filled to that, can take the whole gradient. */
void gw_job_share_out(const gw_job *job, double *shares) {
    host_link links[GW_SERVER_LIMIT];
    double too_short = 0, enough = 0;
    for (uint32_t i = 0; i < job->server_count; i++) {
        links[i] = link_of(job, job->servers[i].node);
        enough = fmax(enough, (links[i].load + links[i].slope) / links[i].speed);
    }
    for (int round = 0; round < 100; round++) {
        double time = (too_short + enough) / 2, sum = 0;
        for (uint32_t i = 0; i < job->server_count; i++)
            sum += share_within(&links[i], time);
        *(sum < 1 ? &too_short : &enough) = time;
    }
    for (uint32_t i = 0; i < job->server_count; i++)
        shares[i] = fmax(share_within(&links[i], enough), 1e-15);
}
