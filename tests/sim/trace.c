#include "tests/sim/trace.h"

#include <string.h>

#include "common/base/text.h"

enum {
    LINE_BYTES = 600,
    PART_LIMIT = 8
};

static bool is_idle_talk(const ProtobufCMessage *message) {
    const Gw__NodeMessage *from_node = (const void *)message;
    const Gw__CoordinatorMessage *to_node = (const void *)message;
    if (message->descriptor == &gw__node_message__descriptor)
        return from_node->kind_case == GW__NODE_MESSAGE__KIND_HEARTBEAT &&
               from_node->heartbeat->n_broken_links == 0;
    if (message->descriptor == &gw__coordinator_message__descriptor)
        return to_node->kind_case == GW__COORDINATOR_MESSAGE__KIND_HEARTBEAT;
    return protobuf_c_message_get_packed_size(message) == 0;
}

/* Ids and hashes are cut short. */
static void add_field(char *line, const ProtobufCFieldDescriptor *field, const void *value) {
    uint64_t number = 0;
    if (field->type == PROTOBUF_C_TYPE_STRING && **(char *const *)value)
        gw_append(line, LINE_BYTES, " %s='%s'", field->name, *(char *const *)value);
    if (field->type == PROTOBUF_C_TYPE_UINT64 || field->type == PROTOBUF_C_TYPE_FIXED64)
        memcpy(&number, value, sizeof(uint64_t));
    if (field->type == PROTOBUF_C_TYPE_UINT32 || field->type == PROTOBUF_C_TYPE_BOOL ||
        field->type == PROTOBUF_C_TYPE_ENUM)
        memcpy(&number, value, sizeof(uint32_t));
    if (field->type == PROTOBUF_C_TYPE_ENUM)
        gw_append(line, LINE_BYTES, " %s",
                  protobuf_c_enum_descriptor_get_value(field->descriptor, (int)number)->name);
    else if (number)
        gw_append(line, LINE_BYTES, " %s=%" PRIu64, field->name, number % 1000000);
}

static void print_message(const sim_process *to, const sim_process *from,
                          const ProtobufCMessage *message) {
    const ProtobufCMessage *parts[PART_LIMIT] = {message};
    char line[LINE_BYTES] = "";
    for (size_t i = 0, count = !is_idle_talk(message); i < count; i++) {
        const ProtobufCMessageDescriptor *type = parts[i]->descriptor;
        gw_append(line, LINE_BYTES, " %s", type->short_name);
        for (const ProtobufCFieldDescriptor *field = type->fields;
             field < type->fields + type->n_fields; field++) {
            const char *base = (const char *)parts[i];
            const void *value = base + field->offset;
            if (field->label == PROTOBUF_C_LABEL_REPEATED ||
                (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
                 *(const uint32_t *)(base + field->quantifier_offset) != field->id))
                continue;
            if (field->type != PROTOBUF_C_TYPE_MESSAGE)
                add_field(line, field, value);
            else if (*(void *const *)value && count < PART_LIMIT)
                parts[count++] = *(const ProtobufCMessage *const *)value;
        }
    }
    if (line[0])
        sim_print(to, "from %s:%s", from->name, line);
}

static const ProtobufCMessageDescriptor *type_received_at(const gw_stream *to) {
    if (strcmp(to->method, GW_METHOD_ATTEND) == 0)
        return to->is_client ? &gw__coordinator_message__descriptor : &gw__node_message__descriptor;
    if (strcmp(to->method, GW_METHOD_EXCHANGE) == 0)
        return to->is_client ? &gw__result__descriptor : &gw__contribution__descriptor;
    return to->is_client ? &gw__identity__descriptor : &gw__identify_request__descriptor;
}

void sim_trace_message(const gw_stream *to, gw_piece packed) {
    gw_arena arena;
    gw_arena_init(&arena);
    print_message(to->owner, to->far->owner, sim_unpack(packed, type_received_at(to), &arena));
    gw_arena_clear(&arena);
}
