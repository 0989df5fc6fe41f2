#include "tests/sim/node.h"

#include "common/base/numbers.h"
#include "tests/sim/coordinator.h"
#include "tests/sim/faults.h"

enum {
    RETRY_MS = 200,
    LEAST_ATTEMPT_MS = 1000,
    LONGEST_ATTEMPT_MS = 10000
};

static void connect_now(void *context);

static void schedule(sim_node *node, void (*run)(void *), int64_t delay_ms) {
    sim_after(delay_ms, &node->process, &node->timer, run, node);
}

bool sim_node_send(sim_node *node, const Gw__NodeMessage *message) {
    if (node->is_registered)
        sim_send(node->stream, &message->base, false);
    return node->is_registered;
}

bool sim_node_send_failure(sim_node *node, uint64_t job_id, const gw_error *why) {
    Gw__Fault fault = gw_fault_from_error(why);
    Gw__Failure failure = GW__FAILURE__INIT;
    failure.job_id = job_id;
    failure.fault = &fault;
    return sim_node_send(node, GW_FROM_NODE(FAILURE, failure, &failure));
}

void sim_node_leave(sim_node *node) {
    Gw__Leave leave = GW__LEAVE__INIT;
    SIM_TRACE(&node->process, "exits");
    if (sim_node_send(node, GW_FROM_NODE(LEAVE, leave, &leave)))
        sim_close(node->stream, GW_OK);
    sim_kill(&node->process, 0);
    sim_replace(&node->process);
}

static void break_off(void *context) {
    sim_node *node = context;
    bool was_registered = node->is_registered;
    sim_abort(node->stream);
    node->stream = NULL;
    node->is_registered = false;
    if (was_registered)
        node->conduct->lost(node);
    schedule(node, connect_now, was_registered ? 0 : RETRY_MS);
}

static void ended(sim_end *end, const gw_error *why) {
    break_off(end->context);
}

static void send_heartbeat(sim_node *node, int64_t elapsed_ms) {
    Gw__Heartbeat heartbeat = GW__HEARTBEAT__INIT;
    node->conduct->beat(node, elapsed_ms, &heartbeat);
    sim_node_send(node, GW_FROM_NODE(HEARTBEAT, heartbeat, &heartbeat));
}

void sim_node_beat(sim_node *node) {
    send_heartbeat(node, 0);
}

static void beat(void *context) {
    sim_node *node = context;
    if (node->silent_ms >= node->lease_ms) {
        SIM_TRACE(&node->process, "gives its session up");
        break_off(node);
        return;
    }
    node->silent_ms += node->heartbeat_ms;
    send_heartbeat(node, node->heartbeat_ms);
    schedule(node, beat, node->heartbeat_ms);
}

static Gw__Register describe(sim_node *node) {
    static Gw__Codec codecs[] = {GW__CODEC__CODEC_NONE, GW__CODEC__CODEC_BF16,
                                 GW__CODEC__CODEC_FP16, GW__CODEC__CODEC_INT8,
                                 GW__CODEC__CODEC_INT4, GW__CODEC__CODEC_TOPK};
    Gw__Register registration = GW__REGISTER__INIT;
    registration.protocol_version = GW_PROTOCOL_VERSION;
    registration.process_id = node->process.id;
    registration.name = node->process.name;
    registration.codecs = codecs;
    registration.n_codecs = GW_COUNT(codecs);
    registration.recovers = true;
    registration.is_draining = node->is_draining;
    registration.away_ms = node->heard_ms ? (uint64_t)(sim.now_ms - node->heard_ms) : 0;
    node->conduct->fill_registration(node, &registration);
    node->has_job = registration.job_id != 0;
    return registration;
}

void sim_node_drain(sim_node *node) {
    Gw__Drain drain = GW__DRAIN__INIT;
    node->is_draining = true;
    describe(node);
    if (!sim_node_send(node, GW_FROM_NODE(DRAIN, drain, &drain)) && !node->has_job)
        sim_node_leave(node);
}

static void welcomed(sim_node *node, const Gw__Welcome *welcome) {
    node->is_registered = true;
    node->heartbeat_ms = (int64_t)welcome->heartbeat_ms;
    node->lease_ms = (int64_t)welcome->lease_ms;
    schedule(node, beat, node->heartbeat_ms);
    if (node->conduct->welcomed)
        node->conduct->welcomed(node);
    if (node->is_draining)
        sim_node_drain(node);
}

static void received(sim_end *end, const void *body) {
    const Gw__CoordinatorMessage *message = body;
    sim_node *node = end->context;
    node->silent_ms = 0;
    node->heard_ms = sim.now_ms;
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_WELCOME)
        welcomed(node, message->welcome);
    else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_DISMISSAL)
        sim_node_leave(node);
    else if (message->kind_case != GW__COORDINATOR_MESSAGE__KIND_HEARTBEAT)
        node->conduct->received(node, message);
}

static void connect_now(void *context) {
    static const sim_handler handler = {&gw__coordinator_message__descriptor, received, ended};
    sim_node *node = context;
    Gw__Register registration = describe(node);
    if (node->is_draining && !node->has_job) {
        sim_node_leave(node);
        return;
    }
    node->stream = sim_connect(&node->process, sim_coordinator_process(), &handler, node);
    sim_send(node->stream, &GW_FROM_NODE(REGISTRATION, registration, &registration)->base, false);
    schedule(node, break_off,
             node->has_job ? GW_CLAMP(node->lease_ms / 2, LEAST_ATTEMPT_MS, LONGEST_ATTEMPT_MS)
                           : sim_between(LEAST_ATTEMPT_MS, LONGEST_ATTEMPT_MS));
}

void sim_node_start(sim_node *node, const sim_conduct *conduct) {
    node->conduct = conduct;
    schedule(node, connect_now, sim_between(0, 40));
}
