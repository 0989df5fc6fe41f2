#include "cli/process/keeper.h"

#include <dirent.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"

enum {
    GENERATION_LIMIT = 64, /* of descendants */
    BROADCAST_MS = 250     /* in which a scheduler signals all the processes of a job */
};

typedef struct keeper {
    pid_t command; /* 0 once it has ended */
    int exit_code;
    bool is_stopping;
    int64_t terminated_ms; /* when it last had a SIGTERM itself; or 0 */
} keeper;

int gw_exit_code(int wait_status) {
    return WIFSIGNALED(wait_status) ? GW_EXIT_SIGNAL + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

static bool has_child(idtype_t kind, pid_t id) {
    return waitid(kind, (id_t)id, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* Only a child can be waited for, so that needs no look at a process's parent. Each child's own
 * children become this process's in turn. */
static void kill_descendants(void) {
    for (int generation = 0; generation < GENERATION_LIMIT && has_child(P_ALL, 0); generation++) {
        DIR *processes = opendir("/proc");
        for (const struct dirent *found; processes && (found = readdir(processes));) {
            pid_t pid = (pid_t)strtol(found->d_name, NULL, 10);
            if (pid > 0 && has_child(P_PID, pid) && kill(pid, SIGKILL) == 0)
                waitpid(pid, NULL, 0);
        }
        if (processes)
            closedir(processes);
    }
}

/* Slurm and systemd send SIGTERM to every process, and so to the command too. A second would end
 * it before it has saved. */
static bool is_broadcast(keeper *self) {
    sigset_t terminate;
    sigemptyset(&terminate);
    sigaddset(&terminate, SIGTERM);
    if (sigtimedwait(&terminate, NULL, &(struct timespec){.tv_nsec = BROADCAST_MS * 1000000L}) > 0)
        self->terminated_ms = gw_now_ms();
    return self->terminated_ms && gw_now_ms() - self->terminated_ms < 20L * BROADCAST_MS;
}

/* Only the command is told, since a launcher passes the signal on. A shell dies of it instead, and
 * then the rest of its group is told. */
static void reap(keeper *self) {
    int ending;
    for (pid_t pid; (pid = waitpid(-1, &ending, WNOHANG)) > 0;) {
        if (pid != self->command)
            continue;
        self->command = 0;
        self->exit_code = gw_exit_code(ending);
        if (self->is_stopping)
            kill(0, SIGTERM);
    }
}

int gw_keeper_run(pid_t command) {
    keeper self = {command, GW_EXIT_SIGNAL + SIGKILL};
    sigset_t all;
    sigfillset(&all);
    prctl(PR_SET_NAME, GW_KEEPER_NAME);
    while (self.command ||
           ((self.is_stopping || self.terminated_ms) && has_child(P_PGID, getpid()))) {
        int number = sigwaitinfo(&all, NULL);
        if (number == GW_KEEPER_KILL)
            break;
        if (number == SIGTERM)
            self.terminated_ms = gw_now_ms();
        if (number == GW_KEEPER_STOP && self.command && !is_broadcast(&self))
            self.is_stopping = kill(self.command, SIGTERM) == 0;
        reap(&self);
    }
    kill_descendants();
    return self.exit_code;
}
