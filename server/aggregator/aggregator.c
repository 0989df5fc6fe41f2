#include "server/aggregator/aggregator.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "server/aggregator/tenant.h"

enum {
    PULSES_IN_A_LEASE = 10
};

/* A job has one for each of a worker's connections. */
typedef struct tenancy {
    uint64_t job_id, generation;
    uint32_t connection;
    gw_tenant *tenant;
} tenancy;

/* An Exchange stream that has not yet said whose it is. */
typedef struct stranger {
    gw_aggregator *aggregator;
    gw_stream *stream;
    struct stranger *next;
} stranger;

struct gw_aggregator {
    gw_premises premises;
    gw_listener *listener;
    gw_session *session;
    gw_session_listener session_listener;
    tenancy *tenancies;
    size_t tenancy_count, tenancy_capacity;
    stranger *strangers;
    int64_t since_pulse_ms;
};

static tenancy *find_tenancy(gw_aggregator *aggregator, uint64_t job_id, uint32_t connection) {
    for (size_t i = 0; i < aggregator->tenancy_count; i++)
        if (aggregator->tenancies[i].job_id == job_id &&
            aggregator->tenancies[i].connection == connection)
            return &aggregator->tenancies[i];
    return NULL;
}

static void end_tenancy(gw_aggregator *aggregator, tenancy *ended) {
    gw_tenant_close(ended->tenant);
    *ended = aggregator->tenancies[--aggregator->tenancy_count];
}

static void end_all_tenancies(void *context, const gw_error *why) {
    gw_aggregator *aggregator = context;
    while (aggregator->tenancy_count > 0)
        end_tenancy(aggregator, aggregator->tenancies);
}

static void end_job(gw_aggregator *aggregator, uint64_t job_id) {
    for (size_t i = aggregator->tenancy_count; i-- > 0;)
        if (aggregator->tenancies[i].job_id == job_id)
            end_tenancy(aggregator, &aggregator->tenancies[i]);
}

static gw_status take_plan(gw_aggregator *aggregator, const Gw__Plan *plan, gw_error *error) {
    gw_premises *premises = &aggregator->premises;
    end_job(aggregator, plan->job_id);
    uint64_t free_bytes = premises->free_bytes;
    for (uint32_t i = 0; i < plan->n_servers; i++) {
        if (plan->servers[i]->process_id != gw_session_process_id(aggregator->session))
            continue;
        GW_TRY(gw_reserve(&aggregator->tenancies, &aggregator->tenancy_capacity,
                          aggregator->tenancy_count + 1, sizeof(tenancy), error));
        tenancy *added = &aggregator->tenancies[aggregator->tenancy_count];
        *added = (tenancy){plan->job_id, plan->generation, plan->servers[i]->connection};
        if (gw_tenant_create(premises, plan, i, &added->tenant, error) != GW_OK) {
            premises->refused_bytes +=
                premises->refused_bytes ? free_bytes - premises->free_bytes : 0;
            return gw_error_status(error);
        }
        aggregator->tenancy_count++;
    }
    return GW_OK;
}

static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    const gw_premises *premises = &((gw_aggregator *)context)->premises;
    heartbeat->memory_reserved = premises->memory_bytes - premises->free_bytes;
}

/* The heartbeat says how full it is now, so that the job can tell when it has more room. */
static void refuse_plan(gw_aggregator *aggregator, const Gw__Plan *plan, const gw_error *why) {
    gw_premises *premises = &aggregator->premises;
    Gw__Fault fault = gw_fault_from_error(why);
    Gw__Failure failure = GW__FAILURE__INIT;
    failure.job_id = plan->job_id;
    failure.fault = &fault;
    failure.is_busy = premises->refused_bytes && premises->refused_bytes <= premises->memory_bytes;
    premises->refused_bytes = 0;
    premises->metrics.plans_refused++;
    gw_log(GW_LOG_WARN, "job=%s refused a plan: %s", plan->job_name, why->message);
    gw_session_beat(aggregator->session);
    gw_session_send(aggregator->session, GW_FROM_NODE(FAILURE, failure, &failure));
}

static void answer_plan(gw_aggregator *aggregator, const Gw__Plan *plan) {
    gw_error error;
    if (take_plan(aggregator, plan, &error) != GW_OK) {
        end_job(aggregator, plan->job_id);
        refuse_plan(aggregator, plan, &error);
        return;
    }
    aggregator->premises.metrics.plans_accepted++;
    gw_log(GW_LOG_INFO, "job=%s accepted plan %" PRIu64, plan->job_name, plan->generation);
    Gw__PlanAccepted accepted = GW__PLAN_ACCEPTED__INIT;
    accepted.job_id = plan->job_id;
    accepted.generation = plan->generation;
    gw_session_send(aggregator->session, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
}

static void coordinator_said(void *context, const Gw__CoordinatorMessage *message) {
    gw_aggregator *aggregator = context;
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN)
        answer_plan(aggregator, message->plan);
    else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        end_job(aggregator, message->release->job_id);
}

/* A worker need not greet, and then says nothing until it has a gradient. */
static void excuse_strangers(gw_aggregator *aggregator) {
    bool is_any_expected = false;
    for (size_t i = 0; i < aggregator->tenancy_count; i++)
        is_any_expected |= gw_tenant_expects_workers(aggregator->tenancies[i].tenant);
    for (stranger *each = aggregator->strangers; each && is_any_expected; each = each->next)
        gw_stream_excuse_silence(each->stream);
}

