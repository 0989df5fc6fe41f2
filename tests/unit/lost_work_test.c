/* How long the coordinator waits for a replica, and what becomes of one that it does not expect.
 * The job has one slot, or two if a newcomer is to join. Its workers do at once whatever they are
 * told, unless they are busy. */
#include "common/base/random.h"
#include "server/coordinator/core/cluster.h"
#include "tests/support/check.h"

enum {
    JOB = 77,
    LEASE_MS = 5000,
    FOREIGN_WAIT_MS = 300000
};

typedef struct node {
    Gw__Role role;
    gw_peer peer; /* 0 without a session */
    bool is_cut_off;
    bool is_busy;    /* so it only keeps its latest order */
    Gw__Order order; /* without its strings and lists; valid if order.number is not 0 */
    uint64_t job_id, enlisted_job_id;
    Gw__Position position;
    gw_error refusal; /* that ended its last session */
} node;

static node nodes[3], *const server = &nodes[0], *const holder = &nodes[1],
                             *const spare = &nodes[2];
static gw_cluster *cluster;
static gw_effects effects;
static gw_history history;
static Gw__JobRecord *record;
static gw_peer last_peer;
static int64_t now_ms;
static uint64_t recorded_step; /* of the latest line of metrics */

static Gw__Setting settings[] = {
    {.key = "name", .value = "tiny"},     {.key = "train.steps", .value = "100000"},
    {.key = "train.slots", .value = "1"}, {.key = "checkpoint.every", .value = "0"},
    {.key = "model.from", .value = "/m"}, /* not for programs */
    {.key = "train.batch", .value = "1"}, {.key = "data.path", .value = "/d"}};
static Gw__Setting *setting_list[GW_COUNT(settings)];

static gw_moment at(void) {
    return (gw_moment){now_ms, &effects};
}

static void say(const node *from, const Gw__NodeMessage *message) {
    gw_cluster_received(cluster, from->peer, "10.0.0.7", message, at());
}

static void join(node *worker) {
    Gw__Tensor tensor = GW__TENSOR__INIT;
    tensor.name = "w";
    tensor.shape = (uint64_t[]){1000};
    tensor.n_shape = 1;
    Gw__Join message = GW__JOIN__INIT;
    message.manifest = (Gw__Tensor *[]){&tensor};
    message.n_manifest = 1;
    message.job_case = GW__JOIN__JOB_ASSIGNED_JOB_ID;
    message.assigned_job_id = worker->position.job_id = worker->job_id;
    message.position = &worker->position;
    message.can_follow = true;
    say(worker, GW_FROM_NODE(JOIN, join, &message));
}

static void obey(node *worker, const Gw__Order *order) {
    Gw__Position *position = &worker->position;
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_RESTORE ||
        order->kind == GW__ORDER_KIND__ORDER_KIND_FETCH) {
        position->has_replica = true;
        position->step = order->step;
        position->chain = order->chain;
        position->generation = order->generation;
    }
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_SAVE) {
        gw_short_text name;
        gw_format(name.text, sizeof name.text, "step-%d", (int)position->step);
        gw_cluster_output_stored(cluster, worker->job_id, name.text, at());
    }
    Gw__Position answer = *position;
    answer.order = order->number;
    answer.fingerprint = 9;
    say(worker, GW_FROM_NODE(POSITION, position, &answer));
}

