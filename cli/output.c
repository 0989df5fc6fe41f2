#include "cli/output.h"

#include <math.h>

void gw_print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_REAL_PRECISION(12));
    json_decref(object);
    putchar('\n');
    fflush(stdout);
}

json_t *gw_json_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}
