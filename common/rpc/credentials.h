/* Credentials, as the rest of the RPC layer uses them. NULL stands for plain text throughout. */
#pragma once

#include "common/rpc/tcp.h"

/* A channel that connects only to a node of the same cluster. */
grpc_channel *gw_credentials_channel(gw_credentials *credentials, const char *target, gw_flow flow,
                                     gw_tcp_sockets *sockets);

/* A listener's credentials. It must keep them until its gRPC server has been destroyed. */
typedef struct gw_served_credentials {
    gw_credentials *credentials;
    uint64_t generation; /* of the files that gRPC has been given */
    bool meets_strangers;
} gw_served_credentials;

/* Only clients with a certificate from the cluster's CA get past the handshake; and those with none
 * at all, if it meets strangers. */
grpc_server_credentials *gw_credentials_serve(gw_served_credentials *served);

/* Checks a call that came over TLS. The message has the form of gw_certificate_check's. */
gw_status gw_credentials_check_caller(grpc_call *call, gw_roles roles, gw_error *error);

#define GW_BEARER_BYTES 64

/* Gives the number of headers that a call must send, 0 or 1. The caller owns the header's value. */
size_t gw_credentials_headers(const gw_credentials *credentials, grpc_metadata *header);

/* The bearer token in a call's headers; empty if there is none, or if it is too long. */
void gw_credentials_find_bearer(const grpc_metadata_array *headers, char bearer[GW_BEARER_BYTES]);

/* An OpenSSL client's context, to be freed; or NULL for credentials without files. Fails if the
 * files in use are no longer valid. */
struct ssl_ctx_st;
gw_status gw_credentials_load(gw_credentials *credentials, struct ssl_ctx_st **context,
                              gw_error *error);
