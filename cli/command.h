/* What a command of the program is, and how its arguments are read. */
#pragma once

#include "common/session/endpoint.h"

typedef enum gw_flag_kind {
    GW_FLAG_SWITCH, /* bool */
    GW_FLAG_TEXT,   /* const char * */
    GW_FLAG_TEXTS,  /* gw_texts: it may be repeated */
    GW_FLAG_COUNT,  /* uint64_t, like the next two */
    GW_FLAG_BYTES,
    GW_FLAG_DURATION, /* in milliseconds */
    GW_FLAG_NUMBER,   /* double */
    GW_FLAG_ADDRESS   /* gw_address */
} gw_flag_kind;

typedef struct gw_texts {
    const char *items[128];
    size_t count;
} gw_texts;

typedef struct gw_flag {
    const char *name;        /* "--listen", or "JOB" for an operand; NULL ends a table */
    const char *placeholder; /* for its value, in the help */
    gw_flag_kind kind;
    void *value; /* holds the default */
    const char *help;
    double least, most;
    bool required; /* an operand is always required */
} gw_flag;

/* Is called with a command's whole table of flags, which is valid only during the call. */
typedef struct gw_flag_inspector {
    void (*run)(void *context, const gw_flag *flags);
    void *context;
} gw_flag_inspector;

#define GW_METRICS_FLAG(address)                                                                   \
    {                                                                                              \
        "--metrics", "HOST:PORT", GW_FLAG_ADDRESS, &(address),                                     \
            "serve /metrics, /healthz and /readyz there, over plain HTTP"                          \
    }
#define GW_TRACE_FLAG(path)                                                                        \
    { "--trace", "FILE", GW_FLAG_TEXT, &(path), "write a timeline for Perfetto, of up to 256 MiB" }
#define GW_JOIN_FLAG(text)                                                                         \
    {                                                                                              \
        "--join", "TOKEN", GW_FLAG_TEXT, &(text),                                                  \
            "join the cluster of `gradwire up`, by a token or a file that has one (default: "      \
            "$GRADWIRE_JOIN)"                                                                      \
    }
#define GW_GRACE_MS 60000
#define GW_GRACE_FLAG(grace_ms)                                                                    \
    {                                                                                              \
        "--grace", "TIME", GW_FLAG_DURATION, &(grace_ms),                                          \
            "how long it may take to hand its work over after SIGTERM (default: 60s)", 0, 864e5    \
    }

typedef struct gw_invocation {
    const struct gw_command *command;
    int count;
    char **arguments; /* after the command's name */

    /* From the flags that commands share, and from the environment. */
    bool json;
    gw_node_options node;
    gw_endpoint endpoint;

    gw_flag_inspector inspector; /* if there is one, the command stops as it does for --help */
    bool is_offline;             /* one of its own flags says that it needs no coordinator */
    bool is_done;                /* only the help was asked for, and has been printed */
    bool is_reported;            /* the failure has been printed as a job's result */
} gw_invocation;

/* Which of the shared flags a command takes, beyond --json, --log-format and --help. */
typedef enum gw_command_kind {
    GW_COMMAND_LOCAL,
    GW_COMMAND_LISTENER, /* --insecure, --allow, --tls */
    GW_COMMAND_OPERATOR, /* and --coordinator */
    GW_COMMAND_RANK,     /* the same, with a node's certificate instead of an operator's */
    GW_COMMAND_PEER,     /* and --connect-timeout, --listen, --advertise */
    GW_COMMAND_NODE      /* and --name, --join */
} gw_command_kind;

struct gw_channel;

typedef struct gw_command {
    const char *name, *summary;
    gw_command_kind kind;
    gw_status (*run)(gw_invocation *invocation, gw_error *error);
    void (*more_help)(void); /* may be NULL */
    /* For gw_client_run. `*job` starts as NULL, and is freed afterwards. */
    gw_status (*run_on_job)(gw_invocation *invocation, struct gw_channel *channel, const char *name,
                            Gw__JobStatus **job, gw_error *error);
} gw_command;

extern const gw_command gw_train_command, gw_coordinator_command, gw_server_command,
    gw_worker_command, gw_submit_command, gw_status_command, gw_wait_command, gw_checkpoint_command,
    gw_drain_command, gw_fetch_command, gw_distribute_command, gw_receive_command, gw_eval_command,
    gw_sample_command, gw_bench_reduce_command, gw_certs_command, gw_jobs_command, gw_nodes_command,
    gw_watch_command, gw_logs_command, gw_pause_command, gw_resume_command, gw_cancel_command,
    gw_delete_command, gw_completion_command, gw_run_command, gw_up_command,
    gw_token_create_command, gw_token_list_command, gw_token_revoke_command;

/* Call this first, so that a fault in another argument is logged in that format too. */
void gw_flags_choose_log_format(const gw_invocation *invocation);

extern const gw_command *const gw_commands[]; /* ends with NULL */

/* Takes the command's name off the arguments, of which there is at least one. */
gw_status gw_command_find(gw_invocation *invocation, gw_error *error);

/* Fills in the flags' values. After --help it prints that, sets `is_done`, and fails, so that the
 * command goes no further. */
gw_status gw_flags_parse(gw_invocation *invocation, const gw_flag *flags, gw_error *error);
