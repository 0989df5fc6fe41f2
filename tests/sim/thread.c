/* A fortified longjmp refuses to go to another stack. */
#undef _FORTIFY_SOURCE

#include "tests/sim/thread.h"

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "common/base/clock.h"
#include "common/base/thread.h"
#include "tests/sim/fake.h"
#include "tests/sim/scenario.h"

#if SIM_HAS_ASAN
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(saved, bottom, bytes)                                       \
    ((void)(saved), (void)(bottom), (void)(bytes))
#define __sanitizer_finish_switch_fiber(saved, bottom, bytes)                                      \
    ((void)(saved), (void)(bottom), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) (void)0
#endif

enum {
    STACK_BYTES = 512 * GW_KIB,
    GUARD_BYTES = 64 * GW_KIB
};

/* Where a thread or the scheduler goes on. Unlike swapcontext, a jump needs no system call. */
typedef struct context {
    jmp_buf place;
    const void *stack;
    size_t stack_bytes;
    void *sanitizer_state;
} context;

struct sim_thread {
    context context;
    sim_process *process;
    void *(*run)(void *);
    void *argument;
    const gw_thread *handle; /* NULL for a main thread */
    const void *condition;   /* that it waits for, or NULL */
    sim_timer timer;
    bool may_hang, has_returned;
    sim_thread *next; /* in its process */
};

/* It lies at the top of a stack that no thread has. Stacks are reused from one world to the next.
 */
typedef struct spare_stack {
    struct spare_stack *next;
} spare_stack;

static spare_stack *spare_stacks;
static context scheduler;
static sim_thread *current; /* NULL in the scheduler, which also runs the loops */
static unsigned locks_held;

static void *take_stack(void) {
    spare_stack *spare = spare_stacks;
    if (spare) {
        spare_stacks = spare->next;
        return (char *)(spare + 1) - STACK_BYTES;
    }
    char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    SIM_REQUIRE(memory != MAP_FAILED && mprotect(memory, GUARD_BYTES, PROT_NONE) == 0,
                "there is no memory for a stack");
    return memory + GUARD_BYTES;
}

static void return_stack(sim_thread *thread) {
    char *stack = (char *)thread->context.stack;
    if (!stack)
        return;
    ASAN_UNPOISON_MEMORY_REGION(stack, STACK_BYTES);
    spare_stack *spare = (spare_stack *)(stack + STACK_BYTES) - 1;
    spare->next = spare_stacks;
    spare_stacks = spare;
}

/* With `start`, it goes to a new stack. */
static void switch_to(context *from, context *to, const ucontext_t *start) {
    SIM_REQUIRE(locks_held == 0, "%s waits while it holds a lock", sim.running->name);
    if (_setjmp(from->place) == 0) {
        __sanitizer_start_switch_fiber(&from->sanitizer_state, to->stack, to->stack_bytes);
        if (start)
            setcontext(start);
        _longjmp(to->place, 1);
    }
    __sanitizer_finish_switch_fiber(from->sanitizer_state, NULL, NULL);
}

static void enter_thread(void) {
    __sanitizer_finish_switch_fiber(NULL, &scheduler.stack, &scheduler.stack_bytes);
    current->run(current->argument);
    current->has_returned = true;
    switch_to(&current->context, &scheduler, NULL);
}

static void begin_thread(sim_thread *thread) {
    static ucontext_t start;
    thread->context.stack = take_stack();
    thread->context.stack_bytes = STACK_BYTES;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = (void *)thread->context.stack, .ss_size = STACK_BYTES};
    makecontext(&start, enter_thread, 0);
    switch_to(&scheduler, &thread->context, &start);
}

static void end_thread(sim_thread *thread) {
    sim_thread **link = &thread->process->threads;
    while (*link != thread)
        link = &(*link)->next;
    *link = thread->next;
    thread->timer = (sim_timer){0};
    return_stack(thread);
    if (thread->handle)
        sim_thread_notify(thread->process, thread->handle);
}

static void resume(void *argument) {
    sim_thread *thread = argument;
    sim_process *process = thread->process;
    thread->condition = NULL;
    if (thread->may_hang && process->hung_until_ms > sim.now_ms) {
        sim_after(process->hung_until_ms - sim.now_ms, process, &thread->timer, resume, thread);
        return;
    }
    current = thread;
    if (thread->context.stack)
        switch_to(&scheduler, &thread->context, NULL);
    else
        begin_thread(thread);
    current = NULL;
    if (thread->has_returned)
        end_thread(thread);
}

