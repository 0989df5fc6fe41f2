#include "cli/view/frame.h"

#include <string.h>

#include "common/base/numbers.h"
#include "common/base/text.h"

static void dip(gw_frame *frame, gw_ink ink) {
    static const char *const codes[] = {"0", "1", "2", "32", "33", "31", "36"};
    if (frame->has_colour)
        fprintf(frame->out, "\033[%sm", codes[ink]);
}

/* The length in bytes of a character that gw_format has let through. */
static size_t length_of(const char *character) {
    unsigned char first = (unsigned char)character[0];
    return first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : first >= 0xc0 ? 2 : 1;
}

/* Terminals disagree about the width of much of Unicode, but not about U+00C0 to U+02FF. */
static bool takes_one_column(const gw_frame *frame, const char *character) {
    unsigned char first = (unsigned char)character[0];
    return first < 0x80 || (frame->has_unicode && first >= 0xc3 && first <= 0xcb);
}

void gw_frame_put(gw_frame *frame, gw_ink ink, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(text, sizeof text, format, arguments);
    va_end(arguments);
    int width = 0, room = gw_frame_room(frame);
    for (const char *at = text; *at; at += length_of(at))
        width++;
    if (room == 0 || width == 0)
        return;
    int kept = width <= room ? width : GW_MAX(room - 3, 0);
    dip(frame, ink);
    for (const char *at = text; kept-- > 0; at += length_of(at), frame->column++) {
        bool is_safe = takes_one_column(frame, at);
        fwrite(is_safe ? at : "?", 1, is_safe ? length_of(at) : 1, frame->out);
    }
    for (; width > room && gw_frame_room(frame) > 0; frame->column++)
        fputc('.', frame->out);
    dip(frame, GW_INK_PLAIN);
}

void gw_frame_repeat(gw_frame *frame, gw_ink ink, const char *glyph, char ascii, int count) {
    count = GW_MIN(count, gw_frame_room(frame));
    if (count > 0 && ink != GW_INK_PLAIN)
        dip(frame, ink);
    for (int i = 0; i < count; i++, frame->column++)
        fputs(frame->has_unicode ? glyph : (char[]){ascii, '\0'}, frame->out);
    if (count > 0 && ink != GW_INK_PLAIN)
        dip(frame, GW_INK_PLAIN);
}

void gw_frame_end_line(gw_frame *frame) {
    if (frame->row++ < frame->extent.rows)
        fputc('\n', frame->out);
    frame->column = 0;
}

void gw_frame_wrap(gw_frame *frame, gw_ink ink, const char *text, int rows) {
    for (int indent = frame->column;; gw_frame_repeat(frame, GW_INK_PLAIN, " ", ' ', indent)) {
        size_t room = (size_t)gw_frame_room(frame), length = strlen(text);
        const char *gap = --rows > 0 && length > room ? memrchr(text, ' ', room + 1) : NULL;
        gw_frame_put(frame, ink, "%.*s", (int)(gap ? (size_t)(gap - text) : length), text);
        gw_frame_end_line(frame);
        if (!gap)
            return;
        text = gap + 1;
    }
}
