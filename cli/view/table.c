#include "cli/view/table.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/view/terminal.h"
#include "common/base/numbers.h"

enum {
    GAP = 2,
    LEAST_LAST_WIDTH = 8
};

void gw_row_add(gw_row *row, const char *format, ...) {
    GW_ASSERT(row->count < GW_COLUMN_LIMIT);
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(row->cells[row->count++], sizeof row->cells[0], format, arguments);
    va_end(arguments);
}

void gw_row_add_number(gw_row *row, int decimals, double value) {
    if (isnan(value))
        gw_row_add(row, "%s", "");
    else
        gw_row_add(row, "%.*f", decimals, value);
}

static bool begins_character(char byte) {
    return (byte & 0xc0) != 0x80;
}

static int width_of(const char *text) {
    int width = 0;
    for (; *text; text++)
        width += begins_character(*text);
    return width;
}

void gw_table_measure(gw_table *table) {
    memset(table->widths, 0, sizeof table->widths);
    for (size_t i = 0; i < table->count; i++) {
        gw_row row = {0};
        table->fill(&row, table->items[i]);
        for (size_t at = 0; at < row.count; at++) {
            int wanted = GW_MAX(width_of(row.cells[at]), width_of(table->columns[at].heading));
            if (row.cells[at][0])
                table->widths[at] = GW_MAX(table->widths[at], wanted);
        }
    }
}

gw_table_line gw_table_format(const gw_table *table, const void *item) {
    gw_row row = {0};
    gw_table_line line = {""};
    if (item)
        table->fill(&row, item);
    int blanks = 0; /* written only before a cell, so that no line ends in blanks */
    for (size_t at = 0; table->columns[at].heading; at++) {
        const char *cell = item ? row.cells[at] : table->columns[at].heading;
        if (table->widths[at] == 0)
            continue;
        if (!cell[0] && table->columns[at + 1].heading)
            cell = "-";
        int spare = table->widths[at] - width_of(cell);
        int before = table->columns[at].is_number ? spare : 0;
        if (cell[0])
            gw_append(line.text, sizeof line.text, "%*s%s", blanks + before, "", cell);
        blanks = spare - before + GAP;
    }
    return line;
}

static void print_within(const char *line, int width) {
    if (width_of(line) <= width) {
        puts(line);
        return;
    }
    for (int kept = 0; (kept += begins_character(*line)) <= width - 3; line++)
        putchar(*line);
    puts("...");
}

void gw_table_print(gw_table *table) {
    gw_table_measure(table);
    int least = LEAST_LAST_WIDTH, columns = gw_terminal_size(STDOUT_FILENO).columns;
    for (size_t at = 0; table->columns[at + 1].heading; at++)
        least += table->widths[at] ? table->widths[at] + GAP : 0;
    int width = columns ? GW_MAX(columns, least) : INT32_MAX;
    print_within(gw_table_format(table, NULL).text, width);
    for (size_t i = 0; i < table->count; i++)
        print_within(gw_table_format(table, table->items[i]).text, width);
}
