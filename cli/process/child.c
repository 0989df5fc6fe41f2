#include "cli/process/child.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/process/keeper.h"
#include "cli/process/signals.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define SELF "/proc/self/exe"
#define ONLY_AT_EXEC 4 /* CLOSE_RANGE_CLOEXEC, which older headers lack */

typedef struct launch {
    char *const *arguments;
    char *const *environment; /* NULL for a copy of this program, which has the same */
    int output, errors;
    int input, report; /* a command's; the latter gets errno if it cannot be run */
} launch;

/* These three run between fork and exec, so they make only calls that are safe in a handler. */
static void become_command(pid_t keeper, const launch *given) {
    gw_signals_forget();
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == keeper)
        execvpe(given->arguments[0], given->arguments, given->environment);
}

/* Every signal stays blocked, as the keeper expects. */
static void become_keeper(const launch *given) {
    dup2(given->input, STDIN_FILENO);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t keeper = getpid(), command = fork();
    if (command == 0)
        become_command(keeper, given);
    if (command <= 0)
        _exit(write(given->report, &errno, sizeof errno) < 0 ? 126 : 127);
    char digits[16] = "", *first = digits + sizeof digits - 1;
    for (; command > 0; command /= 10)
        *--first = (char)('0' + command % 10);
    execv(SELF, (char *[]){GW_KEEPER_NAME, first, NULL});
    _exit(127);
}

static void become_child(pid_t parent, const launch *given) {
    setpgid(0, 0); /* Ctrl-C is for the parent to handle */
    if (prctl(PR_SET_PDEATHSIG, given->environment ? GW_KEEPER_KILL : SIGKILL) != 0 ||
        getppid() != parent || dup2(given->output, STDOUT_FILENO) < 0 ||
        dup2(given->errors, STDERR_FILENO) < 0)
        _exit(127);
#ifdef SYS_close_range /* gRPC, on another thread, may have a socket that it is yet to mark */
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, given->environment ? ONLY_AT_EXEC : 0);
#endif
    if (given->environment)
        become_keeper(given);
    gw_signals_forget();
    /* By its path, which gives the process its name. */
    execv(given->arguments[0], given->arguments);
    execv(SELF, given->arguments); /* the program has been replaced or removed since */
    _exit(127);
}

static pid_t spawn(const launch *given) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers); /* or our handler could take the child's signal */
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become_child(parent, given);
    if (pid > 0)
        setpgid(pid, pid); /* so that its group can be signalled at once */
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return pid;
}

static bool open_pipe(int ends[2]) {
    return pipe2(ends, O_CLOEXEC) == 0 && fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0;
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
    pid_t pid = open_pipe(ends) ? spawn(&(launch){all, NULL, ends[1], log}) : -1;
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

gw_status gw_child_start_command(gw_child *child, char *const *command, char *const *environment,
                                 int outputs[2], gw_error *error) {
    int output[2] = {-1, -1}, errors[2] = {-1, -1}, report[2] = {-1, -1};
    int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
    bool is_open =
        input >= 0 && open_pipe(output) && open_pipe(errors) && pipe2(report, O_CLOEXEC) == 0;
    pid_t pid = is_open
                    ? spawn(&(launch){command, environment, output[1], errors[1], input, report[1]})
                    : -1;
    int cause = errno;
    const int theirs[] = {input, output[1], errors[1], report[1]};
    for (size_t i = 0; i < GW_COUNT(theirs); i++)
        close(theirs[i]);
    bool is_running = pid > 0 && read(report[0], &cause, sizeof cause) == 0;
    close(report[0]);
    *child = (gw_child){GW_MAX(pid, 0), .output = -1, .is_command = true, .is_ready = is_running};
    if (!is_running) {
        gw_child_kill(child);
        close(output[0]);
        close(errors[0]);
        return gw_fail(error, pid > 0 ? GW_INVALID : GW_EXHAUSTED, "could not run %s: %s",
                       command[0], strerror(cause));
    }
    outputs[0] = output[0];
    outputs[1] = errors[0];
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
    child->exit_code = gw_exit_code(ending);
    gw_child_read_output(child);
    close_output(child);
    if (child->exit_code > GW_EXIT_SIGNAL && child->exit_code < GW_EXIT_SIGNAL + NSIG)
        gw_error_set(how, GW_UNREACHABLE, "it was killed by signal %d",
                     child->exit_code - GW_EXIT_SIGNAL);
    else if (child->last_words.status != GW_OK)
        gw_error_set(how, WEXITSTATUS(ending) == 2 ? GW_INVALID : GW_FAILED, "%s",
                     child->last_words.message);
    else
        gw_error_set(how, GW_FAILED, "it exited with code %d", WEXITSTATUS(ending));
    return true;
}

void gw_child_signal(const gw_child *child, int number) {
    if (child->pid && child->is_command) {
        kill(child->pid, number == SIGKILL ? GW_KEEPER_KILL : GW_KEEPER_STOP);
        kill(-child->pid, SIGCONT);
    } else if (child->pid) {
        kill(child->pid, number);
        kill(child->pid, SIGCONT);
    }
}

void gw_child_kill(gw_child *child) {
    if (!child->pid)
        return;
    gw_child_signal(child, SIGKILL);
    while (waitpid(child->pid, NULL, 0) < 0 && errno == EINTR) {
    }
    child->pid = 0;
    close_output(child);
}
