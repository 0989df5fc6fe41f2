/* Joining a job, hearing from its coordinator, and leaving. */
#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/exchange/exchange_state.h"

enum {
    DEFAULT_TIMEOUT_MS = 30000,
    LEAVING_MS = 2000 /* for the coordinator to take note; enough to connect anew */
};

/* The size of the options in the first release. */
#define FIRST_OPTIONS_BYTES (offsetof(gw_exchange_options, insecure) + sizeof(bool))

static void accept_verdict(void *context, const gw_error *why) {
    gw_exchange *exchange = context;
    gw_links_cut(exchange->links);
    gw_monitor_enter(&exchange->monitor);
    if (exchange->verdict.status == GW_OK)
        exchange->verdict = *why;
    exchange->is_released = true;
    gw_tenure_cut_off(&exchange->tenure);
    gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
}

void gw_exchange_complain(gw_exchange *exchange, const gw_error *why) {
    if (!exchange->session ||
        !gw_session_send_failure(exchange->session, exchange->tenure.job_id, why))
        accept_verdict(exchange, why);
}

static void take_instruction(gw_exchange *exchange, const Gw__CoordinatorMessage *message) {
    gw_tenure *tenure = &exchange->tenure;
    gw_error error;
    gw_monitor_enter(&exchange->monitor);
    uint64_t before = tenure->step;
    gw_status status = exchange->verdict.status ? GW_OK : gw_tenure_told(tenure, message, &error);
    exchange->meter.totals.steps += tenure->step != before;
    exchange->waiting_for[0] = '\0';
    gw_monitor_leave(&exchange->monitor);
    gw_monitor_notify(&exchange->monitor);
    if (!tenure->is_plan_live)
        gw_links_pump(exchange);
    if (status != GW_OK)
        gw_exchange_complain(exchange, &error);
}

static void waiting_arrived(gw_exchange *exchange, const Gw__Waiting *waiting) {
    if (exchange->owns_session)
        gw_log(GW_LOG_WARN, "job=%s waiting for %s", exchange->join->fixed->job_name,
               waiting->reason);
    gw_monitor_enter(&exchange->monitor);
    gw_format(exchange->waiting_for, sizeof exchange->waiting_for, "%s", waiting->reason);
    gw_monitor_leave(&exchange->monitor);
}

/* A borrowed session may still hear of the worker's last job. */
static bool is_ours(const gw_exchange *exchange, uint64_t job_id) {
    return exchange->owns_session || job_id == exchange->join->assigned_job_id;
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_exchange *exchange = context;
    gw_error verdict = {GW_FAILED, "the job has ended"};
    switch (message->kind_case) {
    case GW__COORDINATOR_MESSAGE__KIND_PLAN:
    case GW__COORDINATOR_MESSAGE__KIND_COMMIT:
    case GW__COORDINATOR_MESSAGE__KIND_ORDER:
        take_instruction(exchange, message);
        break;
    case GW__COORDINATOR_MESSAGE__KIND_WAITING:
        waiting_arrived(exchange, message->waiting);
        break;
    case GW__COORDINATOR_MESSAGE__KIND_NOTICE:
        if (exchange->owns_session)
            gw_log(GW_LOG_WARN, "job=%s %s", exchange->join->fixed->job_name,
                   message->notice->text);
        break;
    case GW__COORDINATOR_MESSAGE__KIND_RELEASE:
        if (message->release->fault)
            gw_error_from_fault(&verdict, message->release->fault);
        if (is_ours(exchange, message->release->job_id))
            accept_verdict(exchange, &verdict);
        break;
    default:
        break;
    }
}

static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    gw_exchange *exchange = context;
    gw_monitor_enter(&exchange->monitor);
    heartbeat->progress = exchange->progress;
    heartbeat->waiting = exchange->meter.waiters > 0;
    gw_tenure_fill_heartbeat(&exchange->tenure, heartbeat);
    gw_monitor_leave(&exchange->monitor);
}

static void ticked(void *context, int64_t elapsed_ms, int64_t lease_ms) {
    gw_exchange *exchange = context;
    gw_monitor_enter(&exchange->monitor);
    gw_vigil_tick(&exchange->tenure.vigil, elapsed_ms, lease_ms);
    gw_monitor_leave(&exchange->monitor);
}

