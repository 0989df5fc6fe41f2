/* One line on stderr for each event. Safe on any thread. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

typedef enum gw_log_level {
    GW_LOG_INFO,
    GW_LOG_WARN,
    GW_LOG_ERROR
} gw_log_level;

/* Call before starting threads. Until then only warnings and errors appear, which suits a
 * program that merely links the library. */
void gw_log_configure(const char *identity, gw_log_level lowest);

/* Says whether a progress bar stands on the last line, which the next event must then erase. */
void gw_log_mind_bar(bool is_shown);

void gw_log(gw_log_level level, const char *format, ...) GW_PRINTF(2);
