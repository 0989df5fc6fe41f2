#include "cli/model/transcript.h"

#include <string.h>

#include "common/base/memory.h"

static gw_status read_text(gw_transcript *transcript, const char *prompt, uint32_t vocab,
                           gw_error *error) {
    for (const uint8_t *byte = (const uint8_t *)prompt; *byte; byte++) {
        if (*byte >= vocab)
            return gw_fail(error, GW_INVALID, "byte %u is outside the vocabulary of %u", *byte,
                           vocab);
        transcript->tokens[transcript->count++] = *byte;
    }
    return GW_OK;
}

/* Also accepts a list as Python prints it. */
static gw_status read_ids(gw_transcript *transcript, const char *prompt, uint32_t vocab,
                          gw_error *error) {
    static const char gaps[] = " ,[]\t\r\n";
    for (const char *at = prompt + strspn(prompt, gaps); *at; at += strspn(at, gaps)) {
        size_t length = strcspn(at, gaps);
        int shown = (int)GW_MIN(length, 40);
        if (strspn(at, "0123456789") != length)
            return gw_fail(error, GW_INVALID,
                           "'%.*s' is not a token id. Give ids, as in \"464 3290\"; or, if the "
                           "model's tokens are bytes, add --format text",
                           shown, at);
        unsigned long long id = strtoull(at, NULL, 10);
        if (id >= vocab)
            return gw_fail(error, GW_INVALID, "token %.*s is outside the vocabulary of %u", shown,
                           at, vocab);
        transcript->tokens[transcript->count++] = (uint32_t)id;
        at += length;
    }
    return transcript->count > 0 ? GW_OK : gw_fail(error, GW_INVALID, "it has no tokens");
}

gw_status gw_transcript_init(gw_transcript *transcript, const char *prompt, bool is_text,
                             uint32_t vocab, size_t more, gw_error *error) {
    *transcript = (gw_transcript){.is_text = is_text};
    GW_TRY(GW_NEW(transcript->tokens, strlen(prompt) + more, error));
    return is_text ? read_text(transcript, prompt, vocab, error)
                   : read_ids(transcript, prompt, vocab, error);
}

/* How many bytes the character at `tokens` has, which may be more than have come; or 0 if it is
 * malformed, or a control other than a tab or a line's end. */
static size_t printable_length(const uint32_t *tokens, size_t count) {
    static const struct {
        uint8_t first, last, length, second_least, second_most;
    } leads[] = {{'\t', '\n', 1},
                 {'\r', '\r', 2, '\n', '\n'},
                 {' ', '~', 1},
                 {0xc2, 0xc2, 2, 0xa0, 0xbf},
                 {0xc3, 0xdf, 2, 0x80, 0xbf},
                 {0xe0, 0xe0, 3, 0xa0, 0xbf},
                 {0xe1, 0xec, 3, 0x80, 0xbf},
                 {0xed, 0xed, 3, 0x80, 0x9f},
                 {0xee, 0xef, 3, 0x80, 0xbf},
                 {0xf0, 0xf0, 4, 0x90, 0xbf},
                 {0xf1, 0xf3, 4, 0x80, 0xbf},
                 {0xf4, 0xf4, 4, 0x80, 0x8f}};
    for (size_t i = 0; i < GW_COUNT(leads); i++) {
        if (tokens[0] < leads[i].first || tokens[0] > leads[i].last)
            continue;
        for (size_t at = 1; at < GW_MIN(leads[i].length, count); at++)
            if (tokens[at] < (at == 1 ? leads[i].second_least : 0x80U) ||
                tokens[at] > (at == 1 ? leads[i].second_most : 0xbfU))
                return 0;
        return leads[i].length;
    }
    return 0;
}

void gw_transcript_show(gw_transcript *transcript, bool is_end, FILE *out) {
    while (transcript->shown_count < transcript->count) {
        const uint32_t *next = transcript->tokens + transcript->shown_count;
        size_t left = transcript->count - transcript->shown_count;
        size_t length = transcript->is_text ? printable_length(next, left) : 1;
        if (length > left && !is_end)
            break;
        if (!transcript->is_text) {
            fprintf(out, "%s%u", transcript->shown_count ? " " : "", *next);
        } else if (length == 0 || length > left) {
            fputs("\xef\xbf\xbd", out);
            length = 1;
        } else {
            for (size_t i = 0; i < length; i++)
                fputc((int)next[i], out);
        }
        transcript->shown_count += length;
    }
    fflush(out);
}
