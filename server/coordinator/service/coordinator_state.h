/* The inside of the service. coordinator.c starts it, methods.c says what each method does, and
 * calls.c keeps the open calls and carries effects out. */
#pragma once

#include "common/rpc/listener.h"
#include "server/coordinator/core/cluster.h"
#include "server/coordinator/core/tracker.h"
#include "server/coordinator/service/coordinator.h"
#include "server/coordinator/service/relay.h"
#include "server/coordinator/storage/artifact_store.h"
#include "server/coordinator/storage/job_logs.h"
#include "server/coordinator/storage/output_writer.h"
#include "server/coordinator/storage/store.h"

typedef struct gw_caller gw_caller;

/* Each sort of call has a limit of its own, so that none can crowd out another. */
typedef enum gw_call_sort {
    GW_CALL_REQUEST, /* a client's, with one small message */
    GW_CALL_WATCH,   /* likewise, but it may stay for as long as a job runs */
    GW_CALL_SESSION,
    GW_CALL_TRANSFER,
    GW_CALL_SORTS
} gw_call_sort;

/* What to do with a method's messages. */
typedef struct gw_purpose {
    const ProtobufCMessageDescriptor *type;
    void (*handle)(gw_caller *from, const void *message);
    gw_call_sort sort;
} gw_purpose;

/* An open call: a node's session, or a client's request. */
struct gw_caller {
    gw_coordinator *coordinator;
    const gw_purpose *purpose;
    gw_peer peer;
    gw_stream *stream;
    gw_stream *probe; /* dials a server back */
    bool has_spoken;
    char host[GW_HOST_BYTES];
    char watching[GW_NAME_BYTES];
    uint64_t awaited_step;          /* if it watches only for that checkpoint */
    bool awaits_pause, follows_log; /* or only for these */
    gw_peer draining;               /* the node that it waits for, and its name */
    char drained_name[GW_NAME_BYTES];
};

struct gw_coordinator {
    gw_coordinator_options options;
    gw_loop *loop;
    gw_listener *listener;
    gw_store *store;
    gw_job_logs logs;
    gw_path jobs_directory;
    gw_artifact_store *artifacts;
    gw_output_writer *writer;
    gw_cluster *cluster;
    gw_tracker *tracker;
    gw_relay relay;
    gw_effects effects;
    gw_caller **callers; /* by rising peer */
    size_t caller_count, caller_capacity;
    size_t speakers[GW_CALL_SORTS]; /* the callers that have spoken */
    gw_peer last_peer;
    gw_timer tick;
    int64_t clock_read_ms, running_ms;
};

extern const gw_method gw_coordinator_methods[];

gw_moment gw_coordinator_now(gw_coordinator *coordinator);

/* Returns false if the coordinator cannot go on. */
bool gw_coordinator_carry_out(gw_coordinator *coordinator);

void gw_caller_accept(gw_coordinator *coordinator, gw_stream *stream, const gw_purpose *purpose);
void gw_caller_hang_up(gw_caller *caller, const gw_error *why);

/* Tells a caller that is watching this job, and hangs up if that was all that it wanted. */
void gw_caller_inform(gw_caller *watcher, const Gw__JobStatus *status);

/* Sends the status, or else the error, and hangs up. */
void gw_caller_answer(gw_caller *to, const Gw__JobStatus *status, const gw_error *error);
