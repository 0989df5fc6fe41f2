#include "cli/view/log_view.h"

#include "cli/output.h"
#include "cli/view/words.h"
#include "common/base/numbers.h"

static size_t level_of(const Gw__LogLine *line) {
    return GW_MIN((size_t)line->level, GW__LOG_LEVEL__LOG_LEVEL_ERROR);
}

void gw_log_line_print(void *context, const Gw__LogLine *line) {
    (void)context;
    static const char *const names[] = {"INFO", "WARN", "ERROR"};
    char text[4096];
    gw_format(text, sizeof text, "%s", line->text);
    printf("%s %-5s %s\n", gw_moment_text(line->time, true).text, names[level_of(line)], text);
    fflush(stdout);
}

void gw_log_line_print_json(void *context, const Gw__LogLine *line) {
    (void)context;
    static const char *const names[] = {"info", "warn", "error"};
    json_t *object = json_pack("{s:o, s:s, s:o}", "time", gw_json_number(line->time), "level",
                               names[level_of(line)], "text", gw_json_text(line->text));
    if (line->step)
        json_object_update_new(object, json_pack("{s:I, s:o}", "step", (json_int_t)line->step,
                                                 "loss", gw_json_number(line->loss)));
    gw_print_json(object);
}
