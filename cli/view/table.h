/* Aligned columns, for people. A table borrows its items, and formats a row whenever it needs
 * it. */
#pragma once

#include <stdbool.h>

#include "common/base/text.h"

#define GW_COLUMN_LIMIT 12

typedef struct gw_column {
    const char *heading; /* NULL ends the list */
    bool is_number;      /* aligned to the right */
} gw_column;

typedef struct gw_row {
    char cells[GW_COLUMN_LIMIT][512];
    size_t count;
} gw_row;

void gw_row_add(gw_row *row, const char *format, ...) GW_PRINTF(2);
void gw_row_add_number(gw_row *row, int decimals, double value); /* a NaN leaves it empty */

typedef struct gw_table {
    const gw_column *columns;
    void (*fill)(gw_row *row, const void *item);
    void *const *items;
    size_t count;
    int widths[GW_COLUMN_LIMIT]; /* 0 for a column with nothing in it, which is left out */
} gw_table;

typedef struct gw_table_line {
    char text[2048];
} gw_table_line;

/* Measure a table before asking for its lines. `item` is NULL for the headings. */
void gw_table_measure(gw_table *table);
gw_table_line gw_table_format(const gw_table *table, const void *item);

/* To stdout. On a terminal, the last column is cut where it would wrap. */
void gw_table_print(gw_table *table);
