/* An aggregation server's program. */

#include "common/sum/shard.h"
#include "server/aggregator/aggregator.h"
#include "tests/sim/causes.h"

#include "tests/sim/fake.h"
#include "tests/sim/node_faults.h"
#include "tests/sim/thread.h"

/* A tiny model would never fill the product's room for early contributions. */
FAKE_AROUND(gw_shard_create);
gw_status fake_gw_shard_create(const Gw__Plan *plan, gw_shard_scope scope, uint64_t hold_bytes,
                               gw_shard **shard, gw_error *error) {
    sim_node *node = (sim_node *)sim.running;
    bool is_first = plan->step <= GW_MAX(plan->local_steps, 1);
    if (scope.summer || (is_first ? !sim_node_is_broken_now(node) : !node->will_fail))
        return real_gw_shard_create(plan, scope, GW_MIN(hold_bytes, scenario.hold_bytes), shard,
                                    error);
    node->will_fail = false;
    sim_cause_note(sim.running, SIM_SERVER_FAILS, 0);
    return gw_fail(error, GW_EXHAUSTED, "out of memory");
}

static void gave_up(void *context, const gw_error *why) {
    const sim_node *node = context;
    sim_fail("%s gives up: %s", node->process.name, why->message);
}

static void *server_main(void *context) {
    sim_node *node = context;
    bool is_varied = scenario.servers <= 3 && scenario.network.link.send_rate == 0;
    gw_aggregator_options options = {sim_node_options(), .memory_bytes = 1024 * GW_MIB};
    options.weight = is_varied && sim_one_in(4) ? 3 : 1;
    options.threads = is_varied && sim_one_in(3) ? 3 : 1;

    gw_aggregator *aggregator;
    SIM_MUST(gw_aggregator_start(&options, (gw_node_events){NULL, gave_up, node, sim_node_stop},
                                 &aggregator, &error));
    while (sim_node_await_drain(node))
        gw_aggregator_hand_over(aggregator);
    gw_aggregator_stop(aggregator);
    sim_node_exit(node, true);
    return NULL;
}

void sim_server_start(void) {
    sim_thread_start_main(sim_process_new(SIM_SERVER, sizeof(sim_node)), server_main);
}
