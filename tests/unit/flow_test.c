/* How the coordinator fits a job's shards, chunks and connections to its links. */
#include <math.h>

#include "server/coordinator/core/cluster.h"
#include "tests/support/check.h"

enum {
    RANKS = 4,
    FIRST_SERVER = 100,
    VALUES = 5 << 21 /* 40 MiB */
};

static gw_cluster *cluster;
static gw_effects effects;
static Gw__CoordinatorMessage *planned;
static gw_peer next_server;
static uint64_t step, gradient_values;

static gw_moment at(void) {
    return (gw_moment){0, &effects};
}

static void say(gw_peer peer, const Gw__NodeMessage *message) {
    gw_cluster_received(cluster, peer, "10.0.0.7", message, at());
}

static void enrol(gw_peer peer, Gw__Role role, char host, double weight) {
    Gw__Register asked = GW__REGISTER__INIT;
    asked.protocol_version = GW_PROTOCOL_VERSION;
    asked.process_id = peer;
    asked.role = role;
    asked.address = "10.0.0.7:1";
    asked.host = (char[]){host, 0};
    asked.weight = weight;
    asked.recovers = asked.paces = true;
    asked.codecs = (Gw__Codec[]){GW__CODEC__CODEC_NONE};
    asked.n_codecs = 1;
    say(peer, GW_FROM_NODE(REGISTRATION, registration, &asked));
}

static void add_server(char host, double weight) {
    enrol(next_server, GW__ROLE__ROLE_SERVER, host, weight);
    gw_cluster_probed(cluster, next_server, next_server, "", at());
    next_server++;
}

/* The servers accept any new plan. */
static void settle(void) {
    bool is_new = false;
    for (const gw_effect *each = effects.items; each < effects.items + effects.count; each++) {
        if (each->kind != GW_EFFECT_SEND || each->peer != FIRST_SERVER)
            continue;
        Gw__CoordinatorMessage *sent =
            gw__coordinator_message__unpack(NULL, each->size, gw_effect_bytes(&effects, each));
        bool is_plan = sent->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN;
        gw_wire_free(is_plan ? planned : sent);
        planned = is_plan ? sent : planned;
        is_new |= is_plan;
    }
    gw_effects_clear(&effects);
    for (gw_peer server = FIRST_SERVER; is_new && server < next_server; server++) {
        Gw__PlanAccepted accepted = {.job_id = planned->plan->job_id,
                                     .generation = planned->plan->generation};
        say(server, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
    }
}

/* A rank on each of `hosts`. */
static void start(const char *hosts) {
    for (uint32_t number = 0; number < RANKS; number++) {
        Gw__FixedRank rank = GW__FIXED_RANK__INIT;
        rank.job_name = "flow";
        rank.rank = number;
        rank.world = RANKS;
        Gw__Tensor tensor = GW__TENSOR__INIT;
        tensor.name = "w";
        tensor.shape = &gradient_values;
        tensor.n_shape = 1;
        Gw__Join join = GW__JOIN__INIT;
        join.manifest = (Gw__Tensor *[]){&tensor};
        join.n_manifest = 1;
        join.job_case = GW__JOIN__JOB_FIXED;
        join.fixed = &rank;
        enrol(1 + number, GW__ROLE__ROLE_LIBRARY, hosts[number], 1);
        say(1 + number, GW_FROM_NODE(JOIN, join, &join));
    }
    settle();
    assert_non_null(planned);
}

static void run_steps(int count, double bytes_per_s) {
    for (uint64_t last = step + (uint64_t)count; step < last; step++) {
        Gw__Report report = {.job_id = planned->plan->job_id,
                             .generation = planned->plan->generation,
                             .step = step,
                             .sending_us = (uint64_t)(4e6 * (double)gradient_values / bytes_per_s)};
        for (gw_peer peer = 1; peer <= RANKS; peer++)
            say(peer, GW_FROM_NODE(REPORT, report, &report));
        settle();
    }
}

static void expect_share(gw_peer server, double share) {
    const Gw__Plan *plan = planned->plan;
    double values = 0;
    for (size_t i = 0; i < plan->n_chunk_values; i++)
        if (plan->servers[plan->chunk_servers[i]]->process_id == server)
            values += plan->chunk_values[i];
    assert_true(fabs(values / VALUES - share) < 0.015);
}

/* A bucket's chunks are equal, and so a little below the limit. */
static void expect_chunks_of(uint32_t kib) {
    assert_in_range(planned->plan->chunk_values[0] * 4 / 1024, kib * 7 / 8, kib);
}

int set_up(void **state) {
    next_server = FIRST_SERVER;
    step = 1;
    gradient_values = VALUES;
    assert_ok(gw_cluster_create(&(gw_cluster_options){5000, "/jobs", 40, 1}, &cluster, &error));
    return 0;
}

int tear_down(void **state) {
    gw_cluster_destroy(cluster);
    gw_effects_free(&effects);
    gw_wire_free(planned);
    planned = NULL;
    return 0;
}

TEST(hosts_get_shares_by_their_weight_however_many_servers_they_have) {
    add_server('x', 3);
    add_server('y', 1);
    add_server('y', 1);
    start("abcd");
    expect_share(FIRST_SERVER, 0.75);
    expect_share(FIRST_SERVER + 1, 0.125);
}

/* The optimum of Jiang and others (OSDI 2020), for n workers with a server each and k more. */
TEST(a_server_on_a_workers_link_gets_what_lets_all_links_finish_together) {
    for (const char *host = "abcdxy"; *host; host++)
        add_server(*host, 1);
    start("abcd");
    double n = RANKS, k = 2, whole = n * n + k * n - 2 * k;
    expect_share(FIRST_SERVER, (n - k) / whole);
    expect_share(FIRST_SERVER + 5, 2 * (n - 1) / whole);
}

TEST(chunks_shrink_on_a_slow_link_and_grow_again_on_a_fast_one) {
    for (const char *host = "wxyz"; *host; host++)
        add_server(*host, 1);
    start("abcd");
    expect_chunks_of(512);
    run_steps(1, 70e6); /* a cold step, on a link that does 125e6 */
    expect_chunks_of(128);
    uint64_t generation = planned->plan->generation;
    run_steps(7, 100e6);
    assert_int_equal(planned->plan->generation, generation);
    run_steps(8, 280e6);
    expect_chunks_of(256);
}

TEST(chunks_are_smallest_on_the_slowest_links) {
    for (const char *host = "wxyz"; *host; host++)
        add_server(*host, 1);
    gradient_values = VALUES / 16;
    start("abcd");
    run_steps(1, 2e6);
    expect_chunks_of(8);
    run_steps(7, 11e6);
    expect_chunks_of(8);
    run_steps(8, 70e6);
    expect_chunks_of(64);
}

TEST(connections_double_while_each_is_near_its_limit) {
    add_server('x', 1);
    start("abcd");
    run_steps(16, 1e9);
    assert_int_equal(planned->plan->n_servers, 4);
    assert_int_equal(planned->plan->servers[3]->connection, 3);
    expect_share(FIRST_SERVER, 1);
}

TEST(a_job_on_one_host_keeps_its_plan_at_any_rate) {
    add_server('a', 1);
    start("aaaa");
    uint64_t generation = planned->plan->generation;
    run_steps(1, 1e7);
    run_steps(8, 1e10);
    assert_int_equal(planned->plan->generation, generation);
}