static void hear(node *to, const Gw__CoordinatorMessage *message) {
    Gw__CoordinatorMessage__KindCase kind = message->kind_case;
    if (kind == GW__COORDINATOR_MESSAGE__KIND_WELCOME) {
        to->enlisted_job_id = message->welcome->job_id;
        if (to->job_id)
            join(to);
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_ASSIGNMENT) {
        to->job_id = message->assignment->job_id;
        gw__position__init(&to->position);
        join(to);
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_RELEASE &&
               message->release->job_id == to->job_id) {
        to->job_id = 0;
        gw__position__init(&to->position);
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_PLAN && to == server) {
        Gw__PlanAccepted accepted = {.job_id = message->plan->job_id,
                                     .generation = message->plan->generation};
        say(to, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_PLAN) {
        to->position.generation = message->plan->generation;
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_COMMIT) {
        to->position.step = message->commit->step;
        to->position.chain = message->commit->chain;
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_ORDER && to->is_busy) {
        const Gw__Order *order = message->order;
        to->order = (Gw__Order){.number = order->number,
                                .kind = order->kind,
                                .step = order->step,
                                .chain = order->chain,
                                .generation = order->generation};
    } else if (kind == GW__COORDINATOR_MESSAGE__KIND_ORDER) {
        obey(to, message->order);
    }
}

static const Gw__JobStatus *job(void) {
    const Gw__JobStatus *status;
    assert_ok(gw_cluster_job_status(cluster, "tiny", &status, &error));
    return status;
}

static void carry_out(gw_effect effect) {
    const uint8_t *bytes = gw_effect_bytes(&effects, &effect);
    node *to = NULL;
    for (node *each = nodes; each < nodes + GW_COUNT(nodes); each++)
        to = effect.peer && each->peer == effect.peer ? each : to;
    if (effect.kind == GW_EFFECT_STORE) {
        gw_wire_free(record);
        record = gw__job_record__unpack(NULL, effect.size, bytes);
    } else if (effect.kind == GW_EFFECT_OUTPUT && effect.code == GW_OUTPUT_SURVEY) {
        gw_cluster_surveyed(cluster, job()->job_id, &history, at());
    } else if (effect.kind == GW_EFFECT_OUTPUT && effect.code == GW_OUTPUT_RECORD) {
        Gw__JobStatus *status = gw__job_status__unpack(NULL, effect.size, bytes);
        recorded_step = status->metrics->step;
        gw_wire_free(status);
    } else if (effect.kind == GW_EFFECT_PROBE) {
        gw_cluster_probed(cluster, effect.peer, 1000, "", at());
    } else if (effect.kind == GW_EFFECT_CLOSE && to) {
        gw_error_set(&to->refusal, (gw_status)effect.code, "%s", (const char *)bytes);
        to->peer = 0;
    } else if (effect.kind == GW_EFFECT_SEND && to && !to->is_cut_off) {
        Gw__CoordinatorMessage *message = gw__coordinator_message__unpack(NULL, effect.size, bytes);
        hear(to, message);
        gw_wire_free(message);
    }
}

static void settle(void) {
    for (size_t i = 0; i < effects.count; i++)
        carry_out(effects.items[i]);
    gw_effects_clear(&effects);
}

static void dial(node *from) {
    Gw__HeldReplica held = {.job_id = from->job_id, "tiny", from->position.step, .slots = 1};
    Gw__Register asked = GW__REGISTER__INIT;
    asked.protocol_version = GW_PROTOCOL_VERSION;
    asked.process_id = 1000 + (uint64_t)(from - nodes);
    asked.role = from->role;
    asked.address = "10.0.0.7:1";
    asked.weight = 1;
    asked.codecs = (Gw__Codec[]){GW__CODEC__CODEC_NONE, GW__CODEC__CODEC_INT8};
    asked.n_codecs = 2;
    asked.settings = setting_list;
    asked.n_settings = from->role == GW__ROLE__ROLE_ELASTIC ? 4 : 0;
    asked.job_id = from->job_id;
    asked.enlisted_job_id = from->enlisted_job_id;
    asked.held = from->position.step ? &held : NULL;
    from->peer = ++last_peer;
    say(from, GW_FROM_NODE(REGISTRATION, registration, &asked));
    settle();
}

/* Every node that is not cut off sends heartbeats, or dials if it has no session. */
static void pass_time(int64_t duration_ms) {
    for (int64_t end_ms = now_ms + duration_ms; now_ms < end_ms;) {
        now_ms += GW_TICK_MS;
        for (node *each = nodes; each < nodes + GW_COUNT(nodes); each++) {
            Gw__Heartbeat heartbeat = GW__HEARTBEAT__INIT;
            if (!each->is_cut_off && each->peer)
                say(each, GW_FROM_NODE(HEARTBEAT, heartbeat, &heartbeat));
            else if (!each->is_cut_off)
                dial(each);
        }
        gw_cluster_tick(cluster, at());
        settle();
    }
}

static void report_metrics(const node *worker, uint64_t step, double step_seconds) {
    Gw__Metrics metrics = GW__METRICS__INIT;
    metrics.step = step;
    metrics.seconds_per_step = step_seconds;
    say(worker, GW_FROM_NODE(PROGRESS, progress,
                             (&(Gw__Progress){.job_id = worker->job_id, .metrics = &metrics})));
    settle();
}

static void train_to(node *worker, uint64_t step, double step_seconds) {
    for (uint64_t next = worker->position.step + 1; next <= step; next++) {
        Gw__Report report = {
            .job_id = worker->job_id, .generation = worker->position.generation, next, .digest = 5};
        say(worker, GW_FROM_NODE(REPORT, report, &report));
        settle();
        report_metrics(worker, next, step_seconds);
    }
    assert_int_equal(job()->step, step);
}

static void submit(uint64_t id) {
    Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
    request.settings = setting_list;
    request.n_settings = GW_COUNT(setting_list);
    request.job_id = id;
    gw_submission submission = {.history = history};
    const Gw__JobStatus *status;
    assert_ok(gw_cluster_check_request(cluster, &request, &submission, &error));
    assert_ok(gw_cluster_submit(cluster, &submission, at(), &status, &error));
    settle();
}

static void control(gw_control asked) {
    assert_ok(gw_cluster_control(cluster, &(Gw__JobRequest){.name = "tiny"}, asked, at(), &error));
    settle();
}

/* Without a record, the directory is empty. */
static void start_coordinator(const Gw__JobRecord *stored) {
    gw_cluster_destroy(cluster);
    gw_cluster_options options = {LEASE_MS, "/jobs", stored ? stored->generation : 0, last_peer};
    assert_ok(gw_cluster_create(&options, &cluster, &error));
    for (node *each = nodes; each < nodes + GW_COUNT(nodes); each++)
        each->peer = 0;
    if (stored)
        assert_ok(gw_cluster_restore_job(cluster, stored, &history, at(), &error));
    settle();
}

static void set_slots(char *count) {
    settings[2].value = settings[5].value = count; /* the slots and the batch */
}

int set_up(void **state) {
    set_slots("1");
    for (size_t i = 0; i < GW_COUNT(settings); i++) {
        settings[i].base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__setting__descriptor);
        setting_list[i] = &settings[i];
    }
    history = (gw_history){.metrics = GW__METRICS__INIT, .validation = GW__VALIDATION__INIT};
    *server = (node){GW__ROLE__ROLE_SERVER};
    *holder = (node){GW__ROLE__ROLE_TRAINER};
    *spare = (node){GW__ROLE__ROLE_TRAINER, .is_cut_off = true};
    start_coordinator(NULL);
    return 0;
}

