#include "common/base/text.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/base/numbers.h"

/* The length of the printable UTF-8 character at `text`, or 0 if there is none. */
static size_t printable_bytes(const unsigned char *text) {
    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    static const uint32_t lowest[] = {0, 0, 0xa0, 0x800, 0x10000};
    size_t length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    if (text[0] < 0xc0 || text[0] > 0xf4)
        return 0;
    uint32_t code = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= lowest[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

void gw_format_list(char *out, size_t out_bytes, const char *format, va_list arguments) {
    vsnprintf(out, out_bytes, format, arguments);
    while (*out) {
        size_t length = printable_bytes((const unsigned char *)out);
        if (length == 0)
            *out++ = '?';
        out += length;
    }
}

void gw_format(char *out, size_t out_bytes, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(out, out_bytes, format, arguments);
    va_end(arguments);
}

void gw_append(char *out, size_t out_bytes, const char *format, ...) {
    size_t used = strlen(out);
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(out + used, out_bytes - used, format, arguments);
    va_end(arguments);
}

gw_short_text gw_bytes_text(double bytes) {
    static const char *const names[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < GW_COUNT(names); unit++)
        bytes /= 1024;
    gw_short_text out;
    gw_format(out.text, sizeof out.text, "%.*f %s", bytes != floor(bytes), bytes, names[unit]);
    return out;
}

gw_short_text gw_duration_text(double seconds) {
    gw_short_text out;
    long whole = lround(seconds);
    if (whole < 60)
        gw_format(out.text, sizeof out.text, "%.*f s", seconds < 10, seconds);
    else if (whole < 3600)
        gw_format(out.text, sizeof out.text, "%ldm%02lds", whole / 60, whole % 60);
    else
        gw_format(out.text, sizeof out.text, "%ldh%02ldm", whole / 3600, whole / 60 % 60);
    return out;
}

typedef struct unit {
    const char *name;
    double factor;
} unit;

/* A decimal number, then one of `units` in any letter case. */
static bool parse_with_unit(const char *text, const unit *units, size_t unit_count, double *value) {
    char digits[64];
    size_t length = 0;
    text += strspn(text, " \t");
    for (; *text && strchr("0123456789+-.eE_", *text); text++) {
        if (length + 1 == sizeof digits)
            return false;
        if (*text != '_')
            digits[length++] = *text;
    }
    digits[length] = '\0';
    text += strspn(text, " \t");
    size_t unit_length = strcspn(text, " \t");
    if (text[unit_length + strspn(text + unit_length, " \t")] != '\0')
        return false;

    char *end;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    double number = strtod_l(digits, &end, plain);
    freelocale(plain);
    if (length == 0 || *end != '\0')
        return false;
    for (size_t i = 0; i < unit_count; i++) {
        if (strlen(units[i].name) == unit_length &&
            strncasecmp(text, units[i].name, unit_length) == 0) {
            *value = number * units[i].factor;
            return isfinite(*value);
        }
    }
    return false;
}

static bool to_whole(double number, uint64_t *value) {
    if (number < 0 || number > 0x1p53)
        return false;
    *value = (uint64_t)llround(number);
    return true;
}

bool gw_parse_number(const char *text, double *value) {
    static const unit none[] = {{"", 1}};
    return parse_with_unit(text, none, 1, value);
}

bool gw_parse_integer(const char *text, uint64_t *value) {
    if (*text && text[strspn(text, "0123456789")] == '\0') {
        errno = 0; /* plain digits are exact beyond a double's 53 bits, as a seed must be */
        *value = strtoull(text, NULL, 10);
        return errno == 0;
    }
    double number;
    return gw_parse_number(text, &number) && number == floor(number) && to_whole(number, value);
}

bool gw_parse_bytes(const char *text, uint64_t *bytes) {
    static const unit units[] = {
        {"", 1},         {"B", 1},        {"kB", 1e3},     {"MB", 1e6},
        {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10}, {"MiB", 0x1p20},
        {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"k", 1e3},      {"M", 1e6},
        {"G", 1e9},      {"Ki", 0x1p10},  {"Mi", 0x1p20},  {"Gi", 0x1p30},
    };
    double number;
    return parse_with_unit(text, units, GW_COUNT(units), &number) && to_whole(number, bytes);
}

bool gw_parse_duration(const char *text, uint64_t *time_ms) {
    static const unit units[] = {{"", 1e3},  {"ms", 1},    {"s", 1e3},
                                 {"m", 6e4}, {"min", 6e4}, {"h", 36e5}};
    double number;
    return parse_with_unit(text, units, GW_COUNT(units), &number) && to_whole(number, time_ms);
}

enum {
    LONGEST_WORD = 48
};

/* Insertions, deletions, changes and swaps of neighbours, ignoring case. */
static size_t edit_distance(const char *a, const char *b) {
    size_t a_length = strnlen(a, LONGEST_WORD), b_length = strnlen(b, LONGEST_WORD);
    size_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            bool differs = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            size_t best = GW_MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = GW_MIN(best, cost[i - 1][j - 1] + differs);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = GW_MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_length][b_length];
}

void gw_suggestion_consider(gw_suggestion *suggestion, const char *candidate) {
    size_t distance = edit_distance(suggestion->typed, candidate);
    bool close = distance <= GW_MAX(strlen(candidate) / 3, 1);
    if (close && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

gw_status gw_name_check(const char *name, gw_error *error) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t length = strlen(name);
    if (length == 0 || length >= GW_NAME_BYTES || strspn(name, allowed) != length ||
        strchr("._-", name[0]))
        return gw_fail(error, GW_INVALID,
                       "'%.80s' is not a name: use up to %d letters, digits, '.', '_' and '-', "
                       "beginning with a letter or digit",
                       name, GW_NAME_BYTES - 1);
    return GW_OK;
}
