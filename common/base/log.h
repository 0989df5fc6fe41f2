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

/* Changes the name on each line, for a node that the coordinator has named. */
void gw_log_rename(const char *identity);

/* Call before starting threads. Each line is then an object, in which a message's leading
 * "job=NAME" and "step=N" become fields. */
void gw_log_use_json(bool is_json);
bool gw_log_is_json(void);

/* Says whether a progress bar is on the last line, which the next event must then erase. */
void gw_log_set_bar_shown(bool is_shown);

void gw_log(gw_log_level level, const char *format, ...) GW_PRINTF(2);

/* A bare line for a person, which in JSON becomes an event like any other. */
void gw_log_remark(const char *message);

/* Logs why the process is about to exit. */
void gw_log_fatal(const char *message);
