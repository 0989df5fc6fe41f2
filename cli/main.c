#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/process/keeper.h"
#include "common/base/log.h"

const gw_command *const gw_commands[] = {
    &gw_run_command,
    &gw_up_command,
    &gw_train_command,
    &gw_coordinator_command,
    &gw_server_command,
    &gw_worker_command,
    &gw_submit_command,
    &gw_jobs_command,
    &gw_nodes_command,
    &gw_status_command,
    &gw_watch_command,
    &gw_logs_command,
    &gw_wait_command,
    &gw_fetch_command,
    &gw_pause_command,
    &gw_resume_command,
    &gw_checkpoint_command,
    &gw_cancel_command,
    &gw_delete_command,
    &gw_drain_command,
    &gw_distribute_command,
    &gw_receive_command,
    &gw_eval_command,
    &gw_sample_command,
    &gw_bench_reduce_command,
    &gw_certs_command,
    &gw_token_create_command,
    &gw_token_list_command,
    &gw_token_revoke_command,
    &gw_completion_command,
    NULL,
};

static void print_overview(FILE *out) {
    fputs("Usage: gradwire COMMAND [options]\n\n"
          "Trains one model on many machines joined by ordinary Ethernet.\n\n",
          out);
    for (size_t i = 0; gw_commands[i]; i++)
        fprintf(out, "  %-14s %s\n", gw_commands[i]->name, gw_commands[i]->summary);
    fputs("\n`gradwire COMMAND --help` lists a command's options.\n"
          "Exit codes: 0 done, 1 the job failed, 2 bad usage or input, 3 a peer was not reached.\n",
          out);
}

/* Our command for a name that other programs use. */
static const char *synonym(const char *word) {
    static const char *const pairs[][2] = {{"ls", "jobs"},     {"list", "jobs"},   {"ps", "jobs"},
                                           {"stop", "cancel"}, {"kill", "cancel"}, {"rm", "delete"},
                                           {"top", "watch"}};
    for (size_t i = 0; i < GW_COUNT(pairs); i++)
        if (strcmp(word, pairs[i][0]) == 0)
            return pairs[i][1];
    return NULL;
}

/* A command's name has one word or two. */
gw_status gw_command_find(gw_invocation *invocation, gw_error *error) {
    char **words = invocation->arguments, two_words[64];
    gw_format(two_words, sizeof two_words, "%s %s", words[0],
              invocation->count > 1 ? words[1] : "");
    gw_suggestion suggestion = {words[0], .best = synonym(words[0])};
    bool is_group = false;
    for (size_t i = 0; gw_commands[i]; i++) {
        const char *name = gw_commands[i]->name;
        size_t first_length = strcspn(name, " ");
        int length = name[first_length] ? 2 : 1;
        bool begins = length == 2 && strncmp(name, two_words, first_length + 1) == 0;
        if (begins && strcmp(two_words + first_length, " --help") == 0)
            length = 1;
        if ((begins && length == 1) || strcmp(name, length == 2 ? two_words : words[0]) == 0) {
            *invocation = (gw_invocation){gw_commands[i], invocation->count - length,
                                          .arguments = words + length};
            return GW_OK;
        }
        if (begins && !is_group) /* the first of a group stands for it */
            suggestion = (gw_suggestion){words[0], .best = name};
        is_group |= begins;
        gw_suggestion_consider(&suggestion, name);
    }
    if (suggestion.best)
        return gw_fail(error, GW_INVALID, "unknown command '%s'; did you mean '%s'?", words[0],
                       suggestion.best);
    return gw_fail(error, GW_INVALID, "unknown command '%s'; `gradwire --help` lists them",
                   words[0]);
}

/* The library leaves these settings to its host program, which is this one. */
static void configure_process(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);            /* a write then fails with an error */
    setenv("GRPC_VERBOSITY", "NONE", 0); /* gRPC's faults are reported in our own words */
    struct rlimit files; /* each peer takes one, and the usual soft limit is 1,024 */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* gRPC allocates for every chunk. Giving that back to the kernel each time costs a third of the
     * exchange's speed in page faults. */
    mallopt(M_MMAP_THRESHOLD, (int)(32 * GW_MIB));
    mallopt(M_TRIM_THRESHOLD, (int)(256 * GW_MIB));
}

static int exit_code(gw_status status) {
    return status == GW_OK ? 0 : status == GW_INVALID ? 2 : status == GW_UNREACHABLE ? 3 : 1;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[0], GW_KEEPER_NAME) == 0)
        return gw_keeper_run((pid_t)strtol(argv[1], NULL, 10));
    if (argc < 2 || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") ||
        !strcmp(argv[1], "help")) {
        print_overview(argc < 2 ? stderr : stdout);
        return argc < 2 ? exit_code(GW_INVALID) : 0;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts("gradwire " GW_VERSION);
        return 0;
    }
    configure_process();
    gw_error error;
    gw_invocation invocation = {.count = argc - 1, .arguments = argv + 1};
    gw_flags_choose_log_format(&invocation);
    gw_status status = gw_command_find(&invocation, &error);
    if (status == GW_OK) {
        gw_log_configure(invocation.command->name, GW_LOG_INFO);
        status = invocation.command->run(&invocation, &error);
        gw_credentials_release(invocation.node.security.tls);
    }
    if (status == GW_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = gw_fail(&error, GW_FAILED, "could not write the result to stdout");
    if (status == GW_OK || invocation.is_done)
        return 0;
    gw_log_fatal(error.message);
    if (invocation.json && !invocation.is_reported)
        gw_print_json(json_pack("{s:s}", "error", error.message));
    return exit_code(status);
}
