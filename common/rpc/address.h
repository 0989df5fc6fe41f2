/* HOST:PORT, as people write it: "10.0.0.7:7070", "[::1]:7070", "coordinator.example:7070". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

enum {
    GW_HOST_BYTES = 256,
    GW_ADDRESS_BYTES = GW_HOST_BYTES + 8
};

typedef struct gw_address {
    char host[GW_HOST_BYTES]; /* without brackets */
    uint16_t port;
} gw_address;

typedef struct gw_address_text {
    char text[GW_ADDRESS_BYTES];
} gw_address_text;

gw_status gw_address_parse(const char *text, gw_address *address, gw_error *error);
gw_address_text gw_address_format(const gw_address *address);

/* AF_INET or AF_INET6 for a numeric host, and AF_UNSPEC for a name. */
int gw_address_family(const gw_address *address);
bool gw_address_is_wildcard(const gw_address *address);
bool gw_address_is_loopback(const gw_address *address);

/* Refuses an address off this machine's loopback, unless plain text is allowed there. A name other
 * than localhost counts as off it: what it resolves to can change. */
gw_status gw_address_check_plain_text(const gw_address *address, bool insecure, gw_error *error);

/* Makes the host numeric, and checks that the address is this machine's and is free. */
gw_status gw_address_prepare_listen(gw_address *address, gw_error *error);

/* This machine's numeric address on the route to `peer`, with port 0. Sends nothing. */
gw_status gw_address_toward(const gw_address *peer, gw_address *local, gw_error *error);

/* A TCP socket that does not block and has begun to connect, or -1. Looking a name up may block. */
int gw_address_connect(const gw_address *address);
