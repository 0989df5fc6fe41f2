#include "tests/support/services.h"

#include <stdlib.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "common/base/numbers.h"
#include "server/aggregator/aggregator.h"
#include "server/coordinator/service/coordinator.h"

static char state_directory[64];
static gw_coordinator *coordinator;
static gw_aggregator *servers[2];
static gw_monitor registrations;
static int registered;

static void note_registered(void *context, const char *name) {
    gw_monitor_enter(&registrations);
    registered++;
    gw_monitor_notify(&registrations);
    gw_monitor_leave(&registrations);
}

static void gave_up(void *context, const gw_error *why) {
    gw_log_fatal(why->message);
    abort();
}

gw_address_text gw_services_start(void) {
    gw_error error;
    gw_log_configure("test", GW_LOG_ERROR);
    gw_format(state_directory, sizeof state_directory, P_tmpdir "/gradwire-XXXXXX");
    gw_coordinator_options options = {
        {"127.0.0.1"}, mkdtemp(state_directory), 5000, .gave_up = gave_up};
    if (gw_coordinator_start(&options, &coordinator, &error) != GW_OK)
        gave_up(NULL, &error);
    gw_monitor_init(&registrations);
    registered = 0;
    for (uint32_t i = 0; i < 2; i++) {
        gw_aggregator_options server = {.node = {options.listen, .connect_timeout_ms = 60000},
                                        .memory_bytes = GW_GIB,
                                        .weight = 1,
                                        .threads = 1 + 2 * i};
        if (gw_aggregator_start(&server, (gw_node_events){note_registered, gave_up}, &servers[i],
                                &error) != GW_OK)
            gave_up(NULL, &error);
    }
    gw_monitor_enter(&registrations);
    while (registered < 2)
        gw_monitor_wait(&registrations, INT64_MAX);
    gw_monitor_leave(&registrations);
    return gw_address_format(&options.listen);
}

void gw_services_lose_server(void) {
    gw_aggregator_stop(servers[0]);
    servers[0] = NULL;
}

void gw_services_stop(void) {
    for (int i = 0; i < 2; i++)
        gw_aggregator_stop(servers[i]);
    gw_coordinator_stop(coordinator);
    gw_directory_remove(state_directory);
}
