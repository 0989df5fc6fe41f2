/* The services that every listener has beside its own: health and reflection. Owned by the loop's
 * thread. */
#pragma once

#include "common/rpc/listener.h"

enum {
    GW_SERVICE_LIMIT = 8,
    GW_SERVICE_NAME_BYTES = 64
};

typedef struct gw_service_list {
    char names[GW_SERVICE_LIMIT][GW_SERVICE_NAME_BYTES];
    size_t count;
} gw_service_list;

typedef struct gw_standard {
    gw_service_list services;
    bool is_serving;
    struct gw_standard_call *calls; /* the open calls, the oldest first */
    size_t call_count;
} gw_standard;

/* Their context is a gw_standard. */
extern const gw_method gw_standard_methods[];

/* `own` are the listener's other methods. */
void gw_standard_init(gw_standard *standard, const gw_method *own);
void gw_standard_set_serving(gw_standard *standard, bool is_serving);
void gw_standard_close(gw_standard *standard);

/* Answers one reflection request. The answer is valid only during the call of `send`. */
gw_status gw_reflect(const gw_service_list *services, gw_reader question,
                     void (*send)(void *context, const ProtobufCMessage *answer), void *context,
                     gw_error *error);
