#include "cli/client/census.h"

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/protocol.h"

#define CENSUS_LIMIT (256 * GW_MIB)

void gw_census_clear(gw_census *census) {
    for (size_t i = 0; i < census->count; i++)
        gw_wire_free(census->items[i]);
    free(census->items);
    *census = (gw_census){0};
}

static void begin(void *census) {
    gw_census_clear(census);
}

static gw_status add(void *context, const void *answer, gw_error *error) {
    gw_census *census = context;
    const ProtobufCMessage *message = answer;
    census->bytes +=
        message->descriptor->sizeof_message + protobuf_c_message_get_packed_size(message);
    if (census->bytes > CENSUS_LIMIT)
        return gw_fail(error, GW_EXHAUSTED, "the coordinator's list is longer than %s",
                       gw_bytes_text(CENSUS_LIMIT).text);
    GW_TRY(gw_reserve(&census->items, &census->capacity, census->count + 1, sizeof *census->items,
                      error));
    void *copy = gw_wire_copy(message, error);
    if (!copy)
        return GW_EXHAUSTED;
    census->items[census->count++] = copy;
    return GW_OK;
}

static gw_status list(gw_contact *contact, const char *method, const ProtobufCMessage *request,
                      const ProtobufCMessageDescriptor *type, gw_census *census, gw_error *error) {
    gw_census fresh = {0};
    gw_question question = {method, request, type, add, &fresh, .begin = begin, .is_list = true};
    gw_status status = gw_contact_ask(contact, &question, error);
    gw_census_clear(status == GW_OK ? census : &fresh);
    if (status == GW_OK)
        *census = fresh;
    return status;
}

gw_status gw_census_of_jobs(gw_contact *contact, gw_census *jobs, gw_error *error) {
    Gw__ListJobsRequest request = GW__LIST_JOBS_REQUEST__INIT;
    return list(contact, GW_METHOD_LIST_JOBS, &request.base, &gw__job_status__descriptor, jobs,
                error);
}

gw_status gw_census_of_nodes(gw_contact *contact, const char *job, gw_census *nodes,
                             gw_error *error) {
    Gw__ListNodesRequest request = GW__LIST_NODES_REQUEST__INIT;
    request.job = (char *)job;
    return list(contact, GW_METHOD_LIST_NODES, &request.base, &gw__node_status__descriptor, nodes,
                error);
}
