/* The connection settings that the environment may give, to the program and the library alike. */
#pragma once

#include "common/rpc/address.h"

/* `given`, or if that is NULL, GRADWIRE_COORDINATOR. */
gw_status gw_environment_coordinator(const char *given, gw_address *address, gw_error *error);

/* Sets `*insecure` if GRADWIRE_INSECURE does. Refuses GRADWIRE_TLS: someone who asks for TLS must
 * not get plain text. */
gw_status gw_environment_security(bool *insecure, gw_error *error);

#define GW_NO_TLS_TEXT "this version of Gradwire has no TLS"
