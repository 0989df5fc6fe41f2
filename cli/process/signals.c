#include "cli/process/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/base/clock.h"
#include "common/base/numbers.h"

/* One stop request can arrive twice: `timeout` signals its child, and then the whole group. */
#define ECHO_MS 20

static const int caught[] = {SIGINT, SIGTERM, SIGHUP, SIGCHLD};
static int wake_descriptor = -1;
static atomic_int stop_requests;
static atomic_llong first_request_ms;

void gw_signals_wake(void) {
    eventfd_write(wake_descriptor, 1);
}

/* A terminal that closes may send SIGHUP several times, which is not a second request to stop. */
static void note(int number) {
    int callers_errno = errno;
    if (number != SIGCHLD && stop_requests == 0) {
        first_request_ms = gw_now_ms();
        stop_requests = 1;
    } else if (number != SIGCHLD && number != SIGHUP && gw_now_ms() - first_request_ms > ECHO_MS) {
        stop_requests = 2;
    }
    gw_signals_wake();
    errno = callers_errno;
}

gw_status gw_signals_catch(int *descriptor, gw_error *error) {
    *descriptor = wake_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_descriptor < 0)
        return gw_fail(error, GW_EXHAUSTED, "could not wait for signals: %s", strerror(errno));
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART | SA_NOCLDSTOP}, earlier;
    sigemptyset(&action.sa_mask);
    for (size_t i = 0; i < GW_COUNT(caught); i++)
        sigaddset(&action.sa_mask, caught[i]);
    for (size_t i = 0; i < GW_COUNT(caught); i++) {
        sigaction(caught[i], NULL, &earlier);
        if (caught[i] != SIGHUP || earlier.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(caught[i], &action, NULL);
    }
    pthread_sigmask(SIG_UNBLOCK, &action.sa_mask, NULL);
    return GW_OK;
}

int gw_signals_take(void) {
    eventfd_read(wake_descriptor, &(eventfd_t){0});
    return stop_requests;
}

void gw_signals_forget(void) {
    for (size_t i = 0; i < GW_COUNT(caught); i++) {
        struct sigaction earlier;
        sigaction(caught[i], NULL, &earlier);
        if (earlier.sa_handler != SIG_IGN)
            signal(caught[i], SIG_DFL);
    }
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
