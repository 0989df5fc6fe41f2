/* How a job of three fixed ranks ends, passes its name on, and names a step that is not finite: in
 * the coordinator's state machine. Rank N is peer N + 10, and in a second run peer N + 20. */
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "server/coordinator/core/cluster.h"
#include "tests/support/check.h"

enum {
    SERVER = 1,
    FIRST = 10,
    SECOND = 20,
    PEER_LIMIT = 30,
    WORLD = 3,
    LEASE_MS = 5000,
    TIMEOUT_MS = 30000, /* the default */
    DIGEST = 5
};

static gw_cluster *cluster;
static gw_effects effects;
static int64_t now_ms;
static bool is_beating[PEER_LIMIT];

/* What the effects so far have brought about. */
static struct outside {
    Gw__JobRecord *record;
    uint64_t generation; /* of the last plan */
    bool was_success_stored;
    struct peer {
        uint64_t planned_job, committed_step;
        bool is_released;
        uint32_t notices;
        char last_words[512]; /* of a Release or a Notice */
    } peers[PEER_LIMIT];
} outside;

static gw_moment at(void) {
    return (gw_moment){now_ms, &effects};
}

static void deliver(struct peer *to, const Gw__CoordinatorMessage *message) {
    const char *words = NULL;
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN) {
        to->planned_job = message->plan->job_id;
        outside.generation = message->plan->generation;
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_COMMIT) {
        to->committed_step = message->commit->step;
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE) {
        to->is_released = true;
        words = message->release->fault ? message->release->fault->message : "";
    } else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_NOTICE) {
        to->notices++;
        words = message->notice->text;
    }
    if (words)
        gw_format(to->last_words, sizeof to->last_words, "%s", words);
}

static void carry_out_effects(void) {
    for (const gw_effect *each = effects.items; each < effects.items + effects.count; each++) {
        if (each->kind == GW_EFFECT_STORE) {
            gw_wire_free(outside.record);
            outside.record =
                gw__job_record__unpack(NULL, each->size, gw_effect_bytes(&effects, each));
            outside.was_success_stored |=
                outside.record->status->state == GW__JOB_STATE__JOB_STATE_SUCCEEDED;
        } else if (each->kind == GW_EFFECT_SEND) {
            Gw__CoordinatorMessage *message =
                gw__coordinator_message__unpack(NULL, each->size, gw_effect_bytes(&effects, each));
            deliver(&outside.peers[each->peer], message);
            gw_wire_free(message);
        }
    }
    gw_effects_clear(&effects);
}

static void say(gw_peer peer, const Gw__NodeMessage *message) {
    now_ms++;
    gw_cluster_received(cluster, peer, "10.0.0.7", message, at());
    carry_out_effects();
}

static const Gw__JobStatus *job(void) {
    const Gw__JobStatus *status;
    assert_ok(gw_cluster_job_status(cluster, "tiny", &status, &error));
    return status;
}

static void register_as(gw_peer peer, Gw__Role role) {
    Gw__Register asked = GW__REGISTER__INIT;
    asked.protocol_version = GW_PROTOCOL_VERSION;
    asked.process_id = 1000 + peer;
    asked.role = role;
    asked.address = "10.0.0.7:1";
    asked.weight = 1;
    asked.recovers = true;
    asked.codecs = (Gw__Codec[]){GW__CODEC__CODEC_NONE};
    asked.n_codecs = 1;
    say(peer, GW_FROM_NODE(REGISTRATION, registration, &asked));
    is_beating[peer] = true;
}

static void join_at(gw_peer peer, Gw__Position *position) {
    Gw__FixedRank rank = GW__FIXED_RANK__INIT;
    rank.job_name = "tiny";
    rank.rank = (uint32_t)(peer % 10);
    rank.world = WORLD;
    Gw__Tensor tensors[] = {GW__TENSOR__INIT, GW__TENSOR__INIT};
    tensors[0].name = "weight";
    tensors[1].name = "bias";
    Gw__Join message = GW__JOIN__INIT;
    message.manifest = (Gw__Tensor *[]){&tensors[0], &tensors[1]};
    message.n_manifest = 2;
    message.job_case = GW__JOIN__JOB_FIXED;
    message.fixed = &rank;
    message.position = position;
    register_as(peer, GW__ROLE__ROLE_LIBRARY);
    say(peer, GW_FROM_NODE(JOIN, join, &message));
}

