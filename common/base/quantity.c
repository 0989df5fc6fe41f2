#include "common/base/quantity.h"

static gw_short_text bound_text(gw_quantity kind, double bound) {
    gw_short_text plain;
    gw_format(plain.text, sizeof plain.text, kind == GW_QUANTITY_COUNT ? "%.0f" : "%g", bound);
    return kind == GW_QUANTITY_BYTES      ? gw_bytes_text(bound)
           : kind == GW_QUANTITY_DURATION ? gw_duration_text(bound / 1e3)
                                          : plain;
}

gw_status gw_quantity_parse(gw_quantity kind, gw_bounds bounds, const char *text, void *value,
                            gw_error *error) {
    static bool (*const parsers[])(const char *, uint64_t *) = {gw_parse_integer, gw_parse_bytes,
                                                                gw_parse_duration};
    static const char *const expected[] = {"a whole number", "a size, such as 25MiB",
                                           "a time, such as 30s", "a number, such as 0.5 or 3e-4"};
    double number;
    bool is_number = gw_parse_number(text, &number);
    if (kind == GW_QUANTITY_NUMBER && is_number)
        *(double *)value = number;
    else if (kind != GW_QUANTITY_NUMBER && parsers[kind](text, value))
        number = (double)*(uint64_t *)value;
    else if (!is_number || (number >= bounds.least && number < bounds.most))
        return gw_fail(error, GW_INVALID, "'%s' is not %s", text, expected[kind]);
    else
        bounds.below_most |= number == bounds.most; /* too large to hold exactly */
    if (number >= bounds.least &&
        (bounds.below_most ? number < bounds.most : number <= bounds.most))
        return GW_OK;
    return gw_fail(error, GW_INVALID, "%s is out of range: it must be at least %s and %s %s", text,
                   bound_text(kind, bounds.least).text, bounds.below_most ? "less than" : "at most",
                   bound_text(kind, bounds.most).text);
}
