#include "common/base/log.h"

#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "common/base/text.h"

static char log_identity[GW_NAME_BYTES] = "gradwire";
static gw_log_level log_lowest = GW_LOG_WARN;
static atomic_bool bar_is_shown;

void gw_log_configure(const char *identity, gw_log_level lowest) {
    gw_format(log_identity, sizeof log_identity, "%s", identity);
    log_lowest = lowest;
}

void gw_log_mind_bar(bool is_shown) {
    bar_is_shown = is_shown;
}

void gw_log(gw_log_level level, const char *format, ...) {
    static const char *const names[] = {"INFO", "WARN", "ERROR"};
    if (level < log_lowest)
        return;
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(message, sizeof message, format, arguments);
    va_end(arguments);

    struct timespec now;
    struct tm parts;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &parts);
    fprintf(stderr, "%s%02d:%02d:%02d.%03ld %s %s %s\n", bar_is_shown ? "\r\033[K" : "",
            parts.tm_hour, parts.tm_min, parts.tm_sec, now.tv_nsec / 1000000, names[level],
            log_identity, message);
}