int tear_down(void **state) {
    GW_DROP(cluster, gw_cluster_destroy);
    GW_DROP(record, gw_wire_free);
    gw_effects_free(&effects);
    return 0;
}

static void run_job(uint64_t steps, double step_seconds) {
    if (holder->role == GW__ROLE__ROLE_TRAINER)
        submit(JOB);
    pass_time(GW_TICK_MS);
    train_to(holder, steps, step_seconds);
}

static uint64_t steps_lost(void) {
    uint64_t sum = 0;
    for (size_t i = 0; i < job()->n_events; i++)
        sum += job()->events[i]->steps_lost;
    return sum;
}

static void expect_rollback_after(int64_t wait_ms, uint64_t lost) {
    spare->is_cut_off = false;
    pass_time(wait_ms - 2L * GW_TICK_MS);
    assert_int_equal(job()->step, lost);
    assert_contains(job()->waiting_for, "a worker that has the replica");
    pass_time(4L * GW_TICK_MS);
    assert_int_equal(job()->step, 0);
    assert_int_equal(steps_lost(), lost);
}

TEST(after_an_outage_the_job_waits_a_lease_and_a_quarter_of_the_work_at_stake) {
    run_job(100, 0.4);
    holder->is_cut_off = true;
    pass_time(100000);
    expect_rollback_after(LEASE_MS + 10000, 100);
}

TEST(but_no_more_than_a_lease_and_a_minute) {
    run_job(100, 3600);
    holder->is_cut_off = true;
    pass_time(2L * LEASE_MS);
    expect_rollback_after(LEASE_MS + 60000, 100);
}

