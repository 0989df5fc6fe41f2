#include "cli/process/child.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/process/signals.h"
#include "common/base/files.h"
#include "common/base/text.h"

#define SELF "/proc/self/exe"

/* Between fork and exec, so only calls that are safe in a signal handler. */
static void become_child(pid_t parent, char **arguments, int output, int log) {
    setpgid(0, 0); /* Ctrl-C is for the parent to handle */
    gw_signals_forget();
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent ||
        dup2(output, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0)
        _exit(127);
#ifdef SYS_close_range /* gRPC, on another thread, may have a socket that it is yet to mark */
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
#endif
    execv(arguments[0], arguments); /* by its path, which gives the process its name */
    execv(SELF, arguments);         /* the program has been replaced or removed since */
    _exit(127);
}

static pid_t spawn(char **arguments, int output, int log) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers); /* or our handler could take the child's signal */
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become_child(parent, arguments, output, log);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return pid;
}

gw_status gw_child_start(gw_child *child, const char *const *arguments, const char *log_path,
                         gw_error *error) {
    gw_path program = {""};
    char *all[GW_CHILD_ARGUMENT_LIMIT] = {program.text};
    for (size_t i = 0; arguments[i]; i++) {
        GW_ASSERT(i + 2 < GW_CHILD_ARGUMENT_LIMIT);
        all[i + 1] = (char *)arguments[i];
    }
    if (readlink(SELF, program.text, sizeof program.text - 1) < 0)
        return gw_fail_on_path(error, "read", SELF);
    int ends[2] = {-1, -1}, log = open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0)
        return gw_fail_on_path(error, "open", log_path);
    bool has_pipe = pipe2(ends, O_CLOEXEC) == 0 && fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0;
    pid_t pid = has_pipe ? spawn(all, ends[1], log) : -1;
    int cause = errno;
    close(log);
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return gw_fail(error, GW_EXHAUSTED, "could not start a %s: %s", all[1], strerror(cause));
    }
    *child = (gw_child){pid, .output = ends[0]};
    return GW_OK;
}

static void take_line(gw_child *child) {
    json_t *said = json_loadb(child->line, child->line_length, 0, NULL);
    const char *why = json_string_value(json_object_get(said, "error"));
    const char *where = json_string_value(json_object_get(said, "address"));
    const char *event = json_string_value(json_object_get(said, "event"));
    if (why)
        gw_error_set(&child->last_words, GW_FAILED, "%s", why);
    if (event && strcmp(event, "ready") == 0)
        child->is_ready =
            !where || gw_address_parse(where, &child->address, &child->last_words) == GW_OK;
    json_decref(said);
    child->line_length = 0;
}

static void close_output(gw_child *child) {
    if (child->output >= 0)
        close(child->output);
    child->output = -1;
}

void gw_child_read_output(gw_child *child) {
    char bytes[4096];
    ssize_t count = child->output >= 0 ? read(child->output, bytes, sizeof bytes) : -1;
    if (count == 0)
        close_output(child);
    for (ssize_t i = 0; i < count; i++) {
        if (bytes[i] == '\n')
            take_line(child);
        else if (child->line_length < sizeof child->line)
            child->line[child->line_length++] = bytes[i];
    }
}

bool gw_child_reap(gw_child *child, gw_error *how) {
    int ending;
    if (!child->pid || waitpid(child->pid, &ending, WNOHANG) != child->pid)
        return false;
    child->pid = 0;
    gw_child_read_output(child);
    close_output(child);
    if (WIFSIGNALED(ending))
        gw_error_set(how, GW_UNREACHABLE, "it was killed by signal %d", WTERMSIG(ending));
    else if (child->last_words.status != GW_OK)
        gw_error_set(how, WEXITSTATUS(ending) == 2 ? GW_INVALID : GW_FAILED, "%s",
                     child->last_words.message);
    else
        gw_error_set(how, GW_FAILED, "it exited with code %d", WEXITSTATUS(ending));
    return true;
}

void gw_child_signal(const gw_child *child, int number) {
    if (child->pid)
        kill(child->pid, number);
}

void gw_child_kill(gw_child *child) {
    if (!child->pid)
        return;
    kill(child->pid, SIGKILL);
    while (waitpid(child->pid, NULL, 0) < 0 && errno == EINTR) {
    }
    child->pid = 0;
    close_output(child);
}
