#include "common/rpc/standard.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/rpc/internal.h"
#include "grpc/health/v1/health.pb-c.h"

enum {
    VISIT_LIMIT = 128,
    QUESTION_LIMIT_BYTES = 4096,
    ANSWERS_LIMIT_BYTES = 2 * GW_MIB /* of one call, which may never read them */
};

#define HEALTH(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

typedef struct gw_visit gw_visit;

/* After it the visit may have ended, unless it failed. */
typedef gw_status answerer(gw_visit *visit, gw_reader question, gw_error *error);

struct gw_visit {
    gw_standard *standard;
    gw_stream *stream;
    answerer *answer;
    bool has_asked, is_watching;
    size_t sent_bytes;
    gw_visit *next;
};

static void forget(void *context, const gw_error *why) {
    gw_visit *gone = context, **link = &gone->standard->visits;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    gone->standard->visit_count--;
    free(gone);
}

static void end(gw_visit *visit, const gw_error *why) {
    gw_stream_close(visit->stream, why);
    forget(visit, NULL);
}

static bool has_service(const gw_service_list *services, const char *name) {
    for (size_t i = 0; i < services->count; i++)
        if (strcmp(services->names[i], name) == 0)
            return true;
    return false;
}

static gw_status read_service(gw_visit *visit, gw_reader question, bool *is_known,
                              gw_error *error) {
    gw_arena arena;
    gw_arena_init(&arena);
    const Grpc__Health__V1__HealthCheckRequest *request = gw_unpack(
        question, &grpc__health__v1__health_check_request__descriptor, &arena, NULL, error);
    *is_known = request &&
                (!request->service[0] || has_service(&visit->standard->services, request->service));
    gw_arena_clear(&arena);
    return request ? GW_OK : gw_error_status(error);
}

static void send_health(gw_visit *visit, bool is_known) {
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = !is_known                     ? HEALTH(SERVICE_UNKNOWN)
                      : visit->standard->is_serving ? HEALTH(SERVING)
                                                    : HEALTH(NOT_SERVING);
    gw_stream_send(visit->stream, &response.base, NULL);
}

static gw_status check(gw_visit *visit, gw_reader question, gw_error *error) {
    bool is_known;
    GW_TRY(read_service(visit, question, &is_known, error));
    if (is_known) {
        send_health(visit, true);
        end(visit, NULL);
    } else {
        gw_stream_close_as(visit->stream, GRPC_STATUS_NOT_FOUND,
                           "this kind of node has no such service");
        forget(visit, NULL);
    }
    return GW_OK;
}

static gw_status watch(gw_visit *visit, gw_reader question, gw_error *error) {
    if (visit->has_asked)
        return gw_fail(error, GW_INVALID, "Watch takes one request");
    visit->has_asked = true;
    GW_TRY(read_service(visit, question, &visit->is_watching, error));
    send_health(visit, visit->is_watching);
    return GW_OK;
}

static void send_reflection(void *context, const ProtobufCMessage *answer) {
    gw_visit *visit = context;
    size_t size = protobuf_c_message_get_packed_size(answer);
    visit->sent_bytes += GW_MAX(size, GW_KIB); /* a small one takes that much in a queue */
    gw_stream_send(visit->stream, answer, NULL);
}

static gw_status reflect(gw_visit *visit, gw_reader question, gw_error *error) {
    if (visit->sent_bytes > ANSWERS_LIMIT_BYTES)
        return gw_fail(error, GW_EXHAUSTED, "this call has had %s of answers: make another",
                       gw_bytes_text(ANSWERS_LIMIT_BYTES).text);
    return gw_reflect(&visit->standard->services, question, send_reflection, visit, error);
}

static void received(void *context, gw_message *message) {
    gw_visit *visit = context;
    gw_reader question = gw_message_reader(message);
    gw_error error = {GW_EXHAUSTED, "the request is over the limit of 4 KiB"};
    if (question.remaining > QUESTION_LIMIT_BYTES || visit->answer(visit, question, &error))
        end(visit, &error);
    gw_message_release(message);
}

static void has_no_more_questions(void *context) {
    gw_visit *visit = context;
    if (visit->answer == reflect)
        end(visit, NULL);
}

/* The oldest call makes room, so that idle ones cannot keep a probe out. */
static void make_room(gw_standard *standard) {
    gw_visit *oldest = standard->visits;
    standard->visits = oldest->next;
    standard->visit_count--;
    gw_stream_abort(oldest->stream);
    free(oldest);
}

static void accept_visit(gw_standard *standard, gw_stream *stream, answerer *answer) {
    static const gw_stream_handler handler = {received, forget, has_no_more_questions};
    gw_visit *visit, **link = &standard->visits;
    gw_error error;
    if (GW_NEW(visit, 1, &error) != GW_OK) {
        gw_stream_close(stream, &error);
        return;
    }
    if (standard->visits && standard->visit_count == VISIT_LIMIT)
        make_room(standard);
    while (*link)
        link = &(*link)->next;
    *visit = (gw_visit){standard, stream, answer};
    *link = visit;
    standard->visit_count++;
    gw_stream_handle(stream, &handler, visit);
}

static void check_called(void *standard, gw_stream *stream) {
    accept_visit(standard, stream, check);
}

static void watch_called(void *standard, gw_stream *stream) {
    accept_visit(standard, stream, watch);
}

static void reflect_called(void *standard, gw_stream *stream) {
    accept_visit(standard, stream, reflect);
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
    for (gw_visit *visit = standard->visits; visit; visit = visit->next)
        if (visit->is_watching)
            send_health(visit, true);
}

void gw_standard_close(gw_standard *standard) {
    gw_standard_set_serving(standard, false);
    for (gw_visit *visit; (visit = standard->visits); free(visit)) {
        standard->visits = visit->next;
        gw_stream_close(visit->stream, &(gw_error){GW_UNREACHABLE, "it shut down"});
    }
    standard->visit_count = 0;
}
