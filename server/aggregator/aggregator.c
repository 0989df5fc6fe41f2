#include "server/aggregator/aggregator.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/sum/collector.h"
#include "server/aggregator/reducer.h"

enum {
    READING_LIMIT = 64 /* in one heartbeat; the others wait for the next */
};

/* A job has one reducer for each of the connections that a worker opens to this server. */
typedef struct active_shard {
    uint64_t job_id, generation;
    uint32_t connection;
    gw_reducer *reducer;
} active_shard;

/* An Exchange stream that has not yet named its job and its worker. */
typedef struct new_stream {
    gw_aggregator *aggregator;
    gw_stream *stream;
    struct new_stream *next;
} new_stream;

struct gw_aggregator {
    gw_server_resources resources;
    gw_listener *listener;
    gw_endpoint endpoint;
    gw_address_text address; /* the advertised one */
    uint64_t connect_timeout_ms;
    uint32_t network_threads;
    gw_node_events events;
    gw_session *session;
    gw_session_listener session_listener;
    active_shard *shards;
    size_t shard_count, shard_capacity;
    new_stream *new_streams;
    int64_t since_keepalive_ms;
    Gw__LinkReading *link_readings[READING_LIMIT]; /* in the last heartbeat */
};

static active_shard *find_shard(gw_aggregator *aggregator, uint64_t job_id, uint32_t connection) {
    for (size_t i = 0; i < aggregator->shard_count; i++)
        if (aggregator->shards[i].job_id == job_id &&
            aggregator->shards[i].connection == connection)
            return &aggregator->shards[i];
    return NULL;
}

static void end_shard(gw_aggregator *aggregator, active_shard *ended) {
    gw_reducer_close(ended->reducer);
    *ended = aggregator->shards[--aggregator->shard_count];
}

static void end_all_shards(void *context, const gw_error *why) {
    gw_aggregator *aggregator = context;
    while (aggregator->shard_count > 0)
        end_shard(aggregator, aggregator->shards);
}

static void end_job(gw_aggregator *aggregator, uint64_t job_id) {
    for (size_t i = aggregator->shard_count; i-- > 0;)
        if (aggregator->shards[i].job_id == job_id)
            end_shard(aggregator, &aggregator->shards[i]);
}

static gw_status take_plan(gw_aggregator *aggregator, const Gw__Plan *plan, gw_error *error) {
    gw_server_resources *resources = &aggregator->resources;
    end_job(aggregator, plan->job_id);
    uint64_t free_bytes = resources->free_bytes;
    for (uint32_t i = 0; i < plan->n_servers; i++) {
        if (plan->servers[i]->process_id != gw_session_process_id(aggregator->session))
            continue;
        GW_TRY(gw_reserve(&aggregator->shards, &aggregator->shard_capacity,
                          aggregator->shard_count + 1, sizeof(active_shard), error));
        active_shard *added = &aggregator->shards[aggregator->shard_count];
        *added = (active_shard){plan->job_id, plan->generation, plan->servers[i]->connection};
        if (gw_reducer_create(resources, plan, i, &added->reducer, error) != GW_OK) {
            resources->refused_bytes +=
                resources->refused_bytes ? free_bytes - resources->free_bytes : 0;
            return gw_error_status(error);
        }
        aggregator->shard_count++;
    }
    return GW_OK;
}

static void fill_heartbeat(void *context, Gw__Heartbeat *heartbeat) {
    gw_aggregator *aggregator = context;
    const gw_server_resources *resources = &aggregator->resources;
    heartbeat->memory_reserved = resources->memory_bytes - resources->free_bytes;
    heartbeat->link_readings = aggregator->link_readings;
    for (size_t i = 0; i < aggregator->shard_count && heartbeat->n_link_readings < READING_LIMIT;
         i++) {
        Gw__LinkReading *reading = gw_reducer_take_link_reading(aggregator->shards[i].reducer);
        if (reading && aggregator->shards[i].connection == 0)
            heartbeat->link_readings[heartbeat->n_link_readings++] = reading;
    }
}

