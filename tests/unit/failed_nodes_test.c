/* What a node's failure costs a job that may not be able to run at all: in the coordinator's state
 * machine. Servers are peers 1 and 2, and the workers follow. */
#include "server/coordinator/core/cluster.h"
#include "tests/support/check.h"

enum {
    SERVER = 1,
    SECOND_SERVER,
    A,
    B,
    C,
    PEER_LIMIT,
    JOB = 77,
    LEASE_MS = 5000,
    TIMEOUT_MS = 30000 /* the default */
};

static gw_cluster *cluster;
static gw_effects effects;
static int64_t now_ms;
static uint64_t away_ms; /* of the next node that registers */
static char *least_workers;

/* What each node has been told, and has not yet answered. */
static struct peer {
    bool is_registered, is_hung;
    uint64_t assigned_job, order, planned_generation;
    uint32_t assignments;
} peers[PEER_LIMIT];

static gw_moment at(void) {
    return (gw_moment){now_ms, &effects};
}

static void deliver(struct peer *to, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT) {
        to->assigned_job = message->assignment->job_id;
        to->assignments++;
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ORDER) {
        to->order = message->order->number;
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN) {
        to->planned_generation = message->plan->generation;
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE) {
        to->assigned_job = to->order = to->planned_generation = 0;
    }
}

static void carry_out_effects(void) {
    for (const gw_effect *each = effects.items; each < effects.items + effects.count; each++) {
        if (each->kind != GW_EFFECT_SEND)
            continue;
        Gw__CoordinatorMessage *message =
            gw__coordinator_message__unpack(NULL, each->size, gw_effect_bytes(&effects, each));
        deliver(&peers[each->peer], message);
        gw_wire_free(message);
    }
    gw_effects_clear(&effects);
}

static void say(gw_peer peer, const Gw__NodeMessage *message) {
    gw_cluster_received(cluster, peer, "10.0.0.7", message, at());
    carry_out_effects();
}

static void add(gw_peer peer) {
    static char *const names[] = {"", "first", "second", "a", "b", "c"};
    Gw__Register asked = GW__REGISTER__INIT;
    asked.protocol_version = GW_PROTOCOL_VERSION;
    asked.process_id = 1000 + peer;
    asked.name = names[peer];
    asked.role = peer < A ? GW__ROLE__ROLE_SERVER : GW__ROLE__ROLE_TRAINER;
    asked.address = "10.0.0.7:1";
    asked.weight = 1;
    asked.recovers = true;
    asked.away_ms = away_ms;
    asked.codecs = (Gw__Codec[]){GW__CODEC__CODEC_NONE, GW__CODEC__CODEC_INT8};
    asked.n_codecs = 2;
    peers[peer] = (struct peer){.is_registered = true};
    say(peer, GW_FROM_NODE(REGISTRATION, registration, &asked));
    gw_cluster_probed(cluster, peer, asked.process_id, "", at());
    carry_out_effects();
}

static void lose(gw_peer peer) {
    peers[peer] = (struct peer){0};
    gw_cluster_peer_lost(cluster, peer, "its connection closed", at());
    carry_out_effects();
}

static void submit(char *name, uint64_t id, char *slots) {
    char *const pairs[][2] = {{"name", name},
                              {"model.from", "/m"},
                              {"data.path", "/d"},
                              {"train.steps", "9"},
                              {"train.batch", "6"},
                              {"train.slots", slots},
                              {"workers.min", least_workers}};
    Gw__Setting settings[GW_COUNT(pairs)], *list[GW_COUNT(pairs)];
    for (size_t i = 0; i < GW_COUNT(pairs); i++)
        *(list[i] = &settings[i]) = (Gw__Setting){PROTOBUF_C_MESSAGE_INIT(&gw__setting__descriptor),
                                                  .key = pairs[i][0], .value = pairs[i][1]};
    Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
    request.settings = list;
    request.n_settings = GW_COUNT(list);
    request.job_id = id;
    gw_submission submission = {0};
    const Gw__JobStatus *status;
    assert_ok(gw_cluster_check_request(cluster, &request, &submission, &error));
    assert_ok(gw_cluster_submit(cluster, &submission, at(), &status, &error));
    carry_out_effects();
}

static const Gw__JobStatus *job(void) {
    const Gw__JobStatus *status;
    assert_ok(gw_cluster_job_status(cluster, "tiny", &status, &error));
    return status;
}

static void join(gw_peer worker) {
    Gw__Tensor tensor = GW__TENSOR__INIT;
    tensor.name = "w";
    tensor.shape = (uint64_t[]){1000000};
    tensor.n_shape = 1;
    Gw__Join message = GW__JOIN__INIT;
    message.manifest = (Gw__Tensor *[]){&tensor};
    message.n_manifest = 1;
    message.position = &(Gw__Position)GW__POSITION__INIT;
    message.job_case = GW__JOIN__JOB_ASSIGNED_JOB_ID;
    message.assigned_job_id = JOB;
    assert_int_equal(peers[worker].assigned_job, JOB);
    say(worker, GW_FROM_NODE(JOIN, join, &message));
}

