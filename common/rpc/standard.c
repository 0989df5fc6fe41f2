#include "common/rpc/standard.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/rpc/internal.h"
#include "grpc/health/v1/health.pb-c.h"

enum {
    CALL_LIMIT = 128,
    REQUEST_LIMIT_BYTES = 4096,
    ANSWERS_LIMIT_BYTES = 2 * GW_MIB /* for one call, whose client may never read them */
};

#define HEALTH(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

typedef struct gw_standard_call gw_standard_call;

/* If it succeeds, the call may have ended. */
typedef gw_status answerer(gw_standard_call *call, gw_reader packed, gw_error *error);

struct gw_standard_call {
    gw_standard *standard;
    gw_stream *stream;
    answerer *answer;
    bool has_asked, is_watching;
    size_t sent_bytes;
    gw_standard_call *next;
};

static void forget(void *context, const gw_error *why) {
    gw_standard_call *gone = context, **link = &gone->standard->calls;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    gone->standard->call_count--;
    free(gone);
}

static void end(gw_standard_call *call, const gw_error *why) {
    gw_stream_close(call->stream, why);
    forget(call, NULL);
}

static bool has_service(const gw_service_list *services, const char *name) {
    for (size_t i = 0; i < services->count; i++)
        if (strcmp(services->names[i], name) == 0)
            return true;
    return false;
}

static gw_status read_service(gw_standard_call *call, gw_reader packed, bool *is_known,
                              gw_error *error) {
    gw_arena arena;
    gw_arena_init(&arena);
    const Grpc__Health__V1__HealthCheckRequest *request =
        gw_unpack(packed, &grpc__health__v1__health_check_request__descriptor, &arena, NULL, error);
    *is_known = request &&
                (!request->service[0] || has_service(&call->standard->services, request->service));
    gw_arena_clear(&arena);
    return request ? GW_OK : gw_error_status(error);
}

static void send_health(gw_standard_call *call, bool is_known) {
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = !is_known                    ? HEALTH(SERVICE_UNKNOWN)
                      : call->standard->is_serving ? HEALTH(SERVING)
                                                   : HEALTH(NOT_SERVING);
    gw_stream_send(call->stream, &response.base, NULL);
}

static gw_status check(gw_standard_call *call, gw_reader packed, gw_error *error) {
    bool is_known;
    GW_TRY(read_service(call, packed, &is_known, error));
    if (is_known) {
        send_health(call, true);
        end(call, NULL);
    } else {
        gw_stream_close_as(call->stream, GRPC_STATUS_NOT_FOUND,
                           "this kind of node has no such service");
        forget(call, NULL);
    }
    return GW_OK;
}

static gw_status watch(gw_standard_call *call, gw_reader packed, gw_error *error) {
    if (call->has_asked)
        return gw_fail(error, GW_INVALID, "Watch takes one request");
    call->has_asked = true;
    GW_TRY(read_service(call, packed, &call->is_watching, error));
    send_health(call, call->is_watching);
    return GW_OK;
}

static void send_reflection(void *context, const ProtobufCMessage *answer) {
    gw_standard_call *call = context;
    size_t size = protobuf_c_message_get_packed_size(answer);
    call->sent_bytes += GW_MAX(size, GW_KIB); /* a small answer takes that much in a queue */
    gw_stream_send(call->stream, answer, NULL);
}

static gw_status reflect(gw_standard_call *call, gw_reader packed, gw_error *error) {
    if (call->sent_bytes > ANSWERS_LIMIT_BYTES)
        return gw_fail(error, GW_EXHAUSTED, "this call has had %s of answers: make another",
                       gw_bytes_text(ANSWERS_LIMIT_BYTES).text);
    return gw_reflect(&call->standard->services, packed, send_reflection, call, error);
}

static void received(void *context, gw_message *message) {
    gw_standard_call *call = context;
    gw_reader packed = gw_message_reader(message);
    gw_error error = {GW_EXHAUSTED, "the request is over the limit of 4 KiB"};
    if (packed.remaining > REQUEST_LIMIT_BYTES || call->answer(call, packed, &error))
        end(call, &error);
    gw_message_release(message);
}

static void has_no_more_questions(void *context) {
    gw_standard_call *call = context;
    if (call->answer == reflect)
        end(call, NULL);
}

/* The oldest call makes room, so that idle ones cannot keep a probe out. */
static void make_room(gw_standard *standard) {
    gw_standard_call *oldest = standard->calls;
    standard->calls = oldest->next;
    standard->call_count--;
    gw_stream_abort(oldest->stream);
    free(oldest);
}

static void accept_call(gw_standard *standard, gw_stream *stream, answerer *answer) {
    static const gw_stream_handler handler = {received, forget, has_no_more_questions};
    gw_standard_call *call, **link = &standard->calls;
    gw_error error;
    if (GW_NEW(call, 1, &error) != GW_OK) {
        gw_stream_close(stream, &error);
        return;
    }
    if (standard->calls && standard->call_count == CALL_LIMIT)
        make_room(standard);
    while (*link)
        link = &(*link)->next;
    *call = (gw_standard_call){standard, stream, answer};
    *link = call;
    standard->call_count++;
    gw_stream_handle(stream, &handler, call);
}

static void check_called(void *standard, gw_stream *stream) {
    accept_call(standard, stream, check);
}

static void watch_called(void *standard, gw_stream *stream) {
    accept_call(standard, stream, watch);
}

static void reflect_called(void *standard, gw_stream *stream) {
    accept_call(standard, stream, reflect);
}

const gw_method gw_standard_methods[] = {
    {"/grpc.health.v1.Health/Check", check_called, GW_EITHER_ROLE},
    {"/grpc.health.v1.Health/Watch", watch_called, GW_EITHER_ROLE},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", reflect_called, GW_EITHER_ROLE},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", reflect_called,
     GW_EITHER_ROLE},
    {0}};

static void list_services(gw_service_list *services, const gw_method *methods) {
    for (const gw_method *method = methods; method->path; method++) {
        char name[GW_SERVICE_NAME_BYTES];
        gw_format(name, sizeof name, "%.*s", (int)strcspn(method->path + 1, "/"), method->path + 1);
        if (has_service(services, name))
            continue;
        GW_ASSERT(services->count < GW_SERVICE_LIMIT);
        memcpy(services->names[services->count++], name, sizeof name);
    }
}

void gw_standard_init(gw_standard *standard, const gw_method *own) {
    *standard = (gw_standard){.is_serving = true};
    list_services(&standard->services, own);
    list_services(&standard->services, gw_standard_methods);
}

void gw_standard_set_serving(gw_standard *standard, bool is_serving) {
    if (standard->is_serving == is_serving)
        return;
    standard->is_serving = is_serving;
    for (gw_standard_call *call = standard->calls; call; call = call->next)
        if (call->is_watching)
            send_health(call, true);
}

void gw_standard_close(gw_standard *standard) {
    gw_standard_set_serving(standard, false);
    for (gw_standard_call *call; (call = standard->calls); free(call)) {
        standard->calls = call->next;
        gw_stream_close(call->stream, &(gw_error){GW_UNREACHABLE, "it shut down"});
    }
    standard->call_count = 0;
}