static void wake(sim_thread *thread, int64_t delay_ms) {
    thread->condition = NULL;
    sim_after(delay_ms, thread->process, &thread->timer, resume, thread);
}

static sim_thread *add_thread(sim_process *process, const gw_thread *handle, void *(*run)(void *),
                              void *argument) {
    sim_thread *thread = sim_new(1, sizeof *thread);
    *thread = (sim_thread){.process = process, run, argument, handle, .next = process->threads};
    return process->threads = thread;
}

void sim_thread_start_main(sim_process *process, void *(*run)(void *process)) {
    wake(add_thread(process, NULL, run, process), sim_between(0, 40));
}

void sim_thread_wait(const void *condition, int64_t until_ms) {
    SIM_REQUIRE(current, "%s waits on its network thread", sim.running->name);
    if (until_ms == GW_NEVER)
        current->timer = (sim_timer){0};
    else
        wake(current, GW_MAX(until_ms - sim.now_ms, 0));
    current->condition = condition;
    switch_to(&current->context, &scheduler, NULL);
}

void sim_sleep(int64_t duration_ms) {
    sim_thread_wait(NULL, sim.now_ms + duration_ms);
}

void sim_thread_allow_hangs(bool may_hang) {
    current->may_hang = may_hang;
}

void sim_thread_notify(sim_process *process, const void *condition) {
    for (sim_thread *thread = process->threads; thread; thread = thread->next)
        if (thread->condition == condition)
            wake(thread, sim_one_in(4));
}

bool sim_thread_has_others(const sim_process *process) {
    return process->threads->next != NULL;
}

void sim_threads_end(void) {
    SIM_EACH_PROCESS (process)
        for (sim_thread *thread = process->threads; thread; thread = thread->next)
            return_stack(thread);
}

FAKE(gw_thread_start);
gw_status fake_gw_thread_start(gw_thread *thread, const char *name, void *(*run)(void *),
                               void *argument, gw_error *error) {
    thread->started = true;
    wake(add_thread(sim.running, thread, run, argument), sim_one_in(4));
    return GW_OK;
}

static bool is_running(const gw_thread *handle) {
    const sim_thread *thread = sim.running->threads;
    while (thread && thread->handle != handle)
        thread = thread->next;
    return thread != NULL;
}

FAKE(gw_thread_join);
void fake_gw_thread_join(gw_thread *thread) {
    while (thread->started && is_running(thread))
        sim_thread_wait(thread, GW_NEVER);
    thread->started = false;
}

/* No thread is suspended while it holds a lock, so a mutex is only a flag in its first byte. */

FAKE(gw_monitor_init);
void fake_gw_monitor_init(gw_monitor *monitor) {
    memset(monitor, 0, sizeof *monitor);
}

FAKE(gw_monitor_destroy);
void fake_gw_monitor_destroy(gw_monitor *monitor) {
    SIM_REQUIRE(!*(bool *)&monitor->mutex, "%s destroys a lock that it holds", sim.running->name);
}

FAKE(pthread_mutex_lock);
int fake_pthread_mutex_lock(pthread_mutex_t *mutex) {
    SIM_REQUIRE(!*(bool *)mutex, "%s takes a lock that it holds", sim.running->name);
    *(bool *)mutex = true;
    locks_held++;
    return 0;
}

static void unlock(pthread_mutex_t *mutex) {
    SIM_REQUIRE(*(bool *)mutex, "%s releases a lock that it does not hold", sim.running->name);
    *(bool *)mutex = false;
    locks_held--;
}

FAKE(pthread_mutex_unlock);
int fake_pthread_mutex_unlock(pthread_mutex_t *mutex) {
    unlock(mutex);
    if (scenario.preempts && current && locks_held == 0 && sim_one_in(8))
        sim_sleep(sim_between(0, 2));
    return 0;
}

FAKE(pthread_cond_broadcast);
int fake_pthread_cond_broadcast(pthread_cond_t *condition) {
    sim_thread_notify(sim.running, condition);
    return 0;
}

FAKE(gw_monitor_wait);
bool fake_gw_monitor_wait(gw_monitor *monitor, int64_t deadline_ms) {
    int64_t until_ms =
        deadline_ms == GW_NEVER ? GW_NEVER : sim.now_ms + (deadline_ms - gw_now_ms());
    unlock(&monitor->mutex);
    sim_thread_wait(&monitor->changed, until_ms);
    fake_pthread_mutex_lock(&monitor->mutex);
    return sim.now_ms < until_ms;
}