/* The heartbeat says how full the server is, so that the job can tell when there is more room. */
static void refuse_plan(gw_aggregator *aggregator, const Gw__Plan *plan, const gw_error *why) {
    gw_server_resources *resources = &aggregator->resources;
    Gw__Fault fault = gw_fault_from_error(why);
    Gw__Failure failure = GW__FAILURE__INIT;
    failure.job_id = plan->job_id;
    failure.fault = &fault;
    failure.is_busy =
        resources->refused_bytes && resources->refused_bytes <= resources->memory_bytes;
    resources->refused_bytes = 0;
    resources->metrics.plans_refused++;
    gw_log(GW_LOG_WARN, "job=%s refused a plan: %s", plan->job_name, why->message);
    gw_session_send_heartbeat(aggregator->session);
    gw_session_send(aggregator->session, GW_FROM_NODE(FAILURE, failure, &failure));
}

static void answer_plan(gw_aggregator *aggregator, const Gw__Plan *plan) {
    gw_error error;
    if (take_plan(aggregator, plan, &error) != GW_OK) {
        end_job(aggregator, plan->job_id);
        refuse_plan(aggregator, plan, &error);
        return;
    }
    aggregator->resources.metrics.plans_accepted++;
    gw_log(GW_LOG_INFO, "job=%s accepted plan %" PRIu64, plan->job_name, plan->generation);
    Gw__PlanAccepted accepted = GW__PLAN_ACCEPTED__INIT;
    accepted.job_id = plan->job_id;
    accepted.generation = plan->generation;
    gw_session_send(aggregator->session, GW_FROM_NODE(PLAN_ACCEPTED, plan_accepted, &accepted));
}

static void coordinator_message_received(void *context, const Gw__CoordinatorMessage *message) {
    gw_aggregator *aggregator = context;
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN)
        answer_plan(aggregator, message->plan);
    else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE)
        end_job(aggregator, message->release->job_id);
}

/* A worker need not send a greeting, and then sends nothing until it has a gradient. */
static void extend_new_streams(gw_aggregator *aggregator) {
    bool is_any_expected = false;
    for (size_t i = 0; i < aggregator->shard_count; i++)
        is_any_expected |= gw_reducer_expects_workers(aggregator->shards[i].reducer);
    for (new_stream *each = aggregator->new_streams; each && is_any_expected; each = each->next)
        gw_stream_extend_first_message(each->stream);
}

static void ticked(void *context, int64_t elapsed_ms, int64_t lease_ms) {
    gw_aggregator *aggregator = context;
    extend_new_streams(aggregator);
    aggregator->since_keepalive_ms += elapsed_ms;
    if (aggregator->since_keepalive_ms < lease_ms / GW_KEEPALIVES_IN_A_LEASE)
        return;
    aggregator->since_keepalive_ms = 0;
    for (size_t i = 0; i < aggregator->shard_count; i++)
        gw_reducer_send_keepalives(aggregator->shards[i].reducer);
}

static void forget_new_stream(void *context, const gw_error *why) {
    new_stream *gone = context, **link = &gone->aggregator->new_streams;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    free(gone);
}

static void first_message_received(void *context, gw_message *message) {
    new_stream from = *(new_stream *)context;
    forget_new_stream(context, NULL);
    gw_error error = {GW_INVALID, "this server does not have that plan"};
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Contribution *first = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, &error);
    active_shard *owner =
        first ? find_shard(from.aggregator, first->job_id, first->connection) : NULL;
    if (owner && owner->generation == first->generation) {
        gw_reducer_admit(owner->reducer, first, from.stream, message);
    } else {
        gw_message_release(message);
        gw_stream_close(from.stream, &error);
    }
    gw_arena_clear(&arena);
}

static void exchange_called(void *context, gw_stream *stream) {
    static const gw_stream_handler handler = {first_message_received, forget_new_stream};
    gw_aggregator *aggregator = context;
    new_stream *caller;
    gw_error error;
    if (GW_NEW(caller, 1, &error) != GW_OK) {
        gw_stream_close(stream, &error);
        return;
    }
    *caller = (new_stream){aggregator, stream, aggregator->new_streams};
    aggregator->new_streams = caller;
    gw_stream_carry_payloads(stream, aggregator->network_threads);
    gw_stream_handle(stream, &handler, caller);
}

static void identify_called(void *context, gw_stream *stream) {
    Gw__Identity identity = GW__IDENTITY__INIT;
    identity.process_id = gw_session_process_id(((gw_aggregator *)context)->session);
    gw_stream_send(stream, &identity.base, NULL);
    gw_stream_close(stream, NULL);
}