static void session_lost(void *context, const gw_error *why) {
    gw_exchange *exchange = context;
    gw_links_cut(exchange->links);
    gw_monitor_enter(&exchange->monitor);
    gw_tenure_cut_off(&exchange->tenure);
    gw_format(exchange->waiting_for, sizeof exchange->waiting_for, "the coordinator");
    gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
}

static void send_join(void *context) {
    gw_exchange *exchange = context;
    Gw__Join join = *exchange->join;
    gw_monitor_enter(&exchange->monitor);
    Gw__Position position = gw_tenure_position(&exchange->tenure);
    join.position = &position;
    if (exchange->verdict.status == GW_OK)
        gw_session_send(exchange->session, GW_FROM_NODE(JOIN, join, &join));
    gw_monitor_leave(&exchange->monitor);
}

static void say_leaving(gw_exchange *exchange) {
    Gw__Finished finished = GW__FINISHED__INIT;
    finished.job_id = exchange->tenure.job_id;
    if (exchange->leaving_reason.status == GW_OK)
        gw_session_send(exchange->session, GW_FROM_NODE(FINISHED, finished, &finished));
    else
        gw_session_send_failure(exchange->session, finished.job_id, &exchange->leaving_reason);
}

static void welcomed(void *context, const Gw__Welcome *welcome) {
    gw_exchange *exchange = context;
    send_join(exchange);
    if (exchange->is_leaving)
        say_leaving(exchange);
}

static void begin_tenure(void *context) {
    gw_exchange *exchange = context;
    gw_tenure_init(&exchange->tenure, exchange->owns_session ? 0 : exchange->join->assigned_job_id,
                   gw_session_process_id(exchange->session));
    exchange->listener = (gw_session_listener){.received = coordinator_said,
                                               .welcomed = welcomed,
                                               .ticked = ticked,
                                               .fill_heartbeat = fill_heartbeat,
                                               .lost = session_lost,
                                               .ended = accept_verdict,
                                               .context = exchange};
    gw_session_listen(exchange->session, &exchange->listener);
    send_join(exchange);
}

static gw_status describe_tensor(const gw_tensor *tensor, Gw__Tensor *out, gw_error *error) {
    gw__tensor__init(out);
    if (!tensor->name || tensor->dimensions > GW_COUNT(tensor->shape))
        return gw_fail(error, GW_INVALID, "every tensor needs a name, and at most %zu dimensions",
                       GW_COUNT(tensor->shape));
    out->name = (char *)tensor->name;
    out->shape = (uint64_t *)tensor->shape;
    out->n_shape = tensor->dimensions;
    out->type = (Gw__ElementType)tensor->type;
    return GW_OK;
}

/* A copy of `join`, completed with the manifest, for gw_wire_free. */
static gw_status complete_join(Gw__Join join, const gw_tensor *manifest, size_t count,
                               Gw__Join **copy, gw_error *error) {
    Gw__Tensor *tensors = NULL;
    join.n_manifest = count;
    gw_status status = GW_NEW(tensors, count, error);
    if (status == GW_OK)
        status = GW_NEW(join.manifest, count, error);
    for (size_t i = 0; i < count && status == GW_OK; i++)
        status = describe_tensor(&manifest[i], join.manifest[i] = &tensors[i], error);
    if (status == GW_OK)
        status = gw_manifest_check((gw_manifest){join.manifest, count}, error);
    if (status == GW_OK && !(*copy = gw_wire_copy(&join.base, error)))
        status = GW_EXHAUSTED;
    free(join.manifest);
    free(tensors);
    return status;
}

gw_status gw_exchange_check_manifest(const gw_tensor *manifest, size_t count, gw_error *error) {
    Gw__Join *copy = NULL;
    gw_status status = complete_join((Gw__Join)GW__JOIN__INIT, manifest, count, &copy, error);
    gw_wire_free(copy);
    return status;
}

static gw_status keep_join(gw_exchange *exchange, Gw__Join join, const gw_tensor *manifest,
                           size_t count, gw_error *error) {
    GW_TRY(complete_join(join, manifest, count, &exchange->join, error));
    return GW_NEW(exchange->averages, count, error);
}

