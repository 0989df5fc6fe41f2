#include "cli/view/terminal.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/process/signals.h"

#define CONTROL(letter) ((letter)&0x1f)

gw_extent gw_terminal_size(int descriptor) {
    struct winsize size;
    const char *kind = getenv("TERM");
    if (ioctl(descriptor, TIOCGWINSZ, &size) != 0 || (kind && strcmp(kind, "dumb") == 0))
        return (gw_extent){0};
    return (gw_extent){size.ws_col ? size.ws_col : 80, size.ws_row ? size.ws_row : 24};
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

/* The locale need not be installed here: its name tells what the terminal expects. The kernel's
 * console has no Braille patterns. */
bool gw_terminal_has_unicode(void) {
    const char *locale = variable("LC_ALL");
    locale = locale[0] ? locale : variable("LC_CTYPE");
    locale = locale[0] ? locale : variable("LANG");
    return (strcasestr(locale, "UTF-8") || strcasestr(locale, "UTF8")) &&
           strcmp(variable("TERM"), "linux") != 0;
}

bool gw_terminal_has_colour(void) {
    const char *kind = variable("TERM");
    return !variable("NO_COLOR")[0] && kind[0] && strncmp(kind, "vt", 2) != 0;
}

static void forget_frame(gw_terminal *terminal) {
    free(terminal->shown);
    terminal->shown = NULL;
}

/* Ctrl-Z and Ctrl-\ arrive as keys, so that the screen can be given back first. */
static void enter(gw_terminal *terminal) {
    terminal->has_keys =
        tcgetpgrp(STDIN_FILENO) == getpgrp() && tcgetattr(STDIN_FILENO, &terminal->earlier) == 0;
    struct termios mode = terminal->earlier;
    mode.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    mode.c_cc[VMIN] = 1;
    mode.c_cc[VTIME] = 0;
    mode.c_cc[VSUSP] = mode.c_cc[VQUIT] = _POSIX_VDISABLE;
    if (terminal->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    fputs("\033[?1049h\033[?25l", stdout); /* the second screen, and no cursor */
}

void gw_terminal_give_back(gw_terminal *terminal) {
    forget_frame(terminal);
    fputs("\033[?25h\033[?1049l", stdout);
    fflush(stdout);
    if (terminal->has_keys)
        tcsetattr(STDIN_FILENO, TCSAFLUSH, &terminal->earlier);
}

static void note_new_size(int number) {
    (void)number;
    int callers_errno = errno;
    gw_signals_wake();
    errno = callers_errno;
}

gw_status gw_terminal_take(gw_terminal *terminal, gw_error *error) {
    *terminal = (gw_terminal){0};
    GW_TRY(gw_signals_catch(&terminal->signals, error));
    sigaction(SIGWINCH, &(struct sigaction){.sa_handler = note_new_size, .sa_flags = SA_RESTART},
              NULL);
    setvbuf(stdout, NULL, _IOFBF, 0); /* a frame that leaves line by line flickers */
    enter(terminal);
    return GW_OK;
}

/* Writes only the lines that have changed, which spares a slow link and the user's selection. */
void gw_terminal_show(gw_terminal *terminal, char *frame, gw_extent extent) {
    if (extent.columns != terminal->shown_extent.columns ||
        extent.rows != terminal->shown_extent.rows)
        forget_frame(terminal);
    if (!terminal->shown)
        fputs("\033[2J", stdout);
    const char *now = frame, *before = terminal->shown ? terminal->shown : "";
    for (int row = 1; *now || *before; row++) {
        size_t length = strcspn(now, "\n"), earlier_length = strcspn(before, "\n");
        if (length != earlier_length || memcmp(now, before, length) != 0)
            printf("\033[%d;1H%.*s\033[K", row, (int)length, now);
        now += length + (now[length] != '\0');
        before += earlier_length + (before[earlier_length] != '\0');
    }
    fflush(stdout);
    forget_frame(terminal);
    terminal->shown = frame;
    terminal->shown_extent = extent;
}

static bool obey_key(gw_terminal *terminal) {
    char key;
    if (read(STDIN_FILENO, &key, 1) != 1) /* the terminal has gone */
        return false;
    if (key == CONTROL('L'))
        forget_frame(terminal);
    if (key == CONTROL('Z')) {
        gw_terminal_give_back(terminal);
        kill(0, SIGTSTP);
        enter(terminal);
    }
    return key != 'q' && key != 'Q' && key != CONTROL('\\');
}

bool gw_terminal_wait(gw_terminal *terminal, int64_t wait_ms) {
    struct pollfd sources[] = {{terminal->signals, .events = POLLIN},
                               {terminal->has_keys ? STDIN_FILENO : -1, .events = POLLIN}};
    poll(sources, 2, (int)wait_ms);
    return gw_signals_take() == 0 && (!sources[1].revents || obey_key(terminal));
}