TEST(the_wait_begins_anew_if_the_spare_is_cut_off_too) {
    run_job(100, 0.4);
    holder->is_cut_off = true;
    spare->is_cut_off = false;
    pass_time(LEASE_MS + 1000);
    spare->is_cut_off = true;
    pass_time(100000);
    expect_rollback_after(LEASE_MS + 10000, 100);
}

static void kill_worker(node *worker) {
    gw_cluster_peer_lost(cluster, worker->peer, "the connection was closed", at());
    worker->is_cut_off = true;
    worker->peer = 0;
    settle();
}

static void kill_holder(void) {
    kill_worker(holder);
}

TEST(a_holder_whose_connection_was_closed_is_waited_for_one_lease) {
    run_job(100, 3600);
    kill_holder();
    expect_rollback_after(LEASE_MS, 100);
}

TEST(a_late_holder_wins_after_a_restart_too_and_only_the_repeated_steps_count_as_lost) {
    run_job(100, 0);
    kill_holder();
    expect_rollback_after(LEASE_MS, 100);
    train_to(spare, 30, 0);
    start_coordinator(record);
    pass_time(1000);
    train_to(spare, 40, 0);
    holder->is_cut_off = false;
    pass_time(GW_TICK_MS);
    assert_int_equal(job()->step, 100);
    assert_int_equal(steps_lost(), 40);
}

TEST(a_holder_that_the_job_has_overtaken_does_not_win) {
    run_job(100, 0);
    kill_holder();
    expect_rollback_after(LEASE_MS, 100);
    train_to(spare, 101, 0);
    holder->is_cut_off = false;
    pass_time(GW_TICK_MS);
    assert_int_equal(job()->step, 101);
    assert_int_equal(steps_lost(), 100);
}

TEST(the_count_of_lost_steps_survives_a_restart_that_loses_the_metrics) {
    run_job(100, 0);
    kill_holder();
    start_coordinator(record);
    expect_rollback_after(LEASE_MS, 100);
}

TEST(the_metrics_give_the_count_if_the_coordinator_died_with_the_workers) {
    run_job(100, 0);
    holder->is_cut_off = true;
    history.metrics.step = 100;
    start_coordinator(record);
    pass_time(LEASE_MS);
    expect_rollback_after(LEASE_MS, 100);
}

TEST(a_job_that_goes_back_to_a_replica_records_its_step_since_the_output_may_lack_that_line) {
    run_job(100, 0);
    history.metrics.step = 102;
    recorded_step = 0;
    start_coordinator(record);
    pass_time(2L * LEASE_MS);
    assert_int_equal(steps_lost(), 2);
    report_metrics(holder, 100, 0);
    assert_int_equal(recorded_step, 100);
}

TEST(a_new_job_reports_the_steps_that_an_earlier_run_did_not_save) {
    history.metrics.step = 55;
    run_job(1, 0);
    assert_int_equal(job()->events[0]->kind, GW__EVENT_KIND__EVENT_KIND_ROLLED_BACK);
    assert_int_equal(job()->events[0]->step, 55);
    assert_int_equal(steps_lost(), 55);
    assert_true(job()->events[0]->is_over);
}

TEST(a_paused_job_saves_a_replica_that_comes_back_and_stays_paused) {
    run_job(100, 0);
    holder->is_cut_off = true;
    control(GW_CONTROL_PAUSE);
    pass_time(3L * LEASE_MS);
    assert_int_equal(job()->state, GW__JOB_STATE__JOB_STATE_PAUSED);
    assert_int_equal(job()->checkpoint_step, 0);
    holder->is_cut_off = false;
    pass_time(GW_TICK_MS);
    assert_int_equal(job()->checkpoint_step, 100);
    assert_int_equal(record->status->state, GW__JOB_STATE__JOB_STATE_PAUSED);
}

static void drain(const node *worker) {
    say(worker, GW_FROM_NODE(DRAIN, drain, &(Gw__Drain){.abandons_step = true}));
    settle();
}

/* The worker carries out the order that it has kept, and from then on every other at once. */
static void finish_order(node *worker, Gw__OrderKind kind) {
    assert_int_equal(worker->job_id, JOB);
    assert_int_equal(worker->order.kind, kind);
    worker->is_busy = false;
    obey(worker, &worker->order);
    settle();
}