/* A server that nobody can dial is of no use, so it lets its supervisor start it again. */
static void follow_own_address(void *context) {
    gw_aggregator *aggregator = context;
    gw_endpoint *endpoint = &aggregator->endpoint;
    const gw_node_events *events = &aggregator->events;
    const gw_address *reached = gw_session_reached(aggregator->session);
    gw_error error;
    if (gw_endpoint_follow(endpoint, aggregator->listener, reached) && events->moved)
        events->moved(events->context, &endpoint->advertise);
    if (gw_endpoint_check(endpoint, reached, aggregator->connect_timeout_ms, &error) != GW_OK)
        events->gave_up(events->context, &error);
    aggregator->address = gw_address_format(&endpoint->advertise);
}

static void fill_registration(void *aggregator, Gw__Register *registration) {
    registration->address = ((gw_aggregator *)aggregator)->address.text;
}

static gw_status start(gw_aggregator *aggregator, gw_aggregator_options *options,
                       gw_node_events events, gw_error *error) {
    static const gw_method methods[] = {{GW_METHOD_EXCHANGE, exchange_called, GW_NODES},
                                        {GW_METHOD_IDENTIFY, identify_called, GW_NODES},
                                        {0}};
    gw_server_resources *resources = &aggregator->resources;
    resources->memory_bytes = resources->free_bytes = options->memory_bytes;
    GW_TRY(gw_loop_create(&resources->loop, error));
    GW_TRY(GW_NEW(resources->lanes, options->threads, error));
    for (; resources->lane_count + 1 < options->threads; resources->lane_count++)
        GW_TRY(gw_lane_create("gw-sum", &resources->lanes[resources->lane_count], error));
    aggregator->network_threads = gw_aggregator_network_threads(options->threads);
    GW_TRY(gw_endpoint_listen(resources->loop, &options->node, &options->endpoint, methods,
                              aggregator, &aggregator->listener, error));
    aggregator->endpoint = options->endpoint;
    aggregator->connect_timeout_ms = options->node.connect_timeout_ms;
    aggregator->events = events;

    Gw__Register registration = GW__REGISTER__INIT;
    registration.role = GW__ROLE__ROLE_SERVER;
    registration.weight = options->weight;
    registration.memory_bytes = options->memory_bytes;
    GW_TRY(gw_session_open(resources->loop, &options->node, &registration, events,
                           &aggregator->session, error));
    aggregator->session_listener = (gw_session_listener){.received = coordinator_message_received,
                                                         .dialling = follow_own_address,
                                                         .fill_registration = fill_registration,
                                                         .ticked = ticked,
                                                         .fill_heartbeat = fill_heartbeat,
                                                         .lost = end_all_shards,
                                                         .context = aggregator};
    gw_session_listen(aggregator->session, &aggregator->session_listener);
    gw_session_report_health(aggregator->session, aggregator->listener);
    return gw_loop_start(resources->loop, error);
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
    const gw_server_resources *resources = &aggregator->resources;
    size_t jobs = 0;
    for (size_t i = 0; i < aggregator->shard_count; i++)
        jobs += aggregator->shards[i].connection == 0;
    gw_server_load load = {jobs, resources->memory_bytes,
                           resources->memory_bytes - resources->free_bytes};
    gw_server_metrics_describe(&resources->metrics, load, page);
}

gw_metrics_source gw_aggregator_metrics_source(gw_aggregator *aggregator) {
    return (gw_metrics_source){aggregator->resources.loop, aggregator->listener, describe,
                               aggregator};
}

void gw_aggregator_hand_over(gw_aggregator *aggregator) {
    gw_session_drain(aggregator->session);
}

void gw_aggregator_stop(gw_aggregator *aggregator) {
    if (!aggregator)
        return;
    gw_server_resources *resources = &aggregator->resources;
    gw_loop_stop(resources->loop);
    gw_session_close(aggregator->session);
    end_all_shards(aggregator, NULL);
    for (new_stream *caller; (caller = aggregator->new_streams); free(caller)) {
        aggregator->new_streams = caller->next;
        gw_stream_abort(caller->stream);
    }
    gw_listener_close(aggregator->listener);
    for (uint32_t i = 0; i < resources->lane_count; i++)
        gw_lane_destroy(resources->lanes[i]);
    gw_loop_destroy(resources->loop);
    free(resources->lanes);
    free(aggregator->shards);
    free(aggregator);
}
