/* Shows a line of a job's log on stdout. Both are callbacks for gw_log_reader, and use no
 * context. */
#pragma once

#include "common/wire/protocol.h"

void gw_log_line_print(void *context, const Gw__LogLine *line);
void gw_log_line_print_json(void *context, const Gw__LogLine *line);