static void report_unsaved(const node *worker) {
    Gw__Notice notice = {
        .job_id = JOB, .text = "the disk is full", .unsaved_step = worker->position.step};
    say(worker, GW_FROM_NODE(NOTICE, notice, &notice));
    settle();
}

TEST(a_failed_upload_that_an_earlier_coordinator_ordered_is_not_the_last_attempt) {
    run_job(100, 0);
    holder->is_busy = true;
    start_coordinator(record);
    pass_time(GW_TICK_MS);
    drain(holder);
    report_unsaved(holder);
    finish_order(holder, GW__ORDER_KIND__ORDER_KIND_INSPECT);
    assert_int_equal(holder->job_id, 0);
    assert_int_equal(job()->checkpoint_step, 100);
}

TEST(nor_is_one_that_was_called_off_for_an_offer) {
    run_job(100, 0);
    holder->is_busy = spare->is_busy = true;
    drain(holder);
    obey(holder, &holder->order);
    settle();
    assert_int_equal(holder->order.kind, GW__ORDER_KIND__ORDER_KIND_SAVE);
    gw_cluster_output_done(cluster, JOB, GW_OUTPUT_RECEIVE,
                           &(gw_error){GW_EXHAUSTED, "the disk is full"}, at());
    spare->is_cut_off = false;
    pass_time(GW_TICK_MS);
    kill_worker(spare);
    pass_time(2000);
    report_unsaved(holder);
    finish_order(holder, GW__ORDER_KIND__ORDER_KIND_OFFER);
    assert_int_equal(holder->job_id, 0);
    assert_int_equal(job()->checkpoint_step, 100);
}

/* The spare is told to fetch step 10, and gets the commits up to step 20. */
static void begin_following(void) {
    set_slots("2");
    run_job(9, 0);
    spare->is_cut_off = false;
    spare->is_busy = true;
    pass_time(GW_TICK_MS);
    train_to(holder, 10, 0);
    pass_time(1000);
    train_to(holder, 20, 0);
    assert_int_equal(spare->order.kind, GW__ORDER_KIND__ORDER_KIND_FETCH);
}

/* It answers with the step that it has fetched, and then replays those that it has been sent. */
static void finish_fetch(void) {
    Gw__Position replayed = spare->position;
    obey(spare, &spare->order);
    assert_int_equal(spare->position.step, 10);
    spare->position.step = replayed.step;
    spare->position.chain = replayed.chain;
    settle();
}

static void expect_follower_to_save(uint64_t step) {
    finish_order(spare, GW__ORDER_KIND__ORDER_KIND_CATCH_UP);
    assert_int_equal(spare->job_id, 0);
    assert_int_equal(job()->checkpoint_step, step);
    assert_int_equal(steps_lost(), 20 - step);
}

TEST(a_follower_that_is_drained_after_the_last_holder_died_saves_the_steps_that_it_replayed) {
    begin_following();
    finish_fetch();
    kill_holder();
    drain(spare);
    pass_time(3L * LEASE_MS);
    assert_int_equal(job()->step, 20);
    expect_follower_to_save(20);
}

TEST(so_does_one_that_was_still_loading_the_replica) {
    begin_following();
    kill_holder();
    drain(spare);
    pass_time(LEASE_MS / 2);
    finish_fetch();
    expect_follower_to_save(20);
}

TEST(a_drained_newcomer_whose_fetch_does_not_end_is_kept_for_one_lease) {
    begin_following();
    kill_holder();
    drain(spare);
    pass_time(LEASE_MS - GW_TICK_MS);
    assert_int_equal(spare->job_id, JOB);
    pass_time(GW_TICK_MS);
    assert_int_equal(spare->job_id, 0);
}

TEST(a_pause_waits_for_a_follower_that_is_catching_up) {
    begin_following();
    finish_fetch();
    kill_holder();
    control(GW_CONTROL_PAUSE);
    pass_time(3L * LEASE_MS);
    assert_true(job()->is_pausing);
    expect_follower_to_save(20);
    assert_int_equal(job()->state, GW__JOB_STATE__JOB_STATE_PAUSED);
}

