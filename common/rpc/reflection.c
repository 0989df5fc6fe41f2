/* Answers from the descriptors that protoc made of the .proto files when this was built. */
#include <string.h>

#include "common/rpc/internal.h"
#include "common/rpc/standard.h"
#include "grpc/outline.pb-c.h"
#include "grpc/reflection/v1/reflection.pb-c.h"

enum {
    FILE_LIMIT = 16
};

#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define TELLS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

extern const unsigned char gw_descriptors[];
extern const size_t gw_descriptors_size;

typedef Grpc__Reflection__V1__ServerReflectionRequest request;

typedef struct catalogue {
    const Outline__FileSet *packed;
    const Outline__File *files[FILE_LIMIT];
    size_t count;
} catalogue;

/* A response, and all that it may point to. */
typedef struct reply {
    Grpc__Reflection__V1__ServerReflectionResponse response;
    Grpc__Reflection__V1__ListServiceResponse list;
    Grpc__Reflection__V1__ServiceResponse services[GW_SERVICE_LIMIT], *listed[GW_SERVICE_LIMIT];
    Grpc__Reflection__V1__FileDescriptorResponse files;
    ProtobufCBinaryData descriptors[FILE_LIMIT];
    Grpc__Reflection__V1__ExtensionNumberResponse extensions;
    Grpc__Reflection__V1__ErrorResponse refusal;
} reply;

static void *unpack_piece(gw_piece piece, const ProtobufCMessageDescriptor *type, gw_arena *arena,
                          gw_error *error) {
    return gw_unpack(gw_reader_of(&piece), type, arena, NULL, error);
}

static gw_status read_catalogue(catalogue *all, gw_arena *arena, gw_error *error) {
    all->packed = unpack_piece((gw_piece){gw_descriptors, gw_descriptors_size},
                               &outline__file_set__descriptor, arena, error);
    if (!all->packed)
        return gw_error_status(error);
    GW_ASSERT(all->packed->n_files <= FILE_LIMIT);
    for (all->count = 0; all->count < all->packed->n_files; all->count++) {
        ProtobufCBinaryData bytes = all->packed->files[all->count];
        all->files[all->count] = unpack_piece((gw_piece){bytes.data, bytes.len},
                                              &outline__file__descriptor, arena, error);
        if (!all->files[all->count])
            return gw_error_status(error);
    }
    return GW_OK;
}

/* Runs at the first request. The result lasts as long as the process. */
static struct {
    catalogue all;
    gw_arena arena;
    gw_error fault;
} loaded;

static void load_catalogue(void) {
    gw_arena_init(&loaded.arena);
    read_catalogue(&loaded.all, &loaded.arena, &loaded.fault);
}

/* What follows `scope` in a dotted name, with the dot; or NULL if it does not lie in that scope. */
static const char *within(const char *name, const char *scope) {
    size_t length = strlen(scope);
    return strncmp(name, scope, length) == 0 && (!name[length] || name[length] == '.')
               ? name + length
               : NULL;
}

static bool lies_in_any(const char *name, Outline__Definition *const *definitions, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (within(name, definitions[i]->name))
            return true;
    return false;
}

/* A field or a method is found by its message or service, in which the client then looks for it. */
static bool defines(const Outline__File *file, const char *symbol) {
    const char *rest = within(symbol, file->package);
    return rest && *rest &&
           (lies_in_any(rest + 1, file->messages, file->n_messages) ||
            lies_in_any(rest + 1, file->enums, file->n_enums) ||
            lies_in_any(rest + 1, file->services, file->n_services));
}

static bool is_named(const Outline__File *file, const char *name) {
    return strcmp(file->name, name) == 0;
}

/* Returns the number of files if none matches. */
static size_t find(const catalogue *all, bool (*matches)(const Outline__File *, const char *),
                   const char *text) {
    size_t index = 0;
    while (index < all->count && !matches(all->files[index], text))
        index++;
    return index;
}

