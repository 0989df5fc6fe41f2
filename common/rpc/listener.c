#include "common/rpc/listener.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/rpc/credentials.h"
#include "common/rpc/standard.h"
#include "common/rpc/user_check.h"

struct gw_listener {
    gw_loop *loop;
    grpc_server *server;
    gw_served_credentials tls;
    gw_address address;
    gw_security security;
    unsigned waiting_arrivals;
    const gw_method *methods;
    void *context;
    gw_standard standard;

    /* A gRPC server that has started takes no further address, so a move opens a second listener.
     * The first one answers for the health of both. */
    gw_listener *first, *second; /* the former may be this one, and the latter NULL */

    bool closing, shut_down, awaiting_call;
    gw_operation on_call, on_shutdown;
    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array metadata;
};

/* A call from which nothing is read until its user has been checked. */
typedef struct arrival {
    gw_listener *listener;
    grpc_call *call;
    const gw_method *method;
    void *context;
    gw_user_check user_check;
    char bearer[GW_BEARER_BYTES];
} arrival;

static void destroy_if_done(gw_listener *listener) {
    if (!listener->shut_down || listener->awaiting_call || listener->waiting_arrivals > 0)
        return;
    grpc_server_destroy(listener->server);
    gw_credentials_release(listener->tls.credentials);
    listener->loop->listeners--;
    free(listener);
}

static void await_call(gw_listener *listener) {
    grpc_call_details_init(&listener->details);
    grpc_metadata_array_init(&listener->metadata);
    listener->awaiting_call = true;
    GW_ASSERT(grpc_server_request_call(listener->server, &listener->call, &listener->details,
                                       &listener->metadata, listener->loop->queue,
                                       listener->loop->queue, &listener->on_call) == GRPC_CALL_OK);
}

static const gw_method *find_method(const gw_method *method, grpc_slice path) {
    while (method->path && grpc_slice_str_cmp(path, method->path) != 0)
        method++;
    return method;
}

/* Takes ownership of the call. */
static void dispatch(const arrival *arrived) {
    gw_listener *listener = arrived->listener;
    const gw_method *method = arrived->method;
    const gw_error *verdict = &arrived->user_check.verdict;
    gw_stream *stream =
        gw_stream_accept(listener->loop, listener->tls.credentials, arrived->call, arrived->bearer);
    gw_error refusal;
    if (!stream)
        return;
    if (verdict->status == GW_INVALID) {
        gw_stream_close_as(stream, GRPC_STATUS_PERMISSION_DENIED, verdict->message);
    } else if (verdict->status != GW_OK) {
        gw_stream_close(stream, verdict);
    } else if (!method->path) {
        grpc_call_cancel_with_status(arrived->call, GRPC_STATUS_UNIMPLEMENTED,
                                     "this kind of node has no such method", NULL);
        gw_stream_abort(stream);
    } else if (gw_stream_authorize(stream, method->callers, &refusal) != GW_OK) {
        gw_stream_close(stream, &refusal);
    } else if (listener->closing) {
        gw_stream_abort(stream);
    } else {
        method->called(arrived->context, stream);
    }
}

static void caller_checked(void *context) {
    arrival *arrived = context;
    gw_listener *listener = arrived->listener;
    dispatch(arrived);
    free(arrived);
    listener->waiting_arrivals--;
    destroy_if_done(listener);
}

static void take_call(gw_listener *listener) {
    arrival *arrived;
    gw_error ignored; /* the caller sees its call cancelled */
    if (GW_NEW(arrived, 1, &ignored) != GW_OK) {
        grpc_call_unref(listener->call);
        return;
    }
    *arrived = (arrival){listener,
                         listener->call,
                         find_method(listener->methods, listener->details.method),
                         listener->context,
                         {listener->loop, &listener->security.allowed, {caller_checked, arrived}}};
    gw_credentials_find_bearer(&listener->metadata, arrived->bearer);
    if (!arrived->method->path) {
        arrived->method = find_method(gw_standard_methods, listener->details.method);
        arrived->context = &listener->first->standard;
    }
    gw_address caller = gw_rpc_peer(arrived->call);
    if (!listener->security.tls && !listener->security.insecure &&
        !gw_user_check_caller(&arrived->user_check, &caller, &listener->address)) {
        listener->waiting_arrivals++;
        return;
    }
    dispatch(arrived);
    free(arrived);
}

