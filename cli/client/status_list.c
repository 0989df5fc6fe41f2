#include "cli/client/status_list.h"

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/protocol.h"

#define LIST_LIMIT_BYTES (256 * GW_MIB)

void gw_status_list_clear(gw_status_list *list) {
    for (size_t i = 0; i < list->count; i++)
        gw_wire_free(list->items[i]);
    free(list->items);
    *list = (gw_status_list){0};
}

static void begin(void *list) {
    gw_status_list_clear(list);
}

static gw_status add(void *context, const void *answer, gw_error *error) {
    gw_status_list *list = context;
    const ProtobufCMessage *message = answer;
    list->bytes +=
        message->descriptor->sizeof_message + protobuf_c_message_get_packed_size(message);
    if (list->bytes > LIST_LIMIT_BYTES)
        return gw_fail(error, GW_EXHAUSTED, "the coordinator's list is longer than %s",
                       gw_bytes_text(LIST_LIMIT_BYTES).text);
    GW_TRY(gw_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items, error));
    void *copy = gw_wire_copy(message, error);
    if (!copy)
        return GW_EXHAUSTED;
    list->items[list->count++] = copy;
    return GW_OK;
}

static gw_status fetch_list(gw_channel *channel, const char *method,
                            const ProtobufCMessage *request, const ProtobufCMessageDescriptor *type,
                            gw_status_list *list, gw_error *error) {
    gw_status_list fresh = {0};
    gw_query query = {method, request, type, add, &fresh, .begin = begin, .is_list = true};
    gw_status status = gw_channel_call(channel, &query, error);
    gw_status_list_clear(status == GW_OK ? list : &fresh);
    if (status == GW_OK)
        *list = fresh;
    return status;
}

gw_status gw_list_jobs(gw_channel *channel, gw_status_list *jobs, gw_error *error) {
    Gw__ListJobsRequest request = GW__LIST_JOBS_REQUEST__INIT;
    return fetch_list(channel, GW_METHOD_LIST_JOBS, &request.base, &gw__job_status__descriptor,
                      jobs, error);
}

gw_status gw_list_nodes(gw_channel *channel, const char *job, gw_status_list *nodes,
                        gw_error *error) {
    Gw__ListNodesRequest request = GW__LIST_NODES_REQUEST__INIT;
    request.job = (char *)job;
    return fetch_list(channel, GW_METHOD_LIST_NODES, &request.base, &gw__node_status__descriptor,
                      nodes, error);
}
