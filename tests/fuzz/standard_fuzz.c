/* The health and reflection services, with up to sixteen calls. */
#include "common/rpc/standard.h"
#include "grpc/health/v1/health.pb-c.h"
#include "grpc/reflection/v1/reflection.pb-c.h"
#include "tests/fuzz/network.h"

#define FILES_FIELD 4

typedef Grpc__Reflection__V1__ServerReflectionResponse reflection;

static gw_standard standard;

static void call(uint8_t who, gw_piece changes) {
    const gw_method *method = &gw_standard_methods[who % 4];
    gw_stream *ours = network_dial(method->path);
    if (ours)
        method->called(&standard, other_end(ours));
}

/* The server's end of a call, counting back from the newest. */
static gw_stream *end_of(uint8_t who) {
    if (network.count == 0)
        call(who, (gw_piece){0});
    return &network.ends[network.count - 1 - 2UL * who % network.count];
}

static void say(uint8_t who, gw_piece changes) {
    network_deliver(end_of(who), changes);
}

/* Two bits of `who` choose the call, and the others a question that has an answer. */
static void ask(uint8_t who, gw_piece changes) {
    static const char *const questions[] = {"\x3a\x00", "\x1a\x1dgradwire/v1/coordinator.proto",
                                            "\x22\x15gradwire.v1.Peer.Pull",
                                            "\x32\x10gradwire.v1.Plan"};
    const char *question = questions[who / 4 % 4];
    say(who % 4,
        concatenated((gw_piece){(const uint8_t *)question, 2U + (uint8_t)question[1]}, changes));
}

static void finish(uint8_t who, gw_piece changes) {
    const gw_stream *end = end_of(who);
    if (end->is_owned)
        end->handler->half_closed(end->context);
}

static void cut(uint8_t who, gw_piece changes) {
    end_of(who)->is_cut = true;
    network_end_if_due(end_of(who));
}

static void serve(uint8_t who, gw_piece changes) {
    gw_standard_set_serving(&standard, who % 2);
}

const move moves[] = {{call},
                      {say, &grpc__health__v1__health_check_request__descriptor},
                      {say, &grpc__reflection__v1__server_reflection_request__descriptor},
                      {ask, &grpc__reflection__v1__server_reflection_request__descriptor},
                      {finish},
                      {cut},
                      {serve}};
const size_t move_count = GW_COUNT(moves);

static void check_answer(const char *method, gw_piece bytes) {
    if (strstr(method, "Health")) {
        const Grpc__Health__V1__HealthCheckResponse *health =
            decoded(bytes, &grpc__health__v1__health_check_response__descriptor, NULL);
        GW_ASSERT(health->status != 0);
        REACHED("a change of health", !standard.is_serving && strstr(method, "Watch"));
        return;
    }
    const reflection *answer =
        decoded(bytes, &grpc__reflection__v1__server_reflection_response__descriptor, NULL);
    GW_ASSERT(answer->message_response_case != 0);
    REACHED("a file with its imports",
            answer->message_response_case == FILES_FIELD &&
                answer->file_descriptor_response->n_file_descriptor_proto > 1);
}

static void read_answers(void) {
    size_t open = 0;
    for (gw_stream *end = network.ends; end < network.ends + network.count; end += 2) {
        while (end->inbox)
            check_answer(end->method, network_take(end, false));
        open += other_end(end)->is_owned;
    }
    GW_ASSERT(open == standard.call_count);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    gw_standard_init(&standard, (gw_method[]){{GW_METHOD_PULL}, {0}});
    play_script(bytes, size, read_answers);
    gw_standard_close(&standard);
    network_clear();
    return 0;
}
