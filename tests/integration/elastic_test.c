/* Elastic programs as threads, against a real coordinator and servers in this process. */
#include <gradwire/elastic.h>

#include "common/base/clock.h"
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "common/base/thread.h"
#include "common/wire/digest.h"
#include "tests/support/check.h"
#include "tests/support/services.h"

enum {
    VALUES = 1000,
    SLOTS = 3,
    STEPS = 60,
    WORKERS = 4
};

/* As a safetensors file, though its header names no tensor. */
typedef struct model {
    uint64_t header_bytes;
    char header[8];
    float weights[VALUES];
} model;

typedef struct worker {
    uint64_t leaves_at, drains_at, hires_at, drifts_at; /* steps */
    bool is_thorough; /* it lends its state, gives fingerprints, and validates */
    int loans, loads, validated_slots;
    struct worker *hired;
    gw_thread thread;
    model state;
    float gradients[SLOTS][VALUES], average[VALUES];
    uint64_t first_step, last_step;
    gw_errand_kind end;
    gw_error fault;
    bool shows;
    int shown_states;
} worker;

static const gw_tensor manifest[] = {{"weights", GW_FLOAT32, 1, {VALUES}}};
static gw_address_text address;
static worker workers[WORKERS];

int set_up(void **state) {
    address = gw_services_start();
    memset(workers, 0, sizeof workers);
    return 0;
}

int tear_down(void **state) {
    gw_services_stop();
    return 0;
}

static float gradient_of(float weight, uint64_t step, uint32_t slot, size_t at) {
    return weight / 4 - (float)(gw_random(step * SLOTS + slot, at) % 1000) / 999;
}

static void expect_trained(const worker *self) {
    assert_string_equal(self->fault.message, "");
    assert_int_equal(self->end, GW_ERRAND_DONE);
    for (size_t at = 0; at < VALUES; at++) {
        float weight = 0;
        for (uint64_t step = 1; step <= STEPS; step++) {
            float sum = 0;
            for (uint32_t slot = 0; slot < SLOTS; slot++)
                sum += gradient_of(weight, step, slot, at);
            weight -= sum / SLOTS;
        }
        assert_near(self->state.weights[at], weight, 0);
    }
}

static gw_status open_job(const char *slots, bool is_thorough, gw_elastic **elastic,
                          gw_error *error) {
    const gw_setting settings[] = {{"name", "job"},
                                   {"train.steps", "60"},
                                   {"train.slots", slots},
                                   {"checkpoint.every", "10"},
                                   {"train.eval_every", "20"},
                                   {"workers.min", "3"}};
    gw_elastic_options options = GW_ELASTIC_OPTIONS_INIT;
    options.coordinator = address.text;
    options.settings = settings;
    options.setting_count = GW_COUNT(settings) - (is_thorough ? 0 : 2);
    return gw_elastic_open(&options, manifest, 1, elastic, error);
}

static gw_status take_step(worker *self, const gw_errand *errand, gw_error *error) {
    const gw_step *step = errand->step;
    GW_TRY(gw_exchange_bind(errand->exchange, 0, self->average, error));
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        float *gradient = self->gradients[turn];
        for (size_t at = 0; at < VALUES; at++)
            gradient[at] =
                gradient_of(self->state.weights[at], step->number, step->slots[turn], at);
        GW_TRY(gw_exchange_begin(errand->exchange, step->slots[turn], 1, error));
        GW_TRY(gw_exchange_push(errand->exchange, 0, gradient, NULL, error));
        GW_TRY(gw_exchange_flush(errand->exchange, NULL, error));
    }
    GW_TRY(gw_exchange_commit(errand->exchange, NULL, error));
    for (size_t at = 0; at < VALUES; at++)
        self->state.weights[at] -= self->average[at];
    self->first_step = self->first_step ? self->first_step : step->number;
    self->last_step = step->number;
    return GW_OK;
}

static void start(worker *self);

typedef struct loan {
    worker *lender;
    model state;
} loan;

/* A runtime that read the state after this would find other weights there. */
static void take_back(void *context) {
    loan *lent = context;
    lent->lender->loans--;
    memset(&lent->state, 0x55, sizeof lent->state);
    free(lent);
}

/* Workers that show their state must agree with those that save it. */
static gw_status show(worker *self, gw_elastic *elastic, gw_error *error) {
    const uint8_t *bytes = (const uint8_t *)&self->state;
    gw_file parts[] = {{"model.safetensors", bytes, 3},
                       {"model.safetensors", bytes + 3, sizeof self->state - 3},
                       {"notes.txt", "not compared", 12}};
    GW_ASSERT(gw_elastic_show(elastic, parts + 2, 1, error) == GW_INVALID);
    self->shown_states++;
    return gw_elastic_show(elastic, parts, GW_COUNT(parts), error);
}

