#include "cli/output.h"

#include <math.h>

#include "common/base/text.h"

#define TEXT_BYTES 4096

void gw_print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_REAL_PRECISION(12));
    json_decref(object);
    putchar('\n');
    fflush(stdout);
}

json_t *gw_json_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *gw_json_text(const char *text) {
    char safe[TEXT_BYTES];
    gw_format(safe, sizeof safe, "%s", text);
    return json_string(safe);
}

json_t *gw_json_texts(char *const *texts, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, gw_json_text(texts[i]));
    return array;
}

void gw_print_row(const char *label, const char *format, ...) {
    char value[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(value, sizeof value, format, arguments);
    va_end(arguments);
    if (value[0])
        printf("%-12s %s\n", label, value);
}
