#include "common/session/environment.h"

#include <stdlib.h>
#include <string.h>

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

gw_status gw_environment_coordinator(const char *given, gw_address *address, gw_error *error) {
    const char *text = given ? given : variable("GRADWIRE_COORDINATOR");
    if (!text)
        return gw_fail(
            error, GW_INVALID,
            "which coordinator? Pass --coordinator HOST:PORT, or set GRADWIRE_COORDINATOR");
    return gw_address_parse(text, address, error);
}

gw_status gw_environment_security(bool *insecure, gw_error *error) {
    if (variable("GRADWIRE_TLS"))
        return gw_fail(error, GW_INVALID, "GRADWIRE_TLS is set, but " GW_NO_TLS_TEXT);
    const char *value = variable("GRADWIRE_INSECURE");
    if (value && strcmp(value, "0") != 0 && strcmp(value, "1") != 0)
        return gw_fail(error, GW_INVALID, "GRADWIRE_INSECURE must be 1 or 0, not '%s'", value);
    *insecure |= value && value[0] == '1';
    return GW_OK;
}
