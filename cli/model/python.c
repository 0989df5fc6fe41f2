#include "cli/model/python.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define VARIABLE "GRADWIRE_PYTHON"

/* Python would import from the current directory first, which may be a downloaded model's. */
#define SCRIPT                                                                                     \
    "import sys; sys.path[:] = filter(None, sys.path); "                                           \
    "from gradwire._requests import main; main()"

static const char *interpreter(void) {
    const char *path = getenv(VARIABLE);
    return path ? path : "";
}

bool gw_python_is_available(void) {
    return interpreter()[0] != '\0';
}

static void become_python(const char *path, pid_t parent, int channel) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        dup2(channel, STDIN_FILENO) >= 0 && dup2(channel, STDOUT_FILENO) >= 0)
        execlp(path, path, "-c", SCRIPT, NULL);
    _exit(127);
}

static gw_status start(gw_python *python, gw_error *error) {
    const char *path = interpreter();
    int ends[2] = {-1, -1};
    pid_t parent = getpid(), pid = -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 &&
        (python->answers = fdopen(ends[0], "r")))
        pid = fork();
    if (pid == 0)
        become_python(path, parent, ends[1]);
    int cause = errno;
    close(ends[1]);
    if (!python->answers)
        close(ends[0]);
    if (pid < 0)
        return gw_fail(error, GW_EXHAUSTED, "could not start Python: %s", strerror(cause));
    python->pid = pid;
    return GW_OK;
}

/* NULL if the process has ended, or is not ours. */
static json_t *converse(gw_python *python, const json_t *request) {
    int channel = fileno(python->answers);
    char *line = NULL;
    json_t *answer = NULL;
    if (json_dumpfd(request, channel, JSON_COMPACT) == 0 && write(channel, "\n", 1) == 1 &&
        getline(&line, &(size_t){0}, python->answers) > 0)
        answer = json_loads(line, JSON_ALLOW_NUL, NULL);
    free(line);
    return answer;
}

gw_status gw_python_call(gw_python *python, json_t *request, json_t **result, gw_error *error) {
    gw_status status = !request          ? gw_fail(error, GW_INVALID, "it is not valid UTF-8")
                       : python->answers ? GW_OK
                                         : start(python, error);
    json_t *answer = status == GW_OK ? converse(python, request) : NULL;
    const char *words = json_string_value(json_object_get(answer, "error"));
    *result = json_incref(json_object_get(answer, "result"));
    if (words)
        status = gw_fail(error,
                         json_is_true(json_object_get(answer, "is_input")) ? GW_INVALID : GW_FAILED,
                         "%s", words);
    else if (status == GW_OK && !*result)
        status = gw_fail(error, GW_FAILED,
                         "%.200s gave no answer: " VARIABLE " must name a Python that has this "
                         "version of the gradwire package",
                         interpreter());
    json_decref(request);
    json_decref(answer);
    return status;
}

void gw_python_stop(gw_python *python) {
    if (python->pid > 0) {
        kill(python->pid, SIGKILL);
        waitpid(python->pid, NULL, 0);
    }
    if (python->answers)
        fclose(python->answers);
    *python = (gw_python){0};
}