static void join(gw_peer peer) {
    Gw__Position start = GW__POSITION__INIT;
    start.has_replica = true;
    join_at(peer, &start);
}

static void come_back_after_step_1(gw_peer peer) {
    join_at(peer, &(Gw__Position){.job_id = job()->job_id,
                                  .has_replica = true,
                                  .step = 1,
                                  .chain = gw_random(0, DIGEST),
                                  .generation = outside.generation});
}

static void accept_plan(void) {
    Gw__PlanAccepted accepted = {.job_id = job()->job_id, .generation = outside.generation};
    say(SERVER, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
}

static Gw__Report next_report(void) {
    return (Gw__Report){.job_id = job()->job_id,
                        .generation = outside.generation,
                        .step = job()->step + 1,
                        .digest = DIGEST};
}

static void take_step(Gw__NonFinite *non_finite) {
    Gw__Report report = next_report();
    report.non_finite = non_finite;
    for (gw_peer peer = FIRST; peer < FIRST + WORLD; peer++)
        say(peer, GW_FROM_NODE(REPORT, report, &report));
}

static void pass_time(int64_t time_ms) {
    for (int64_t end_ms = now_ms + time_ms; now_ms < end_ms;) {
        now_ms += GW_TICK_MS;
        for (gw_peer peer = 0; peer < PEER_LIMIT; peer++)
            if (is_beating[peer])
                say(peer, GW_FROM_NODE(HEARTBEAT, heartbeat, &(Gw__Heartbeat){0}));
        gw_cluster_tick(cluster, at());
        carry_out_effects();
    }
}

static void leave(gw_peer peer) {
    say(peer, GW_FROM_NODE(LEAVE, leave, &(Gw__Leave){0}));
    is_beating[peer] = false;
}

static void finish(gw_peer peer) {
    say(peer, GW_FROM_NODE(FINISHED, finished, &(Gw__Finished){.job_id = job()->job_id}));
    assert_true(outside.peers[peer].is_released);
    leave(peer);
}

static void raise_in(gw_peer peer) {
    Gw__Fault fault = {.cause = GW__CAUSE__CAUSE_FAILED, .message = "RuntimeError"};
    Gw__Failure failure = {.job_id = job()->job_id, .fault = &fault};
    say(peer, GW_FROM_NODE(FAILURE, failure, &failure));
    assert_true(outside.peers[peer].is_released);
    leave(peer);
}

static void disconnect(gw_peer peer) {
    gw_cluster_peer_lost(cluster, peer, "its connection closed", at());
    carry_out_effects();
    is_beating[peer] = false;
}

static void freeze(gw_peer peer) {
    is_beating[peer] = false;
}

static void start_coordinator(uint64_t generation) {
    memset(is_beating, 0, sizeof is_beating);
    gw_cluster_options options = {LEASE_MS, "/jobs", generation, generation};
    assert_ok(gw_cluster_create(&options, &cluster, &error));
    register_as(SERVER, GW__ROLE__ROLE_SERVER);
    gw_cluster_probed(cluster, SERVER, 1000 + SERVER, "", at());
}

static void restart_coordinator(void) {
    gw_cluster_destroy(cluster);
    start_coordinator(outside.generation);
    assert_ok(gw_cluster_restore_job(cluster, outside.record, &(gw_history){0}, at(), &error));
}

/* Each test begins after step 1. */
int set_up(void **state) {
    start_coordinator(40);
    for (gw_peer peer = FIRST; peer < FIRST + WORLD; peer++)
        join(peer);
    accept_plan();
    take_step(NULL);
    return 0;
}

int tear_down(void **state) {
    gw_cluster_destroy(cluster);
    gw_effects_free(&effects);
    gw_wire_free(outside.record);
    outside = (struct outside){0};
    return 0;
}

static void expect_state(Gw__JobState state) {
    assert_int_equal(job()->state, state);
}

static void expect_failure(const char *words) {
    expect_state(GW__JOB_STATE__JOB_STATE_FAILED);
    assert_contains(job()->fault->message, words);
    assert_false(outside.was_success_stored);
}

TEST(ranks_that_end_at_very_different_times_succeed_with_the_last) {
    finish(FIRST);
    leave(FIRST + 2);
    pass_time(100000);
    expect_state(GW__JOB_STATE__JOB_STATE_RUNNING);
    assert_string_equal(job()->waiting_for, "rank 1 (10.0.0.7) to leave too");
    finish(FIRST + 1);
    expect_state(GW__JOB_STATE__JOB_STATE_SUCCEEDED);
    assert_int_equal(job()->workers, WORLD);
}

TEST(a_lost_rank_fails_the_job_and_is_named_however_and_whenever_the_others_go) {
    static void (*const losses[])(gw_peer) = {disconnect, freeze};
    static void (*const endings[])(gw_peer) = {finish, leave, raise_in};
    for (size_t loss = 0; loss < GW_COUNT(losses); loss++) {
        for (size_t ending = 0; ending < GW_COUNT(endings); ending++) {
            for (gw_peer before = 0; before <= 2; before++) {
                for (gw_peer rank = 0; rank < before; rank++)
                    endings[ending](FIRST + rank);
                losses[loss](FIRST + 2);
                for (gw_peer rank = before; rank < 2; rank++)
                    endings[ending](FIRST + rank);
                bool may_come_back = losses[loss] == freeze && endings[ending] != raise_in;
                pass_time((may_come_back ? TIMEOUT_MS : LEASE_MS) + GW_TICK_MS);
                expect_failure("lost rank 2 (10.0.0.7) after step 1");
                if (endings[ending] == raise_in)
                    expect_failure("rank 0 (10.0.0.7): RuntimeError");
                tear_down(state);
                set_up(state);
            }
        }
    }
}

static void expect_another_step(void) {
    accept_plan();
    take_step(NULL);
    assert_int_equal(outside.peers[FIRST + 2].committed_step, 2);
}

TEST(ranks_that_are_cut_off_for_less_than_the_timeout_go_on) {
    for (gw_peer cut = 1; cut <= WORLD; cut++) {
        for (gw_peer rank = 0; rank < cut; rank++)
            freeze(FIRST + rank);
        if (cut < WORLD)
            say(FIRST + 2,
                GW_FROM_NODE(HEARTBEAT, heartbeat, (&(Gw__Heartbeat){.step = 2, .waiting = true})));
        pass_time(TIMEOUT_MS - 2 * GW_TICK_MS);
        for (gw_peer rank = 0; rank < cut; rank++)
            come_back_after_step_1(FIRST + rank);
        expect_another_step();
        tear_down(state);
        set_up(state);
    }
}

TEST(a_rank_that_closes_a_connection_which_had_gone_silent_is_not_taken_for_dead) {
    freeze(FIRST + 2);
    pass_time(LEASE_MS - 2 * GW_TICK_MS);
    disconnect(FIRST + 2);
    pass_time(TIMEOUT_MS / 2);
    come_back_after_step_1(FIRST + 2);
    expect_another_step();
}

TEST(a_restarted_coordinator_waits_for_ranks_for_the_timeout) {
    restart_coordinator();
    pass_time(TIMEOUT_MS - 2 * GW_TICK_MS);
    for (gw_peer peer = FIRST; peer < FIRST + WORLD; peer++) {
        join_at(peer, &(Gw__Position){.job_id = job()->job_id,
                                      .has_replica = true,
                                      .step = 1,
                                      .chain = gw_random(0, DIGEST),
                                      .generation = outside.record->generation});
    }
    expect_another_step();
}

TEST(a_rank_that_stays_silent_is_waited_for_by_name_and_is_lost_at_the_timeout) {
    freeze(FIRST + 2);
    say(FIRST, GW_FROM_NODE(HEARTBEAT, heartbeat, (&(Gw__Heartbeat){.step = 2, .waiting = true})));
    pass_time(TIMEOUT_MS - 2 * GW_TICK_MS);
    assert_string_equal(job()->waiting_for, "rank 2 to come back");
    pass_time(3L * GW_TICK_MS);
    expect_failure("lost rank 2 (10.0.0.7) after step 1: it was silent");
}

TEST(a_rank_that_dies_is_reported_within_seconds_even_while_another_is_cut_off) {
    freeze(FIRST + 2);
    pass_time(LEASE_MS + GW_TICK_MS);
    disconnect(FIRST + 1);
    pass_time(2000);
    expect_failure("lost rank 1 (10.0.0.7) after step 1: its connection closed");
    expect_failure("lost rank 2");
}

TEST(an_exception_in_the_last_rank_fails_the_job) {
    finish(FIRST);
    finish(FIRST + 1);
    raise_in(FIRST + 2);
    expect_failure("rank 2 (10.0.0.7): RuntimeError");
}

TEST(an_exception_is_the_verdict_once_the_others_have_shown_that_they_live) {
    raise_in(FIRST);
    pass_time(GW_TICK_MS);
    expect_failure("rank 0 (10.0.0.7): RuntimeError");
    assert_string_equal(outside.peers[FIRST + 1].last_words, job()->fault->message);
}

TEST(a_rank_that_begins_a_step_after_another_has_left_fails_the_job_and_is_told) {
    finish(FIRST);
    say(FIRST + 1, GW_FROM_NODE(HEARTBEAT, heartbeat, &(Gw__Heartbeat){.step = 2}));
    expect_failure("rank 0 (10.0.0.7) left after step 1");
    assert_string_equal(outside.peers[FIRST + 1].last_words, job()->fault->message);
}

TEST(a_heartbeat_from_before_the_last_commit_asks_for_no_step) {
    finish(FIRST);
    say(FIRST + 1,
        GW_FROM_NODE(HEARTBEAT, heartbeat, (&(Gw__Heartbeat){.step = 1, .waiting = true})));
    finish(FIRST + 1);
    finish(FIRST + 2);
    expect_state(GW__JOB_STATE__JOB_STATE_SUCCEEDED);
}

TEST(a_rank_may_lose_its_connection_and_come_back_to_leave) {
    disconnect(FIRST + 2);
    finish(FIRST);
    finish(FIRST + 1);
    pass_time(1000);
    come_back_after_step_1(FIRST + 2);
    finish(FIRST + 2);
    expect_state(GW__JOB_STATE__JOB_STATE_SUCCEEDED);
}

TEST(a_restarted_coordinator_waits_only_for_those_that_had_not_left_and_finishes_their_commit) {
    Gw__Report held = next_report();
    take_step(NULL);
    finish(FIRST);
    finish(FIRST + 1);
    restart_coordinator();
    outside.peers[FIRST + 2].committed_step = 1;
    join_at(FIRST + 2, &(Gw__Position){.job_id = held.job_id,
                                       .has_replica = true,
                                       .step = 1,
                                       .chain = gw_random(0, DIGEST),
                                       .report = &held});
    assert_int_equal(outside.peers[FIRST + 2].committed_step, 2);
    pass_time(2L * LEASE_MS);
    finish(FIRST + 2);
    expect_state(GW__JOB_STATE__JOB_STATE_SUCCEEDED);
}

TEST(a_restarted_coordinator_remembers_a_rank_that_was_away_when_the_others_left) {
    disconnect(FIRST + 2);
    finish(FIRST);
    finish(FIRST + 1);
    restart_coordinator();
    pass_time(TIMEOUT_MS + GW_TICK_MS);
    expect_failure("lost rank 2");
}

TEST(a_restarted_coordinator_remembers_an_exception) {
    finish(FIRST);
    raise_in(FIRST + 1);
    restart_coordinator();
    come_back_after_step_1(FIRST + 2);
    expect_failure("rank 1 (10.0.0.7): RuntimeError");
}

TEST(a_rank_that_never_got_a_plan_is_told_that_another_has_left) {
    tear_down(state);
    start_coordinator(40);
    for (gw_peer peer = FIRST; peer < FIRST + WORLD; peer++)
        join(peer);
    accept_plan();
    disconnect(FIRST + 2);
    finish(FIRST);
    join(FIRST + 2);
    expect_failure("rank 0 (10.0.0.7) left after step 0");
    assert_true(outside.peers[FIRST + 2].is_released);
}

static void expect_second_run_to_begin(uint64_t first_id) {
    accept_plan();
    assert_int_not_equal(job()->job_id, first_id);
    for (gw_peer peer = SECOND; peer < SECOND + WORLD; peer++) {
        assert_false(outside.peers[peer].is_released);
        assert_int_equal(outside.peers[peer].planned_job, job()->job_id);
    }
}

TEST(a_second_run_waits_for_the_first_to_be_left_and_both_go_well) {
    uint64_t first_id = job()->job_id;
    for (gw_peer rank = 0; rank < WORLD; rank++) {
        assert_int_equal(job()->job_id, first_id);
        finish(FIRST + rank);
        assert_int_equal(outside.was_success_stored, rank == WORLD - 1);
        join(SECOND + rank);
    }
    expect_second_run_to_begin(first_id);
}

TEST(a_rank_that_lingers_keeps_the_name_for_no_more_than_a_lease) {
    uint64_t first_id = job()->job_id;
    finish(FIRST);
    for (gw_peer rank = 0; rank < WORLD; rank++)
        join(SECOND + rank);
    pass_time(LEASE_MS + 2 * GW_TICK_MS);
    assert_contains(outside.peers[FIRST + 1].last_words, "rank 0 (10.0.0.7) left after step 1");
    expect_second_run_to_begin(first_id);
}

TEST(a_second_run_does_not_make_a_success_of_one_with_a_frozen_rank) {
    uint64_t first_id = job()->job_id;
    freeze(FIRST + 2);
    finish(FIRST);
    for (gw_peer rank = 0; rank < WORLD; rank++)
        join(SECOND + rank);
    pass_time(LEASE_MS + 2 * GW_TICK_MS);
    assert_contains(outside.peers[FIRST + 1].last_words, "lost rank 2");
    assert_false(outside.was_success_stored);
    expect_second_run_to_begin(first_id);
}

TEST(a_second_run_is_refused_while_no_rank_of_the_first_has_left) {
    join(SECOND);
    assert_contains(outside.peers[SECOND].last_words, "already running");
    take_step(NULL);
    assert_int_equal(job()->step, 2);
}

TEST(a_step_that_is_not_finite_is_named_to_every_rank_and_in_the_status) {
    take_step(&(Gw__NonFinite){.slot = 2, .tensor = 1});
    assert_int_equal(job()->n_notices, 1);
    assert_contains(job()->notices[0],
                    "step 2 is not finite, first in the gradient of bias from rank 2 (10.0.0.7)");
    for (gw_peer peer = FIRST; peer < FIRST + WORLD; peer++) {
        assert_string_equal(outside.peers[peer].last_words, job()->notices[0]);
        assert_int_equal(outside.peers[peer].committed_step, 2);
    }
}

TEST(routine_overflows_are_few_notices_and_hide_no_later_divergence) {
    for (int overflow = 0; overflow < 150; overflow++) {
        take_step(&(Gw__NonFinite){.slot = 0, .tensor = 0});
        take_step(NULL);
    }
    assert_int_equal(outside.peers[FIRST].notices, 3);
    take_step(&(Gw__NonFinite){.slot = 1, .tensor = 1});
    for (int step = 0; step < 500; step++)
        take_step(&(Gw__NonFinite){.slot = 0, .tensor = 0});
    assert_int_equal(outside.peers[FIRST].notices, 4);
    assert_contains(outside.peers[FIRST].last_words,
                    "steps 302 to 321 are not finite, and that began in the gradient of bias from "
                    "rank 1");
}