/* As a worker that is at the job's start. */
static void answer(gw_peer worker) {
    Gw__Position position = {.job_id = JOB,
                             .order = peers[worker].order,
                             .has_replica = true,
                             .fingerprint = 9,
                             .digest = ""};
    assert_int_not_equal(position.order, 0);
    say(worker, GW_FROM_NODE(POSITION, position, &position));
}

static void load(gw_peer worker) {
    join(worker);
    answer(worker);
}

static void accept_plan(gw_peer server) {
    Gw__PlanAccepted accepted = {.job_id = JOB, .generation = peers[server].planned_generation};
    say(server, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
}

static void expect_first_step_by(gw_peer worker, gw_peer server) {
    accept_plan(server);
    Gw__Report report = {.job_id = JOB, .generation = peers[worker].planned_generation, .step = 1};
    say(worker, GW_FROM_NODE(REPORT, report, &report));
    assert_int_equal(job()->step, 1);
}

static void fail_with(gw_peer peer, Gw__Cause cause) {
    Gw__Fault fault = {.cause = cause, .message = "it does not work here"};
    say(peer, GW_FROM_NODE(FAILURE, failure, (&(Gw__Failure){.job_id = JOB, .fault = &fault})));
}

static void miss_data(gw_peer worker) {
    fail_with(worker, GW__CAUSE__CAUSE_INVALID);
}

/* `broken` fails again whenever it is given the job, unless it is 0. */
static void pass_time(int64_t time_ms, gw_peer broken) {
    for (int64_t end_ms = now_ms + time_ms; now_ms < end_ms;) {
        now_ms += GW_TICK_MS;
        for (gw_peer peer = SERVER; peer < PEER_LIMIT; peer++)
            if (peers[peer].is_registered)
                say(peer, GW_FROM_NODE(HEARTBEAT, heartbeat,
                                       &(Gw__Heartbeat){.is_hung = peers[peer].is_hung}));
        gw_cluster_tick(cluster, at());
        carry_out_effects();
        if (peers[broken].assigned_job == JOB)
            miss_data(broken);
    }
}

static void expect_running(void) {
    assert_int_equal(job()->state, GW__JOB_STATE__JOB_STATE_RUNNING);
}

static void expect_failure(const char *message) {
    assert_int_equal(job()->state, GW__JOB_STATE__JOB_STATE_FAILED);
    assert_string_equal(job()->fault->message, message);
}

int set_up(void **state) {
    memset(peers, 0, sizeof peers);
    away_ms = 0;
    least_workers = "1";
    assert_ok(gw_cluster_create(&(gw_cluster_options){LEASE_MS, "/jobs", 40, 1}, &cluster, &error));
    add(SERVER);
    add(A);
    return 0;
}

int tear_down(void **state) {
    gw_cluster_destroy(cluster);
    gw_effects_free(&effects);
    return 0;
}

TEST(a_worker_that_cannot_load_the_job_costs_only_itself_whatever_the_cause) {
    static const Gw__Cause causes[] = {GW__CAUSE__CAUSE_INVALID, GW__CAUSE__CAUSE_EXHAUSTED,
                                       GW__CAUSE__CAUSE_TIMEOUT, GW__CAUSE__CAUSE_FAILED};
    for (size_t i = 0; i < GW_COUNT(causes); i++) {
        add(B);
        submit("tiny", JOB, "1");
        fail_with(A, causes[i]);
        load(B);
        expect_first_step_by(B, SERVER);
        assert_string_equal(job()->notices[0],
                            "going on without a worker: a (10.0.0.7): it does not work here");
        tear_down(state);
        set_up(state);
    }
}

TEST(a_worker_whose_device_fails_in_the_first_step_costs_only_itself) {
    add(B);
    submit("tiny", JOB, "2");
    join(A);
    load(B);
    answer(A);
    accept_plan(SERVER);
    fail_with(A, GW__CAUSE__CAUSE_FAILED);
    answer(B);
    expect_first_step_by(B, SERVER);
}

TEST(the_only_worker_fails_the_job_at_once_and_in_its_own_words) {
    submit("tiny", JOB, "2");
    miss_data(A);
    expect_failure("a (10.0.0.7): it does not work here");
    assert_int_equal(job()->fault->cause, GW__CAUSE__CAUSE_INVALID);
    assert_int_equal(job()->n_notices, 0);
}

TEST(a_job_fails_as_soon_as_every_worker_has_tried_it) {
    add(B);
    add(C);
    submit("tiny", JOB, "1");
    for (gw_peer worker = A; worker <= C; worker++) {
        assert_int_equal(peers[worker].assigned_job, JOB);
        miss_data(worker);
    }
    expect_failure("c (10.0.0.7): it does not work here; all 3 workers have failed");
}

TEST(a_worker_that_has_not_been_tried_comes_before_one_whose_backoff_is_over) {
    add(B);
    add(C);
    submit("tiny", JOB, "1");
    miss_data(A);
    pass_time(2L * TIMEOUT_MS, 0);
    miss_data(B);
    load(C);
    expect_first_step_by(C, SERVER);
}

TEST(bad_input_that_a_worker_finds_after_loading_fails_the_job_without_another_try) {
    add(B);
    submit("tiny", JOB, "1");
    join(A);
    fail_with(A, GW__CAUSE__CAUSE_INVALID);
    expect_failure("a (10.0.0.7): it does not work here");
}

TEST(a_job_waits_for_a_worker_that_is_busy_with_another_job) {
    submit("other", JOB + 1, "1");
    add(B);
    submit("tiny", JOB, "1");
    pass_time(4L * TIMEOUT_MS, B);
    assert_ok(gw_cluster_control(cluster, &(Gw__JobRequest){.name = "other"}, GW_CONTROL_CANCEL,
                                 at(), &error));
    carry_out_effects();
    load(A);
    expect_first_step_by(A, SERVER);
}

TEST(a_job_with_fewer_sound_workers_than_it_needs_fails_after_its_timeout) {
    least_workers = "2";
    add(B);
    submit("tiny", JOB, "2");
    load(B);
    miss_data(A);
    pass_time(TIMEOUT_MS - 1000, A);
    expect_running();
    pass_time(2000, A);
    expect_failure("a (10.0.0.7): it does not work here; that leaves 1 of the 2 workers that the "
                   "job needs (workers.min)");
}

TEST(the_only_sound_worker_has_the_timeout_to_come_back) {
    add(B);
    submit("tiny", JOB, "2");
    lose(B);
    pass_time(TIMEOUT_MS - 1000, A);
    add(B);
    load(B);
    expect_first_step_by(B, SERVER);
}

TEST(a_broken_worker_that_is_the_first_to_be_back_does_not_fail_the_job) {
    lose(A);
    submit("tiny", JOB, "1");
    away_ms = 9000;
    add(A);
    pass_time(LEASE_MS - 1000, A);
    add(B);
    load(B);
    expect_first_step_by(B, SERVER);
}

TEST(two_workers_cannot_keep_a_job_alive_by_failing_in_turn) {
    add(B);
    submit("tiny", JOB, "2");
    int turns = 0;
    for (; turns < 20 && !job()->fault; turns++) {
        gw_peer worker = turns % 2 ? B : A;
        miss_data(worker);
        while (!job()->fault && !peers[worker].assigned_job)
            pass_time(GW_TICK_MS, 0);
    }
    assert_in_range(turns, 2, 7);
    assert_contains(job()->fault->message, "all 2 workers have failed");
}

TEST(a_spare_without_the_data_does_not_fail_a_job_that_has_lost_its_worker) {
    submit("tiny", JOB, "1");
    load(A);
    expect_first_step_by(A, SERVER);
    add(B);
    add(C);
    lose(A);
    pass_time(2L * TIMEOUT_MS, B);
    expect_running();
    assert_int_equal(peers[C].assigned_job, JOB);
}

TEST(a_worker_that_says_that_it_still_hangs_is_not_tried_again_until_it_has_woken) {
    submit("tiny", JOB, "1");
    load(A);
    expect_first_step_by(A, SERVER);
    pass_time(TIMEOUT_MS + GW_TICK_MS, 0);
    assert_int_equal(peers[A].assigned_job, 0);
    peers[A].is_hung = true;
    pass_time(100L * TIMEOUT_MS, 0);
    assert_int_equal(peers[A].assignments, 1);
    peers[A].is_hung = false;
    pass_time(GW_TICK_MS, 0);
    assert_int_equal(peers[A].assigned_job, JOB);
}

TEST(a_server_that_is_too_small_for_the_first_plan_costs_only_itself) {
    add(SECOND_SERVER);
    submit("tiny", JOB, "1");
    load(A);
    fail_with(SERVER, GW__CAUSE__CAUSE_EXHAUSTED);
    expect_first_step_by(A, SECOND_SERVER);
}

TEST(a_job_that_fits_on_no_server_fails) {
    add(SECOND_SERVER);
    submit("tiny", JOB, "1");
    load(A);
    fail_with(SERVER, GW__CAUSE__CAUSE_EXHAUSTED);
    fail_with(SECOND_SERVER, GW__CAUSE__CAUSE_EXHAUSTED);
    expect_failure("second (10.0.0.7:1): it does not work here; all 2 servers have failed");
}
