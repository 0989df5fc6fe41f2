#include "common/base/error.h"

#include <stdarg.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/text.h"

void gw_error_set(gw_error *error, gw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

void gw_error_prefix(gw_error *error, const char *format, ...) {
    gw_error cause = *error;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(context, sizeof context, format, arguments);
    va_end(arguments);
    gw_error_set(error, cause.status, "%s: %s", context, cause.message);
}

void gw_assertion_failed(const char *condition, const char *file, int line) {
    gw_error broken;
    gw_error_set(&broken, GW_FAILED, "internal error at %s:%d: %s does not hold", file, line,
                 condition);
    gw_log_fatal(broken.message);
    abort();
}
