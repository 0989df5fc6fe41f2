#include "cli/children.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

enum {
    READY_MS = 120000, /* a GPU's driver can be that slow to start */
    STOP_MS = 3000,
    ARGUMENT_LIMIT = 24
};

typedef struct child {
    pid_t pid;
    int output; /* its stdout, which closes when it ends */
    bool ready;
    char name[GW_NAME_BYTES];
} child;

/* Global, since a signal handler reads them. */
static child children[GW_CHILD_LIMIT];
static volatile sig_atomic_t child_count, interrupted;

static void kill_all(int number) {
    interrupted = true;
    for (sig_atomic_t i = 0; i < child_count; i++)
        kill(children[i].pid, SIGKILL);
}

void gw_children_catch_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < GW_COUNT(numbers); i++) {
        struct sigaction action = {.sa_handler = kill_all}, earlier;
        sigaction(numbers[i], NULL, &earlier);
        if (numbers[i] != SIGHUP || earlier.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(numbers[i], &action, NULL);
    }
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, a child's id could be reused before we wait */
}

bool gw_children_were_interrupted(void) {
    return interrupted;
}

/* Between fork and exec, so only calls that are safe in a signal handler. */
static void become_child(pid_t parent, const char *program, char **arguments, int output, int log) {
    child_count = 0;
    setpgid(0, 0); /* Ctrl-C is for the parent to handle */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        dup2(output, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0)
        execv(program, arguments);
    _exit(127);
}

gw_status gw_children_start(const char *name, const char *const *arguments, const char *log_path,
                            gw_error *error) {
    gw_path program = {""};
    char *all[ARGUMENT_LIMIT] = {program.text};
    for (size_t i = 0; arguments[i]; i++) {
        GW_ASSERT(i + 2 < ARGUMENT_LIMIT);
        all[i + 1] = (char *)arguments[i];
    }
    GW_ASSERT(child_count < GW_CHILD_LIMIT);
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) < 0)
        return gw_fail_on_path(error, "read", "/proc/self/exe");
    int ends[2] = {-1, -1}, log = open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0)
        return gw_fail_on_path(error, "open", log_path);
    pid_t parent = getpid(), pid = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid == 0)
        become_child(parent, program.text, all, ends[1], log);
    int cause = errno;
    close(log);
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return gw_fail(error, GW_EXHAUSTED, "could not start %s: %s", name, strerror(cause));
    }
    children[child_count] = (child){pid, .output = ends[0]};
    gw_format(children[child_count].name, GW_NAME_BYTES, "%s", name);
    child_count++;
    return GW_OK;
}

/* Returns false at the end of the output, and at the deadline. */
static bool read_byte(const child *from, int64_t deadline_ms, char *byte) {
    struct pollfd wanted = {.fd = from->output, .events = POLLIN};
    int found;
    do
        found = poll(&wanted, 1, (int)GW_MAX(deadline_ms - gw_now_ms(), 0));
    while (found < 0 && errno == EINTR);
    return found > 0 && read(from->output, byte, 1) == 1;
}

/* Its exit code, once its output has ended, tells bad input from other faults. */
static gw_status fail_with(const child *failed, const char *why, gw_error *error) {
    siginfo_t ending = {0};
    char rest;
    int64_t deadline_ms = gw_now_ms() + STOP_MS;
    while (read_byte(failed, deadline_ms, &rest)) {
    }
    if (gw_now_ms() < deadline_ms)
        waitid(P_PID, (id_t)failed->pid, &ending, WEXITED | WNOWAIT);
    gw_status status =
        ending.si_code == CLD_EXITED && ending.si_status == 2 ? GW_INVALID : GW_FAILED;
    return gw_fail(error, status, "%s did not start: %s", failed->name, why);
}

static gw_status await_child(child *started, int64_t deadline_ms, gw_address *address,
                             gw_error *error) {
    char line[2048];
    size_t length = 0;
    while (length < sizeof line && read_byte(started, deadline_ms, &line[length]) &&
           line[length] != '\n')
        length++;
    json_t *said = json_loadb(line, length, 0, NULL);
    const char *why = json_string_value(json_object_get(said, "error"));
    const char *where = json_string_value(json_object_get(said, "address"));
    started->ready = json_object_get(said, "event") != NULL;
    gw_status status = !started->ready
                           ? fail_with(started, why ? why : "it died or hung without a word", error)
                       : where ? gw_address_parse(where, address, error)
                               : GW_OK;
    json_decref(said);
    return status;
}

gw_status gw_children_await(gw_address *address, gw_error *error) {
    int64_t deadline_ms = gw_now_ms() + READY_MS;
    for (sig_atomic_t i = 0; i < child_count; i++) {
        if (interrupted)
            return gw_fail(error, GW_FAILED, "interrupted");
        if (!children[i].ready)
            GW_TRY(await_child(&children[i], deadline_ms, address, error));
    }
    return GW_OK;
}

gw_status gw_children_check(gw_error *error) {
    siginfo_t ending = {0};
    waitid(P_ALL, 0, &ending, WEXITED | WNOHANG | WNOWAIT);
    for (sig_atomic_t i = 0; i < child_count; i++)
        if (children[i].pid == ending.si_pid)
            return gw_fail(error, GW_FAILED, "lost %s: it %s %d", children[i].name,
                           ending.si_code == CLD_EXITED ? "exited with code"
                                                        : "was killed by signal",
                           ending.si_status);
    return GW_OK;
}

static void stop_from(sig_atomic_t first) {
    int64_t deadline_ms = gw_now_ms() + STOP_MS;
    for (sig_atomic_t i = first; i < child_count; i++)
        kill(children[i].pid, SIGTERM);
    while (child_count > first) {
        child *last = &children[child_count - 1];
        for (char ignored; read_byte(last, deadline_ms, &ignored);) {
        }
        kill(last->pid, SIGKILL);
        child_count--; /* before its id is free for another process */
        while (waitpid(last->pid, NULL, 0) < 0 && errno == EINTR) {
        }
        close(last->output);
    }
}

/* The first child is the coordinator, to which the others say goodbye. */
void gw_children_stop(void) {
    stop_from(1);
    stop_from(0);
}
