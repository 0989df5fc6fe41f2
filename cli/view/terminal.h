/* The user's terminal: what it can do, and taking it over for a live view. For the main thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <termios.h>

#include "common/base/error.h"

typedef struct gw_extent {
    int columns, rows;
} gw_extent;

/* Zeros if `descriptor` is no terminal that can redraw. */
gw_extent gw_terminal_size(int descriptor);

bool gw_terminal_has_unicode(void);
bool gw_terminal_has_colour(void);

typedef struct gw_terminal {
    int signals;
    bool has_keys; /* stdin is ours to read */
    struct termios earlier;
    char *shown; /* the last frame */
    gw_extent shown_extent;
} gw_terminal;

/* Switches stdout to its second screen, and catches the signals that would leave it there. */
gw_status gw_terminal_take(gw_terminal *terminal, gw_error *error);
void gw_terminal_give_back(gw_terminal *terminal);

/* Replaces the screen's content with `frame`'s lines, and takes ownership of it. */
void gw_terminal_show(gw_terminal *terminal, char *frame, gw_extent extent);

/* Returns early for a key or a new size, and false if the user wants to leave. */
bool gw_terminal_wait(gw_terminal *terminal, int64_t wait_ms);