static gw_status save(worker *self, gw_elastic *elastic, bool may_show, gw_error *error) {
    gw_file file = {"model.safetensors", &self->state, sizeof self->state};
    if (may_show && self->shows)
        return show(self, elastic, error);
    GW_ASSERT(may_show || gw_elastic_show(elastic, &file, 1, error) == GW_INVALID);
    if (!self->is_thorough)
        return gw_elastic_save(elastic, &file, 1, error);
    loan *lent = malloc(sizeof *lent);
    *lent = (loan){self, self->state};
    file.bytes = &lent->state;
    GW_ASSERT(++self->loans <= 3);
    return gw_elastic_lend(elastic, &file, 1, take_back, lent, error);
}

static gw_status validate(worker *self, gw_elastic *elastic, const gw_step *step, gw_error *error) {
    GW_ASSERT(step->number % 20 == 0);
    GW_ASSERT(gw_elastic_set_validation(elastic, SLOTS, 0, 1, error) == GW_INVALID);
    for (uint32_t i = 0; i < step->slot_count; i++, self->validated_slots++)
        GW_TRY(gw_elastic_set_validation(elastic, step->slots[i], step->slots[i],
                                         step->slots[i] + 1, error));
    return GW_OK;
}

static gw_status serve(worker *self, gw_elastic *elastic, gw_error *error) {
    for (const gw_errand *errand; !self->leaves_at || self->last_step < self->leaves_at;) {
        GW_TRY(gw_elastic_next(elastic, &errand, error));
        size_t size = sizeof self->state;
        gw_error dropped;
        if (errand->kind == GW_ERRAND_SAVE)
            GW_TRY(save(self, elastic, errand->may_show, error));
        if (errand->kind == GW_ERRAND_VALIDATE)
            GW_TRY(validate(self, elastic, errand->step, error));
        if (errand->kind == GW_ERRAND_STEP && self->is_thorough)
            gw_elastic_set_fingerprint(elastic, gw_digest_memory(&self->state, size, 0));
        self->loads += errand->kind == GW_ERRAND_LOAD;
        if (errand->kind == GW_ERRAND_LOAD)
            memcpy(&self->state, gw_elastic_file(elastic, "model.safetensors", &size),
                   sizeof(model));
        if ((self->end = errand->kind) >= GW_ERRAND_DONE)
            break;
        if (errand->kind != GW_ERRAND_STEP || take_step(self, errand, &dropped) != GW_OK)
            continue;
        gw_elastic_set_metric(elastic, GW_METRIC_LEARNING_RATE, (double)self->last_step);
        if (self->last_step == self->drifts_at)
            self->state.weights[7] += 1;
        if (self->last_step == self->drains_at)
            gw_elastic_drain(elastic);
        if (self->last_step == self->hires_at)
            start(self->hired);
    }
    return GW_OK;
}

static void *work(void *context) {
    worker *self = context;
    gw_elastic *elastic;
    gw_error error;
    self->state = (model){8, "{}      "};
    if (open_job("3", self->is_thorough, &elastic, &error) || serve(self, elastic, &error))
        self->fault = error;
    gw_elastic_close(elastic, NULL);
    return NULL;
}

static void start(worker *self) {
    gw_error error;
    GW_ASSERT(gw_thread_start(&self->thread, "worker", work, self, &error) == GW_OK);
}

TEST(workers_that_come_and_go_give_the_bits_of_a_plain_loop) {
    workers[0] = (worker){.hires_at = 3, .hired = &workers[1]};
    workers[1] = (worker){.leaves_at = 25, .shows = true};
    workers[2] = (worker){.drains_at = 35};
    start(&workers[0]);
    start(&workers[2]);
    for (int i = 0; i < 3; i++)
        gw_thread_join(&workers[i].thread);
    expect_trained(&workers[0]);
    assert_true(workers[1].shown_states > 0);
    assert_int_equal(workers[1].loads, 1); /* a deviant would have loaded again */
    work(&workers[3]);                     /* too late for any step */
    assert_int_equal(workers[3].last_step, 0);
    expect_trained(&workers[3]);
}

