#include "cli/view/words.h"

#include <inttypes.h>
#include <math.h>
#include <time.h>

#define DAY_S 86400
#define LONGEST_S 1e11

gw_short_text gw_span_text(double seconds) {
    gw_short_text out;
    seconds = fmin(fmax(seconds, 0), LONGEST_S);
    if (seconds < 0.9995)
        gw_format(out.text, sizeof out.text, "%.*f ms", seconds < 0.00995, seconds * 1e3);
    else if (seconds >= 2 * DAY_S)
        gw_format(out.text, sizeof out.text, "%ldd%02ldh", (long)seconds / DAY_S,
                  (long)seconds % DAY_S / 3600);
    else
        out = gw_duration_text(seconds);
    return out;
}

gw_short_text gw_count_text(uint64_t count) {
    gw_short_text out;
    uint64_t unit = 1;
    while (count / unit >= 1000)
        unit *= 1000;
    gw_format(out.text, sizeof out.text, "%" PRIu64, count / unit);
    while (unit /= 1000)
        gw_append(out.text, sizeof out.text, ",%03" PRIu64, count / unit % 1000);
    return out;
}

gw_short_text gw_moment_text(double time_s, bool with_date) {
    gw_short_text out;
    struct tm parts;
    localtime_r(&(time_t){(time_t)fmin(fmax(time_s, 0), LONGEST_S)}, &parts);
    strftime(out.text, sizeof out.text, with_date ? "%F %T" : "%T", &parts);
    return out;
}
