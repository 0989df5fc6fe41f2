#include "cli/view/bar.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/view/terminal.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

enum {
    REDRAW_MS = 50,
    LONGEST_BAR = 30,
    TEXT_COLUMNS = 66 /* the text has room first */
};

/* 0 if stderr is no terminal that can redraw a line, or is for a program to read. */
static int terminal_columns(void) {
    return gw_log_is_json() ? 0 : gw_terminal_size(STDERR_FILENO).columns;
}

bool gw_bar_can_be_drawn(void) {
    return terminal_columns() > 0;
}

void gw_bar_draw(gw_bar *bar, uint64_t done, uint64_t total, const char *text, bool is_urgent) {
    int columns = terminal_columns();
    if (!columns || (!is_urgent && bar->is_shown && gw_now_ms() - bar->drawn_ms < REDRAW_MS))
        return;
    char marks[LONGEST_BAR + 4] = "";
    int length = GW_MIN(columns - TEXT_COLUMNS, LONGEST_BAR);
    for (int i = 0; length >= 5 && i < length; i++)
        gw_append(marks, sizeof marks, "%s%c%s", i ? "" : "[",
                  (uint64_t)i * total < done * (uint64_t)length ? '#' : '-',
                  i + 1 < length ? "" : "] ");
    fprintf(stderr, "\r%s%.*s\033[K", marks, columns - 1 - (int)strlen(marks), text);
    *bar = (gw_bar){true, gw_now_ms()};
    gw_log_set_bar_shown(true);
}

void gw_bar_clear(gw_bar *bar) {
    if (bar->is_shown)
        fputs("\r\033[K", stderr);
    gw_log_set_bar_shown(bar->is_shown = false);
}

void gw_bar_end(gw_bar *bar) {
    if (bar->is_shown)
        fputc('\n', stderr);
    gw_log_set_bar_shown(bar->is_shown = false);
}
