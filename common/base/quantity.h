/* Reading a number with a unit and a range, and saying what is wrong with one. */
#pragma once

#include "common/base/text.h"

typedef enum gw_quantity {
    GW_QUANTITY_COUNT, /* a uint64_t, like the next two */
    GW_QUANTITY_BYTES,
    GW_QUANTITY_DURATION, /* in milliseconds */
    GW_QUANTITY_NUMBER    /* a double */
} gw_quantity;

typedef struct gw_bounds {
    double least, most;
    bool below_most; /* `most` itself is out of range */
} gw_bounds;

gw_status gw_quantity_parse(gw_quantity kind, gw_bounds bounds, const char *text, void *value,
                            gw_error *error);
