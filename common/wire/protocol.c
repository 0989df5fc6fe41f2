#include "common/wire/protocol.h"

#include "common/base/memory.h"

_Static_assert((int)GW__CAUSE__CAUSE_FAILED == GW_FAILED, "causes are numbered like statuses");

Gw__Fault gw_fault_from_error(const gw_error *error) {
    Gw__Fault fault = GW__FAULT__INIT;
    fault.cause = (Gw__Cause)error->status;
    fault.message = (char *)error->message;
    return fault;
}

void gw_error_from_fault(gw_error *error, const Gw__Fault *fault) {
    bool known = fault && fault->cause > 0 && fault->cause <= GW__CAUSE__CAUSE_FAILED;
    gw_error_set(error, known ? (gw_status)fault->cause : GW_FAILED, "%s",
                 fault ? fault->message : "no reason was given");
}

Gw__NonFinite gw_non_finite_copy(const Gw__NonFinite *from) {
    Gw__NonFinite copy = GW__NON_FINITE__INIT;
    copy.slot = from->slot;
    copy.tensor = from->tensor;
    return copy;
}

void gw_commit_copy(Gw__Commit *to, Gw__NonFinite *storage, const Gw__Commit *from) {
    *to = *from;
    to->base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gw__commit__descriptor);
    if (from->non_finite) {
        *storage = gw_non_finite_copy(from->non_finite);
        to->non_finite = storage;
    }
}

void *gw_wire_copy(const ProtobufCMessage *message, gw_error *error) {
    uint8_t *bytes = gw_allocate(protobuf_c_message_get_packed_size(message), 1, error);
    if (!bytes)
        return NULL;
    size_t size = protobuf_c_message_pack(message, bytes);
    void *copy = protobuf_c_message_unpack(message->descriptor, NULL, size, bytes);
    free(bytes);
    if (!copy)
        gw_error_set(error, GW_EXHAUSTED, "out of memory: could not copy a %s message",
                     message->descriptor->short_name);
    return copy;
}

void gw_wire_free(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}