TEST(a_drifting_replica_is_replaced_before_its_gradient_is_committed) {
    for (int i = 0; i < 3; i++) {
        workers[i] = (worker){.drifts_at = i == 0 ? 13 : 0, .is_thorough = true};
        start(&workers[i]);
    }
    for (int i = 0; i < 3; i++)
        gw_thread_join(&workers[i].thread);
    int validated_slots = 0;
    for (int i = 0; i < 3; i++) {
        expect_trained(&workers[i]);
        assert_int_equal(workers[i].loans, 0);
        validated_slots += workers[i].validated_slots;
    }
    assert_int_equal(validated_slots, STEPS / 20 * SLOTS);
    assert_true(workers[0].loads > 0);
}

TEST(the_last_worker_to_be_drained_saves_the_step_that_the_next_goes_on_from) {
    workers[0].drains_at = 13;
    work(&workers[0]);
    assert_int_equal(workers[0].end, GW_ERRAND_DISMISSED);
    work(&workers[1]);
    assert_int_equal(workers[1].first_step, workers[0].last_step + 1);
    expect_trained(&workers[1]);
}

TEST(without_any_checkpoint_the_job_goes_back_to_its_start) {
    workers[0].leaves_at = 4;
    work(&workers[0]);
    work(&workers[1]);
    assert_int_equal(workers[1].first_step, 1);
    expect_trained(&workers[1]);
}

/* A job with one place, which a worker loses after a second without progress. */
static gw_elastic *open_impatient_job(bool (*should_stop)(void *), void *context) {
    const gw_setting settings[] = {
        {"name", "job"}, {"train.steps", "3"}, {"train.slots", "1"}, {"exchange.timeout", "1s"}};
    gw_elastic_options options = GW_ELASTIC_OPTIONS_INIT;
    options.coordinator = address.text;
    options.settings = settings;
    options.setting_count = GW_COUNT(settings);
    options.should_stop = should_stop;
    options.context = context;
    gw_elastic *elastic;
    assert_ok(gw_elastic_open(&options, manifest, 1, &elastic, &error));
    return elastic;
}

static bool has_passed(void *deadline_ms) {
    return gw_now_ms() > *(int64_t *)deadline_ms;
}

TEST(a_program_that_hangs_does_not_take_its_place_back_from_the_next) {
    int64_t deadline_ms = gw_now_ms() + 60000;
    workers[0] = workers[1] = (worker){.state = {8, "{}      "}};
    workers[0].leaves_at = 1;
    gw_elastic *hung = open_impatient_job(has_passed, &deadline_ms);
    assert_ok(serve(&workers[0], hung, &error));
    nanosleep(&(struct timespec){.tv_sec = 3}, NULL); /* the timeout, and then the backoff */
    gw_elastic *next = open_impatient_job(has_passed, &deadline_ms);
    assert_ok(serve(&workers[1], next, &error));
    assert_int_equal(workers[1].last_step, 3);
    workers[0].leaves_at = 0;
    assert_ok(serve(&workers[0], hung, &error));
    assert_memory_equal(&workers[0].state, &workers[1].state, sizeof(model));
    gw_elastic_close(hung, NULL);
    gw_elastic_close(next, NULL);
}

TEST(errands_that_are_left_undone_are_refused) {
    gw_elastic *elastic, *other;
    const gw_errand *errand;
    model saved = {8, "{}      "};
    gw_file files[] = {{"model.safetensors", &saved, sizeof saved}, {"../x", "x", 1}};
    assert_ok(open_job("3", false, &elastic, &error));
    assert_fails(open_job("2", false, &other, &error), GW_INVALID,
                 "train.slots 3, and this program has 2");
    assert_fails(gw_elastic_save(elastic, files, 1, &error), GW_INVALID, "not asked for");
    assert_ok(gw_elastic_next(elastic, &errand, &error));
    assert_fails(gw_elastic_next(elastic, &errand, &error), GW_INVALID, "gw_elastic_save first");
    assert_fails(gw_elastic_save(elastic, files, 0, &error), GW_INVALID, "needs model.safetensors");
    assert_fails(gw_elastic_save(elastic, files, 2, &error), GW_INVALID, "'../x' cannot name");
    assert_ok(gw_elastic_save(elastic, files, 1, &error));
    assert_ok(gw_elastic_next(elastic, &errand, &error));
    assert_int_equal(errand->kind, GW_ERRAND_STEP);
    const gw_step *step;
    assert_fails(gw_exchange_next(errand->exchange, &step, &error), GW_INVALID, "gw_elastic_next");
    assert_fails(gw_elastic_next(elastic, &errand, &error), GW_INVALID, "has not been committed");
    gw_elastic_close(elastic, NULL);
}
