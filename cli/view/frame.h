/* One screenful, written from the top left. Text is clipped to the frame's extent, and cannot move
 * the cursor. */
#pragma once

#include <stdio.h>

#include "cli/view/terminal.h"

typedef enum gw_ink {
    GW_INK_PLAIN,
    GW_INK_STRONG,
    GW_INK_FAINT,
    GW_INK_GOOD,
    GW_INK_WARNING,
    GW_INK_BAD,
    GW_INK_ACCENT
} gw_ink;

/* Fill in the first four fields. */
typedef struct gw_frame {
    FILE *out;
    gw_extent extent;
    bool has_unicode, has_colour;
    int column, row;
} gw_frame;

/* Text that is too long for the line ends in dots. */
void gw_frame_put(gw_frame *frame, gw_ink ink, const char *format, ...) GW_PRINTF(3);

/* `ascii` stands in where the terminal has no Unicode. */
void gw_frame_repeat(gw_frame *frame, gw_ink ink, const char *glyph, char ascii, int count);

void gw_frame_end_line(gw_frame *frame);

/* Breaks the text between words, into at most `rows` lines that begin at the present column. */
void gw_frame_wrap(gw_frame *frame, gw_ink ink, const char *text, int rows);

static inline int gw_frame_room(const gw_frame *frame) {
    return frame->row < frame->extent.rows ? frame->extent.columns - frame->column : 0;
}
