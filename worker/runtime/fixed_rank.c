/* Opens and closes the exchange of a fixed rank, which has a session of its own. */
#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "worker/runtime/connection_options.h"
#include "worker/runtime/membership.h"

enum {
    DEFAULT_TIMEOUT_MS = 30000,
    THREAD_LIMIT = 256,
    LEAVING_MS = 2000 /* for the coordinator to take note; enough to connect anew */
};

/* The size of the options in the first release. */
#define FIRST_OPTIONS_BYTES (offsetof(gw_exchange_options, insecure) + sizeof(bool))

typedef struct leaving {
    gw_membership *membership;
    const char *failure; /* NULL unless the program has failed */
    bool is_said;
} leaving;

static void begin_leaving(void *context) {
    leaving *request = context;
    gw_membership *membership = request->membership;
    gw_error *reason = &membership->leaving_reason;
    if (!membership->state.job_id || membership->is_released)
        return;
    if (request->failure)
        gw_error_set(reason, GW_FAILED, "it left after step %" PRIu64 ": %s",
                     membership->state.step, request->failure);
    else if (membership->exchange.plan.participant.stage != GW_STAGE_BETWEEN_STEPS)
        gw_error_set(reason, GW_FAILED, "it left in the middle of a step");
    else
        *reason = membership->exchange.verdict; /* a fault of its own, as of its device */
    request->is_said = true;
    gw_membership_say_leaving(membership);
}

static void close_session(void *context) {
    gw_session *session = ((gw_membership *)context)->session;
    gw_membership_disconnect(context);
    gw_session_close(session);
}

/* The job's result needs word from every rank, and this process's next job must not overtake that
 * word. The program is not asked whether to stop, since that may be why it leaves. */
static void leave(gw_exchange *exchange, const char *failure) {
    if (!exchange)
        return;
    gw_membership *membership = exchange->owner.context;
    gw_caller caller = exchange->caller;
    leaving request = {membership, failure};
    gw_loop_call(exchange->loop, begin_leaving, &request);
    int64_t deadline_ms = gw_now_ms() + LEAVING_MS;
    gw_monitor_enter(&exchange->monitor);
    while (request.is_said && !membership->is_released &&
           gw_monitor_wait(&exchange->monitor, deadline_ms)) {
    }
    gw_monitor_leave(&exchange->monitor);
    gw_loop_call(exchange->loop, close_session, membership);
    if (gw_membership_destroy(membership)) {
        gw_loop_release_shared();
        gw_caller_close(&caller);
    }
}

void gw_exchange_close(gw_exchange *exchange) {
    leave(exchange, NULL);
}

void gw_exchange_abort(gw_exchange *exchange, const char *reason) {
    leave(exchange, reason ? reason : "its program failed");
}

static gw_status describe_rank(const gw_exchange_options *options, const gw_tensor *manifest,
                               size_t count, Gw__Join **out, gw_error *error) {
    gw_codec codec;
    GW_TRY(gw_codec_from_name(options->codec ? options->codec : "none", &codec, error));
    Gw__FixedRank rank = GW__FIXED_RANK__INIT;
    rank.job_name = options->job ? (char *)options->job : "";
    rank.rank = options->rank;
    rank.world = options->world;
    rank.codec = (Gw__Codec)codec;
    rank.seed = options->seed;
    rank.ratio = options->ratio;
    rank.bucket_bytes = options->bucket_bytes;
    rank.in_flight = options->in_flight;
    rank.timeout_ms = options->timeout_ms;
    GW_TRY(gw_rank_check(&rank, error));
    Gw__Join join = GW__JOIN__INIT;
    join.job_case = GW__JOIN__JOB_FIXED;
    join.fixed = &rank;
    return gw_join_complete(join, manifest, count, out, error);
}

typedef struct opening {
    gw_node_options node;
    gw_membership *membership;
    gw_error *error;
    gw_status status;
} opening;

static gw_status create(const gw_exchange_options *options, const gw_tensor *manifest,
                        const Gw__Join *join, opening *request, gw_error *error) {
    gw_caller caller = {.should_stop = options->should_stop, options->context, options->threads};
    gw_loop *loop = NULL;
    if (options->threads > THREAD_LIMIT)
        return gw_fail(error, GW_INVALID, "the option `threads` is over %d", THREAD_LIMIT);
    request->node.return_timeout_ms =
        options->timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS;
    GW_TRY(gw_connection_options_apply((gw_connection_options){options->coordinator, options->tls,
                                                               options->insecure,
                                                               options->connect_timeout_ms},
                                       &request->node, error));
    GW_TRY(gw_caller_open(&caller, options->device, manifest, join->n_manifest, error));
    if (gw_loop_hold_shared(&loop, error) == GW_OK) {
        if (gw_membership_create(join, loop, caller, request->node.security, &request->membership,
                                 error) == GW_OK)
            return GW_OK;
        gw_loop_release_shared();
    }
    gw_caller_close(&caller);
    return gw_error_status(error);
}

static void open_session(void *context) {
    opening *request = context;
    gw_membership *membership = request->membership;
    gw_session *session;
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_LIBRARY;
    request->status = gw_session_open(membership->exchange.loop, &request->node, &registration,
                                      (gw_node_events){NULL, gw_membership_release, membership},
                                      &session, request->error);
    if (request->status == GW_OK)
        gw_membership_connect(membership, session);
}

/* The coordinator bounds this wait, and the lease bounds the coordinator. */
static gw_status await_first_plan(opening *request, gw_error *error) {
    gw_exchange *exchange = &request->membership->exchange;
    gw_loop_call(exchange->loop, open_session, request);
    GW_TRY(request->status);
    gw_monitor_enter(&exchange->monitor);
    while (!exchange->is_open && exchange->verdict.status == GW_OK)
        gw_exchange_wait(exchange, GW_NEVER);
    gw_status status = exchange->is_open ? GW_OK : (*error = exchange->verdict).status;
    gw_monitor_leave(&exchange->monitor);
    return status;
}

gw_status gw_exchange_open(const gw_exchange_options *given, const gw_tensor *manifest,
                           size_t tensor_count, gw_exchange **exchange, gw_error *error) {
    *exchange = NULL;
    if (given->size < FIRST_OPTIONS_BYTES || given->size > sizeof *given)
        return gw_fail(error, GW_INVALID,
                       "the options must begin as GW_EXCHANGE_OPTIONS_INIT, from a header no later "
                       "than this library");
    gw_exchange_options options = {0}; /* a program from an earlier header lacks the later fields */
    memcpy(&options, given, given->size);
    Gw__Join *join;
    GW_TRY(describe_rank(&options, manifest, tensor_count, &join, error));
    opening request = {.error = error};
    gw_status status = create(&options, manifest, join, &request, error);
    gw_wire_free(join);
    gw_credentials_release(request.node.security.tls); /* the membership holds them by now */
    GW_TRY(status);
    status = await_first_plan(&request, error);
    if (status == GW_OK)
        *exchange = &request.membership->exchange;
    else
        leave(&request.membership->exchange, NULL);
    return status;
}
