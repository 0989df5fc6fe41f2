/* Figures as people read them. They may come from a peer, and be anything. */
#pragma once

#include "common/base/text.h"

gw_short_text gw_span_text(double seconds);  /* "0.4 ms", "12 ms", "4.1 s", "3m07s", "2d04h" */
gw_short_text gw_count_text(uint64_t count); /* "124,439,808" */

/* Takes seconds since 1970, and gives local time. */
gw_short_text gw_moment_text(double time_s, bool with_date);