static void call_arrived(void *context, bool succeeded) {
    gw_listener *listener = context;
    if (succeeded)
        take_call(listener);
    listener->awaiting_call = false;
    grpc_call_details_destroy(&listener->details);
    grpc_metadata_array_destroy(&listener->metadata);
    if (listener->closing)
        destroy_if_done(listener);
    else
        await_call(listener);
}

static void shutdown_completed(void *context, bool succeeded) {
    gw_listener *listener = context;
    listener->shut_down = true;
    destroy_if_done(listener);
}

static grpc_server *create_server(gw_flow flow) {
    grpc_arg items[GW_ARGUMENT_LIMIT];
    grpc_channel_args all = gw_rpc_channel_arguments(flow, items);
    all.num_args += gw_tcp_server_argument(&items[all.num_args]);
    return grpc_server_create(&all, NULL);
}

gw_status gw_listener_open(gw_loop *loop, gw_security security, gw_address *address, gw_flow flow,
                           const gw_method *methods, void *context, gw_listener **out,
                           gw_error *error) {
    GW_TRY(gw_security_check(security, address, error));
    GW_TRY(gw_address_prepare_listen(address, error));
    gw_listener *listener;
    GW_TRY(GW_NEW(listener, 1, error));
    *listener = (gw_listener){.loop = loop,
                              .server = create_server(flow),
                              .tls = {security.tls, .meets_strangers = security.meets_strangers},
                              .security = security,
                              .first = listener,
                              .methods = methods,
                              .context = context,
                              .on_call = {call_arrived, listener},
                              .on_shutdown = {shutdown_completed, listener}};
    gw_standard_init(&listener->standard, methods);
    grpc_server_register_completion_queue(listener->server, loop->queue, NULL);
    grpc_server_credentials *credentials = gw_credentials_serve(&listener->tls);
    gw_address_text text = gw_address_format(address);
    int port = grpc_server_add_http2_port(listener->server, text.text, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0) {
        grpc_server_destroy(listener->server);
        free(listener);
        return gw_fail(error, GW_INVALID, "could not listen on %s", text.text);
    }
    address->port = (uint16_t)port;
    listener->address = *address;
    gw_credentials_hold(security.tls);
    grpc_server_start(listener->server);
    loop->listeners++;
    await_call(listener);
    *out = listener;
    return GW_OK;
}

static void shut_down(gw_listener *listener) {
    if (!listener)
        return;
    listener->closing = true;
    listener->first = listener; /* the first may be freed before this one is */
    gw_standard_close(&listener->standard);
    grpc_server_shutdown_and_notify(listener->server, listener->loop->queue,
                                    &listener->on_shutdown);
    grpc_server_cancel_all_calls(listener->server);
}

gw_status gw_listener_move(gw_listener *listener, gw_address *address, gw_error *error) {
    gw_listener *second = NULL;
    if (strcmp(address->host, listener->address.host) == 0) {
        *address = listener->address;
    } else {
        GW_TRY(gw_listener_open(listener->loop, listener->security, address, gw_flow_at(address),
                                listener->methods, listener->context, &second, error));
        second->first = listener;
    }
    shut_down(listener->second);
    listener->second = second;
    return GW_OK;
}

void gw_listener_set_serving(gw_listener *listener, bool is_serving) {
    gw_standard_set_serving(&listener->standard, is_serving);
}

bool gw_listener_is_serving(const gw_listener *listener) {
    return listener->standard.is_serving;
}

void gw_listener_close(gw_listener *listener) {
    if (listener)
        shut_down(listener->second);
    shut_down(listener);
}