static gw_status create(gw_exchange **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_monitor_init(&(*out)->monitor);
    (*out)->pump = (gw_task){.run = gw_links_pump, .context = *out};
    if (gw_lane_create("gw-encode", &(*out)->encoder, error) == GW_OK)
        return GW_OK;
    gw_exchange_close(*out);
    *out = NULL;
    return gw_error_status(error);
}

/* The coordinator bounds this wait, and the lease bounds the coordinator. */
static gw_status finish_opening(gw_exchange **out, gw_status status, gw_error *error) {
    gw_exchange *exchange = *out;
    gw_monitor_enter(&exchange->monitor);
    while (status == GW_OK && !exchange->planned && exchange->verdict.status == GW_OK)
        gw_exchange_wait(exchange, GW_NEVER);
    if (status == GW_OK && !exchange->planned)
        status = (*error = exchange->verdict).status;
    gw_monitor_leave(&exchange->monitor);
    if (status != GW_OK) {
        gw_exchange_close(exchange);
        *out = NULL;
    }
    return status;
}

static gw_status describe_rank(const gw_exchange_options *options, Gw__FixedRank *rank,
                               gw_error *error) {
    gw_codec codec;
    gw__fixed_rank__init(rank);
    GW_TRY(gw_codec_from_name(options->codec ? options->codec : "none", &codec, error));
    rank->job_name = options->job ? (char *)options->job : "";
    rank->rank = options->rank;
    rank->world = options->world;
    rank->codec = (Gw__Codec)codec;
    rank->seed = options->seed;
    rank->ratio = options->ratio;
    rank->bucket_bytes = options->bucket_bytes;
    rank->in_flight = options->in_flight;
    rank->timeout_ms = options->timeout_ms;
    return gw_rank_check(rank, error);
}

typedef struct session_request {
    gw_exchange *exchange;
    gw_error *error;
    gw_node_options node;
    gw_status status;
} session_request;

static void open_session(void *context) {
    session_request *request = context;
    gw_exchange *exchange = request->exchange;
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_LIBRARY;
    request->status = gw_session_open(exchange->loop, &request->node, &registration,
                                      (gw_node_events){NULL, accept_verdict, exchange},
                                      &exchange->session, request->error);
    if (request->status == GW_OK)
        begin_tenure(exchange);
}

/* A program that was built before a later field existed has no memory there. */
static gw_status widen(const gw_exchange_options *given, gw_exchange_options *options,
                       gw_error *error) {
    if (given->size < FIRST_OPTIONS_BYTES || given->size > sizeof *options)
        return gw_fail(error, GW_INVALID,
                       "the options must begin as GW_EXCHANGE_OPTIONS_INIT, from a header no later "
                       "than this library");
    *options = (gw_exchange_options){0};
    memcpy(options, given, given->size);
    return GW_OK;
}

static gw_status connect_as_rank(gw_exchange *exchange, const gw_exchange_options *options,
                                 const gw_tensor *manifest, size_t count, gw_error *error) {
    Gw__FixedRank rank;
    GW_TRY(describe_rank(options, &rank, error));
    Gw__Join join = GW__JOIN__INIT;
    join.job_case = GW__JOIN__JOB_FIXED;
    join.fixed = &rank;
    GW_TRY(keep_join(exchange, join, manifest, count, error));

    session_request request = {
        exchange,
        error,
        {.return_timeout_ms = options->timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS}};
    GW_TRY(gw_program_describe_node(&(gw_program_options){options->coordinator, options->tls,
                                                          options->insecure,
                                                          options->connect_timeout_ms},
                                    &request.node, error));
    exchange->security = request.node.security;
    exchange->program = (gw_program){.should_stop = options->should_stop, options->context};
    GW_TRY(gw_program_open(&exchange->program, options->device, error));
    exchange->staging = exchange->program.staging;
    GW_TRY(gw_loop_hold_shared(&exchange->loop, error));
    exchange->owns_session = true;
    gw_loop_call(exchange->loop, open_session, &request);
    return request.status;
}

gw_status gw_exchange_open(const gw_exchange_options *options, const gw_tensor *manifest,
                           size_t tensor_count, gw_exchange **exchange, gw_error *error) {
    gw_exchange_options whole;
    *exchange = NULL;
    GW_TRY(widen(options, &whole, error));
    GW_TRY(create(exchange, error));
    return finish_opening(exchange,
                          connect_as_rank(*exchange, &whole, manifest, tensor_count, error), error);
}