static void give_up_following(uint64_t fetch_order, Gw__Cause cause, uint64_t step) {
    Gw__Fault fault = {.cause = cause, .message = "it lacks some results"};
    Gw__Following news = {.job_id = JOB, .order = fetch_order, .fault = &fault};
    spare->position.step = step;
    say(spare, GW_FROM_NODE(FOLLOWING, following, &news));
    settle();
}

TEST(a_follower_that_has_given_up_is_still_asked_how_far_it_came) {
    begin_following();
    finish_fetch();
    give_up_following(spare->order.number, GW__CAUSE__CAUSE_UNREACHABLE, 17);
    kill_holder();
    drain(spare);
    expect_follower_to_save(17);
}

TEST(a_newcomer_whose_fetch_never_ends_loads_the_start_and_is_not_asked_to_catch_up) {
    begin_following();
    kill_holder();
    pass_time(2L * LEASE_MS);
    finish_order(spare, GW__ORDER_KIND__ORDER_KIND_RESTORE);
    train_to(spare, 1, 0);
    assert_int_equal(steps_lost(), 20);
}

TEST(a_follower_that_is_too_slow_is_not_dropped_while_the_job_has_no_holder) {
    begin_following();
    uint64_t fetch_order = spare->order.number;
    finish_fetch();
    kill_holder();
    give_up_following(fetch_order, GW__CAUSE__CAUSE_TIMEOUT, 17);
    drain(spare);
    expect_follower_to_save(17);
}

TEST(a_trainer_keeps_a_foreign_replica_for_as_long_as_no_job_needs_it) {
    run_job(100, 0);
    start_coordinator(NULL);
    pass_time(2L * FOREIGN_WAIT_MS);
    assert_contains(holder->refusal.message, "for job tiny with step 100");
    const Gw__JobStatus *status;
    assert_fails(gw_cluster_job_status(cluster, "tiny", &status, &error), GW_INVALID,
                 "start the coordinator with the job's --state directory");
    start_coordinator(record);
    pass_time(2000);
    train_to(holder, 101, 0);
    assert_int_equal(steps_lost(), 0);
}

TEST(a_job_that_needs_such_a_trainer_says_why_it_waits_and_gets_it_after_sixty_leases) {
    run_job(100, 0);
    start_coordinator(NULL);
    submit(JOB + 1);
    pass_time(FOREIGN_WAIT_MS);
    assert_int_equal(holder->position.step, 100);
    assert_contains(job()->notices[0], "They wait for at least 5m");
    pass_time(GW_TICK_MS);
    assert_int_equal(holder->job_id, JOB + 1);
}

TEST(a_worker_of_a_deleted_job_is_released_at_once) {
    run_job(100, 0);
    kill_holder();
    control(GW_CONTROL_CANCEL);
    assert_ok(gw_cluster_delete(cluster, &(Gw__JobRequest){.name = "tiny"}, at(), &error));
    holder->is_cut_off = false;
    pass_time(GW_TICK_MS);
    assert_int_not_equal(holder->peer, 0);
    assert_int_equal(holder->job_id, 0);
}

TEST(programs_found_their_job_again_from_their_replica_and_a_new_one_waits_for_that) {
    holder->role = spare->role = GW__ROLE__ROLE_ELASTIC;
    run_job(100, 0);
    start_coordinator(NULL);
    spare->is_cut_off = false;
    pass_time(FOREIGN_WAIT_MS);
    assert_contains(spare->refusal.message, "does not have that job");
    assert_int_equal(spare->peer + holder->peer, 0);
    pass_time(GW_TICK_MS);
    train_to(holder, 101, 0);
    assert_int_equal(spare->enlisted_job_id, holder->job_id);
    assert_int_equal(steps_lost(), 0);
}

TEST(a_copy_from_before_the_first_plan_takes_the_replica_back) {
    submit(JOB);
    Gw__JobRecord *queued = record;
    record = NULL;
    pass_time(GW_TICK_MS);
    train_to(holder, 100, 0);
    uint64_t generation = holder->position.generation;
    start_coordinator(queued);
    gw_wire_free(queued);
    pass_time(GW_TICK_MS);
    train_to(holder, 101, 0);
    assert_true(holder->position.generation > generation);
}