static void refuse(reply *out, grpc_status_code code, const char *why) {
    grpc__reflection__v1__error_response__init(&out->refusal);
    out->refusal.error_code = (int32_t)code;
    out->refusal.error_message = (char *)why;
    out->response.message_response_case = TELLS(ERROR_RESPONSE);
    out->response.error_response = &out->refusal;
}

/* A file stands after its imports, so one pass backward finds them all. */
static void give_file(reply *out, const catalogue *all, size_t asked) {
    if (asked == all->count) {
        refuse(out, GRPC_STATUS_NOT_FOUND, "the protocol has no such file or symbol");
        return;
    }
    bool is_wanted[FILE_LIMIT + 1] = {0};
    is_wanted[asked] = true;
    grpc__reflection__v1__file_descriptor_response__init(&out->files);
    out->files.file_descriptor_proto = out->descriptors;
    for (size_t index = asked + 1; index-- > 0;) {
        if (!is_wanted[index])
            continue;
        out->descriptors[out->files.n_file_descriptor_proto++] = all->packed->files[index];
        for (size_t i = 0; i < all->files[index]->n_imports; i++)
            is_wanted[find(all, is_named, all->files[index]->imports[i])] = true;
    }
    out->response.message_response_case = TELLS(FILE_DESCRIPTOR_RESPONSE);
    out->response.file_descriptor_response = &out->files;
}

static void give_services(reply *out, const gw_service_list *services) {
    grpc__reflection__v1__list_service_response__init(&out->list);
    for (size_t i = 0; i < services->count; i++) {
        out->listed[i] = &out->services[i];
        grpc__reflection__v1__service_response__init(out->listed[i]);
        out->listed[i]->name = (char *)services->names[i];
    }
    out->list.service = out->listed;
    out->list.n_service = services->count;
    out->response.message_response_case = TELLS(LIST_SERVICES_RESPONSE);
    out->response.list_services_response = &out->list;
}

static void give_no_extensions(reply *out, const catalogue *all, char *type) {
    if (find(all, defines, type) == all->count) {
        refuse(out, GRPC_STATUS_NOT_FOUND, "the protocol has no such message");
        return;
    }
    grpc__reflection__v1__extension_number_response__init(&out->extensions);
    out->extensions.base_type_name = type;
    out->response.message_response_case = TELLS(ALL_EXTENSION_NUMBERS_RESPONSE);
    out->response.all_extension_numbers_response = &out->extensions;
}

static void answer(reply *out, const catalogue *all, const gw_service_list *services,
                   request *asked) {
    grpc__reflection__v1__server_reflection_response__init(&out->response);
    out->response.valid_host = asked->host;
    out->response.original_request = asked;
    if (asked->message_request_case == ASKS(LIST_SERVICES))
        give_services(out, services);
    else if (asked->message_request_case == ASKS(FILE_BY_FILENAME))
        give_file(out, all, find(all, is_named, asked->file_by_filename));
    else if (asked->message_request_case == ASKS(FILE_CONTAINING_SYMBOL))
        give_file(out, all, find(all, defines, asked->file_containing_symbol));
    else if (asked->message_request_case == ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE))
        give_no_extensions(out, all, asked->all_extension_numbers_of_type);
    else if (asked->message_request_case == ASKS(FILE_CONTAINING_EXTENSION))
        refuse(out, GRPC_STATUS_NOT_FOUND, "the protocol has no extensions");
    else
        refuse(out, GRPC_STATUS_INVALID_ARGUMENT, "the request asks for nothing");
}

gw_status gw_reflect(const gw_service_list *services, gw_reader question,
                     void (*send)(void *context, const ProtobufCMessage *answer), void *context,
                     gw_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_catalogue);
    if (loaded.fault.status != GW_OK)
        return (*error = loaded.fault).status;
    gw_arena arena;
    gw_arena_init(&arena);
    request *asked =
        gw_unpack(question, &grpc__reflection__v1__server_reflection_request__descriptor, &arena,
                  NULL, error);
    if (asked) {
        reply out;
        answer(&out, &loaded.all, services, asked);
        send(context, &out.response.base);
    }
    gw_arena_clear(&arena);
    return asked ? GW_OK : gw_error_status(error);
}