static void pulse(void *context, int64_t elapsed_ms, int64_t lease_ms) {
    gw_aggregator *aggregator = context;
    excuse_strangers(aggregator);
    aggregator->since_pulse_ms += elapsed_ms;
    if (aggregator->since_pulse_ms < lease_ms / PULSES_IN_A_LEASE)
        return;
    aggregator->since_pulse_ms = 0;
    for (size_t i = 0; i < aggregator->tenancy_count; i++)
        gw_tenant_pulse(aggregator->tenancies[i].tenant);
}

static void forget_stranger(void *context, const gw_error *why) {
    stranger *gone = context, **link = &gone->aggregator->strangers;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    free(gone);
}

static void stranger_spoke(void *context, gw_message *message) {
    stranger from = *(stranger *)context;
    forget_stranger(context, NULL);
    gw_error error = {GW_INVALID, "this server does not have that plan"};
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Contribution *first = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, &error);
    tenancy *owner = first ? find_tenancy(from.aggregator, first->job_id, first->connection) : NULL;
    if (owner && owner->generation == first->generation) {
        gw_tenant_admit(owner->tenant, first, from.stream, message);
    } else {
        gw_message_release(message);
        gw_stream_close(from.stream, &error);
    }
    gw_arena_clear(&arena);
}

static void exchange_called(void *context, gw_stream *stream) {
    static const gw_stream_handler handler = {stranger_spoke, forget_stranger};
    gw_aggregator *aggregator = context;
    stranger *caller;
    gw_error error;
    if (GW_NEW(caller, 1, &error) != GW_OK) {
        gw_stream_close(stream, &error);
        return;
    }
    *caller = (stranger){aggregator, stream, aggregator->strangers};
    aggregator->strangers = caller;
    gw_stream_handle(stream, &handler, caller);
}

static void identify_called(void *context, gw_stream *stream) {
    Gw__Identity identity = GW__IDENTITY__INIT;
    identity.process_id = gw_session_process_id(((gw_aggregator *)context)->session);
    gw_stream_send(stream, &identity.base, NULL);
    gw_stream_close(stream, NULL);
}

static gw_status start(gw_aggregator *aggregator, gw_aggregator_options *options,
                       gw_node_events events, gw_error *error) {
    static const gw_method methods[] = {{GW_METHOD_EXCHANGE, exchange_called, GW_NODES},
                                        {GW_METHOD_IDENTIFY, identify_called, GW_NODES},
                                        {0}};
    gw_premises *premises = &aggregator->premises;
    premises->memory_bytes = premises->free_bytes = options->memory_bytes;
    GW_TRY(gw_loop_create(&premises->loop, error));
    GW_TRY(GW_NEW(premises->lanes, options->threads, error));
    for (; premises->lane_count + 1 < options->threads; premises->lane_count++)
        GW_TRY(gw_lane_create("gw-sum", &premises->lanes[premises->lane_count], error));
    GW_TRY(gw_endpoint_listen(premises->loop, &options->node, &options->endpoint, methods,
                              aggregator, &aggregator->listener, error));

    gw_address_text address = gw_address_format(&options->endpoint.advertise);
    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_SERVER;
    registration.address = address.text;
    registration.weight = options->weight;
    registration.memory_bytes = options->memory_bytes;
    GW_TRY(gw_session_open(premises->loop, &options->node, &registration, events,
                           &aggregator->session, error));
    aggregator->session_listener = (gw_session_listener){.received = coordinator_said,
                                                         .ticked = pulse,
                                                         .fill_heartbeat = fill_heartbeat,
                                                         .lost = end_all_tenancies,
                                                         .context = aggregator};
    gw_session_listen(aggregator->session, &aggregator->session_listener);
    gw_session_vouch_for(aggregator->session, aggregator->listener);
    return gw_loop_start(premises->loop, error);
}

gw_status gw_aggregator_start(gw_aggregator_options *options, gw_node_events events,
                              gw_aggregator **aggregator, gw_error *error) {
    GW_TRY(GW_NEW(*aggregator, 1, error));
    gw_status status = start(*aggregator, options, events, error);
    if (status != GW_OK) {
        gw_aggregator_stop(*aggregator);
        *aggregator = NULL;
    }
    return status;
}

static void describe(void *context, gw_page *page) {
    const gw_aggregator *aggregator = context;
    const gw_premises *premises = &aggregator->premises;
    size_t jobs = 0;
    for (size_t i = 0; i < aggregator->tenancy_count; i++)
        jobs += aggregator->tenancies[i].connection == 0;
    gw_server_load load = {jobs, premises->memory_bytes,
                           premises->memory_bytes - premises->free_bytes};
    gw_server_metrics_describe(&premises->metrics, load, page);
}

gw_subject gw_aggregator_subject(gw_aggregator *aggregator) {
    return (gw_subject){aggregator->premises.loop, aggregator->listener, describe, aggregator};
}

void gw_aggregator_hand_over(gw_aggregator *aggregator) {
    gw_session_drain(aggregator->session);
}

void gw_aggregator_stop(gw_aggregator *aggregator) {
    if (!aggregator)
        return;
    gw_premises *premises = &aggregator->premises;
    gw_loop_stop(premises->loop);
    gw_session_close(aggregator->session);
    end_all_tenancies(aggregator, NULL);
    for (stranger *caller; (caller = aggregator->strangers); free(caller)) {
        aggregator->strangers = caller->next;
        gw_stream_abort(caller->stream);
    }
    gw_listener_close(aggregator->listener);
    for (uint32_t i = 0; i < premises->lane_count; i++)
        gw_lane_destroy(premises->lanes[i]);
    gw_loop_destroy(premises->loop);
    free(premises->lanes);
    free(aggregator->tenancies);
    free(aggregator);
}