gw_status gw_exchange_attach(const gw_attachment *attachment, const gw_tensor *manifest,
                             size_t tensor_count, gw_exchange **out, gw_error *error) {
    GW_TRY(create(out, error));
    gw_exchange *exchange = *out;
    exchange->loop = attachment->loop;
    exchange->session = attachment->session;
    exchange->program = attachment->program;
    exchange->staging = attachment->program.staging;
    exchange->security = attachment->security;
    gw_credentials_hold(exchange->security.tls);
    exchange->planned = true; /* it will wait for duties instead */
    Gw__Join join = GW__JOIN__INIT;
    join.job_case = GW__JOIN__JOB_ASSIGNED_JOB_ID;
    join.assigned_job_id = attachment->job_id;
    join.weights_digest = attachment->weights_digest;
    join.data_digest = attachment->data_digest;
    join.tokens_digest = attachment->tokens_digest;
    join.data_stamps = attachment->data_stamps;
    join.steps = attachment->steps;
    gw_status status = keep_join(exchange, join, manifest, tensor_count, error);
    if (status == GW_OK)
        gw_loop_call(exchange->loop, begin_tenure, exchange);
    return finish_opening(out, status, error);
}

typedef struct leaving {
    gw_exchange *exchange;
    const char *failure; /* or NULL */
    bool is_said;
} leaving;

static void begin_leaving(void *context) {
    leaving *request = context;
    gw_exchange *exchange = request->exchange;
    if (!exchange->tenure.job_id || exchange->is_released)
        return;
    if (request->failure)
        gw_error_set(&exchange->leaving_reason, GW_FAILED, "it left after step %" PRIu64 ": %s",
                     exchange->tenure.step, request->failure);
    else if (exchange->tenure.participant.stage != GW_STAGE_BETWEEN_STEPS)
        gw_error_set(&exchange->leaving_reason, GW_FAILED, "it left in the middle of a step");
    else
        exchange->leaving_reason = exchange->verdict; /* a fault of its own, as of its device */
    exchange->is_leaving = request->is_said = true;
    say_leaving(exchange);
}

/* The job's verdict needs every rank's word, and this process's next job must not overtake it. The
 * program is not asked whether to stop: that may be why it leaves. */
static void leave_as_rank(gw_exchange *exchange, const char *failure) {
    leaving request = {exchange, failure};
    gw_loop_call(exchange->loop, begin_leaving, &request);
    int64_t deadline_ms = gw_now_ms() + LEAVING_MS;
    gw_monitor_enter(&exchange->monitor);
    while (request.is_said && !exchange->is_released &&
           gw_monitor_wait(&exchange->monitor, deadline_ms)) {
    }
    gw_monitor_leave(&exchange->monitor);
}

static void disconnect(void *context) {
    gw_exchange *exchange = context;
    gw_links_cut(exchange->links);
    if (exchange->owns_session)
        gw_session_close(exchange->session);
    else
        gw_session_ignore(exchange->session, &exchange->listener);
    exchange->session = NULL;
}

static void destroy(gw_exchange *exchange, const char *failure) {
    if (!exchange)
        return;
    if (exchange->owns_session)
        leave_as_rank(exchange, failure);
    if (exchange->loop)
        gw_loop_call(exchange->loop, disconnect, exchange);
    if (!gw_links_destroy(exchange)) {
        gw_log(GW_LOG_WARN, "a write to a frozen server never ended; its buffers stay allocated");
        return;
    }
    if (exchange->owns_session)
        gw_loop_release_shared();
    gw_credentials_release(exchange->security.tls);
    gw_tenure_free(&exchange->tenure);
    if (exchange->owns_session || !exchange->loop) /* an attachment's is only borrowed */
        gw_program_close(&exchange->program);
    gw_meter_free(&exchange->meter);
    gw_monitor_destroy(&exchange->monitor);
    gw_wire_free(exchange->join);
    free(exchange->averages);
    free(exchange);
}

void gw_exchange_close(gw_exchange *exchange) {
    destroy(exchange, NULL);
}

void gw_exchange_abort(gw_exchange *exchange, const char *reason) {
    destroy(exchange, reason ? reason : "its program failed");
}
