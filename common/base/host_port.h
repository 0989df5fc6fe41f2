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
