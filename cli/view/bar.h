/* A line of progress that redraws itself on stderr, if that is a terminal. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Starts as zeros. */
typedef struct gw_bar {
    bool is_shown;
    int64_t drawn_ms;
} gw_bar;

bool gw_bar_can_be_drawn(void);

/* Unless it is urgent, a drawing that comes too soon after the last is left out. */
void gw_bar_draw(gw_bar *bar, uint64_t done, uint64_t total, const char *text, bool is_urgent);

void gw_bar_clear(gw_bar *bar); /* to make way for another line */
void gw_bar_end(gw_bar *bar);   /* leaves the bar on the screen */
