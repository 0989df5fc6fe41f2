#include "common/rpc/standard.h"
#include "tests/fuzz/fuzz.h"

/* An answer echoes its question, and adds no more than all the descriptors. */
static void check_answer(void *answers, const ProtobufCMessage *answer) {
    GW_ASSERT(protobuf_c_message_check(answer));
    GW_ASSERT(protobuf_c_message_get_packed_size(answer) < GW_MIB / 4);
    ++*(int *)answers;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static const gw_service_list services = {{"gradwire.v1.Peer", "grpc.health.v1.Health"}, 2};
    gw_piece parts[] = {{bytes, size / 3}, {bytes + size / 3, size - size / 3}};
    gw_error error = {0};
    int answers = 0;
    gw_status status = gw_reflect(&services, (gw_reader){parts, .remaining = size}, check_answer,
                                  &answers, &error);
    GW_ASSERT(answers == is_accepted(status, &error));
    return 0;
}
