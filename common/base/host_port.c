#include "common/base/host_port.h"

#include <arpa/inet.h>
#include <string.h>

#include "common/base/text.h"

int gw_address_family(const gw_address *address) {
    struct in6_addr binary;
    return inet_pton(AF_INET, address->host, &binary) == 1    ? AF_INET
           : inet_pton(AF_INET6, address->host, &binary) == 1 ? AF_INET6
                                                              : AF_UNSPEC;
}

/* IPv4 may be in brackets too, so that a template need not know which kind a pod will get. */
static bool parse(const char *text, gw_address *address) {
    static const char name_characters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    const char *colon = strrchr(text, ':');
    uint64_t port;
    if (!colon || colon[1 + strspn(colon + 1, "0123456789")] ||
        !gw_parse_integer(colon + 1, &port) || port > UINT16_MAX)
        return false;
    size_t length = (size_t)(colon - text);
    bool bracketed = length > 2 && text[0] == '[' && colon[-1] == ']';
    if (length == 0 || length >= GW_HOST_BYTES)
        return false;
    gw_format(address->host, sizeof address->host, "%.*s", (int)length - 2 * bracketed,
              text + bracketed);
    address->port = (uint16_t)port;
    return bracketed ? gw_address_family(address) != AF_UNSPEC
                     : strspn(text, name_characters) == length;
}

gw_status gw_address_parse(const char *text, gw_address *address, gw_error *error) {
    if (!parse(text, address))
        return gw_fail(error, GW_INVALID,
                       "'%s' is not an address: write HOST:PORT, as in 10.0.0.7:7070 or [::1]:7070",
                       text);
    return GW_OK;
}

gw_address_text gw_address_format(const gw_address *address) {
    gw_address_text out;
    gw_format(out.text, sizeof out.text, strchr(address->host, ':') ? "[%s]:%u" : "%s:%u",
              address->host, address->port);
    return out;
}
