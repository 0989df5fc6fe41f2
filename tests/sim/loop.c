#include "tests/sim/loop.h"

#include "common/base/clock.h"
#include "tests/sim/fake.h"
#include "tests/sim/network.h"
#include "tests/sim/thread.h"

enum {
    TASK_LIMIT = 1000000, /* in one turn */
    LOAN_TIMEOUT_MS = 2000
};

static void run_tasks(gw_loop *loop) {
    size_t count = 0;
    for (gw_task *task; (task = gw_task_queue_pop(&loop->tasks)); task->run(task->context))
        SIM_REQUIRE(++count < TASK_LIMIT, "the network thread of %s spins", loop->process->name);
}

static void turn(void *context) {
    gw_loop *loop = context;
    if (loop->is_running)
        run_tasks(loop);
    loop->is_turn_due = false;
}

static void ask_for_turn(gw_loop *loop) {
    if (!loop->is_turn_due)
        sim_after(0, loop->process, NULL, turn, loop);
    loop->is_turn_due = true;
}

static void fire_timer(void *context);

static void set_alarm(gw_loop *loop) {
    if (loop->timers)
        sim_after(GW_MAX(loop->timers->due_ms - sim.now_ms, 0), loop->process, &loop->alarm,
                  fire_timer, loop);
}

static void fire_timer(void *context) {
    gw_loop *loop = context;
    gw_timer *timer = loop->timers;
    if (!loop->is_running)
        return;
    bool is_due = timer && timer->due_ms <= sim.now_ms;
    if (is_due)
        loop->timers = timer->next;
    set_alarm(loop);
    if (is_due)
        timer->run(timer->context);
}

/* It lasts as long as the world, since events may still name it. */
FAKE(gw_loop_create);
gw_status fake_gw_loop_create(gw_loop **loop, gw_error *error) {
    *loop = sim_new(1, sizeof **loop);
    (*loop)->process = sim.running;
    return GW_OK;
}

FAKE(gw_loop_start);
gw_status fake_gw_loop_start(gw_loop *loop, gw_error *error) {
    loop->is_running = true;
    ask_for_turn(loop);
    set_alarm(loop);
    return GW_OK;
}

FAKE(gw_loop_post);
void fake_gw_loop_post(gw_loop *loop, gw_task *task) {
    gw_task_queue_push(&loop->tasks, task);
    ask_for_turn(loop);
}

typedef struct waited_call {
    void (*run)(void *context);
    void *context;
    bool is_done;
} waited_call;

static void run_waited_call(void *context) {
    waited_call *call = context;
    call->run(call->context);
    call->is_done = true;
    sim_thread_notify(sim.running, call);
}

FAKE(gw_loop_call);
void fake_gw_loop_call(gw_loop *loop, void (*run)(void *context), void *context) {
    waited_call call = {run, context};
    gw_task task = {run_waited_call, &call};
    fake_gw_loop_post(loop, &task);
    if (!loop->is_running)
        run_tasks(loop);
    while (!call.is_done)
        sim_thread_wait(&call, GW_NEVER);
}

static void mark_stopped(void *loop) {
    ((gw_loop *)loop)->is_running = false;
}

FAKE(gw_loop_stop);
void fake_gw_loop_stop(gw_loop *loop) {
    if (loop && loop->is_running)
        fake_gw_loop_call(loop, mark_stopped, loop);
}

FAKE(gw_loop_destroy);
void fake_gw_loop_destroy(gw_loop *loop) {
    if (!loop)
        return;
    fake_gw_loop_stop(loop);
    loop->timers = NULL;
    for (gw_stream *stream = loop->process->streams; stream; stream = stream->next)
        sim_abort(stream);
    run_tasks(loop);
    for (int waited_ms = 0; loop->loans > 0; waited_ms += 10) {
        SIM_REQUIRE(waited_ms < LOAN_TIMEOUT_MS, "%s has not ended a loan", loop->process->name);
        sim_sleep(10);
        run_tasks(loop);
    }
}

/* No simulated process has two users of it. */
FAKE(gw_loop_hold_shared);
gw_status fake_gw_loop_hold_shared(gw_loop **loop, gw_error *error) {
    GW_TRY(fake_gw_loop_create(loop, error));
    sim.running->shared_loop = *loop;
    return fake_gw_loop_start(*loop, error);
}

FAKE(gw_loop_release_shared);
void fake_gw_loop_release_shared(void) {
    fake_gw_loop_destroy(sim.running->shared_loop);
}

FAKE(gw_loop_unschedule);
void fake_gw_loop_unschedule(gw_loop *loop, gw_timer *timer) {
    gw_timer **link = &loop->timers;
    while (*link && *link != timer)
        link = &(*link)->next;
    if (*link)
        *link = timer->next;
}

FAKE(gw_loop_schedule);
void fake_gw_loop_schedule(gw_loop *loop, gw_timer *timer, int64_t delay_ms) {
    fake_gw_loop_unschedule(loop, timer);
    timer->due_ms = sim.now_ms + delay_ms;
    gw_timer **link = &loop->timers;
    while (*link && (*link)->due_ms <= timer->due_ms)
        link = &(*link)->next;
    timer->next = *link;
    *link = timer;
    if (loop->timers == timer)
        set_alarm(loop);
}

FAKE(gw_loan_begin);
void fake_gw_loan_begin(gw_loan *loan, gw_loop *loop, gw_piece memory) {
    loan->memory = memory;
    loan->loop = loop;
    loan->holders = 1;
    loop->loans++;
}

FAKE(gw_loan_end);
void fake_gw_loan_end(gw_loan *loan) {
    if (--loan->holders > 0)
        return;
    loan->loop->loans--;
    fake_gw_loop_post(loan->loop, &loan->returned);
}
