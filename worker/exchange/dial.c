#include "worker/exchange/dial.h"

#include "common/base/clock.h"

gw_status gw_exchange_dial(const gw_exchange *exchange, const Gw__Plan *plan, uint32_t index,
                           gw_stream **stream, Gw__Contribution *greeting, gw_error *error) {
    const Gw__PlannedServer *server = plan->servers[index];
    gw_address address;
    if (gw_address_parse(server->address, &address, error) ||
        gw_security_check(exchange->security, &address, error) ||
        gw_stream_open(exchange->loop, exchange->security, &address, GW_METHOD_EXCHANGE, GW_NEVER,
                       stream, error))
        return gw_fail_within(error, "%s", server->name);
    gw_stream_carry_payloads(*stream, exchange->threads);
    gw__contribution__init(greeting);
    greeting->job_id = plan->job_id;
    greeting->generation = plan->generation;
    greeting->process_id = exchange->plan.process_id;
    greeting->is_greeting = true;
    greeting->connection = server->connection;
    return GW_OK;
}
