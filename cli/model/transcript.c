#include "cli/model/transcript.h"

#include <string.h>

#include "common/base/memory.h"

static const char gaps[] = " ,[]\t\r\n";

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
    for (const char *at = prompt + strspn(prompt, gaps); *at; at += strspn(at, gaps)) {
        size_t length = strcspn(at, gaps);
        int shown = (int)GW_MIN(length, 40);
        if (strspn(at, "0123456789") != length)
            return gw_fail(
                error, GW_INVALID,
                "'%.*s' is not a token id. Give ids, as in \"464 3290\"; or, if the "
                "model's tokens are bytes, add --format text. For a model with a tokenizer, "
                "the gradwire command of the Python package takes text",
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

bool gw_prompt_is_ids(const char *prompt) {
    for (const char *at = prompt; *at; at++)
        if (!strchr(gaps, *at) && !strchr("0123456789", *at))
            return false;
    return prompt[strspn(prompt, gaps)] != '\0';
}

static gw_status take_ids(gw_transcript *transcript, const json_t *ids, uint32_t vocab, size_t more,
                          gw_error *error) {
    if (json_array_size(ids) == 0)
        return gw_fail(error, GW_INVALID, "it has no tokens");
    GW_TRY(GW_NEW(transcript->tokens, json_array_size(ids) + more, error));
    for (size_t i = 0; i < json_array_size(ids); i++) {
        json_int_t id = json_integer_value(json_array_get(ids, i));
        if (id < 0 || id >= vocab)
            return gw_fail(
                error, GW_INVALID,
                "the tokenizer gives token %lld, which is outside the model's vocabulary of %u", id,
                vocab);
        transcript->tokens[transcript->count++] = (uint32_t)id;
    }
    return GW_OK;
}

static gw_status read_prompt(gw_transcript *t, uint32_t vocab, size_t more, gw_error *error) {
    if (t->spelling != GW_SPELLING_TOKENIZER) {
        GW_TRY(GW_NEW(t->tokens, strlen(t->prompt) + more, error));
        return t->spelling == GW_SPELLING_BYTES ? read_text(t, t->prompt, vocab, error)
                                                : read_ids(t, t->prompt, vocab, error);
    }
    json_t *ids, *request = json_pack("[s, s, s]", "encode_prompt", t->directory, t->prompt);
    gw_status status = gw_python_call(&t->python, request, &ids, error);
    if (status == GW_OK)
        status = take_ids(t, ids, vocab, more, error);
    json_decref(ids);
    return status;
}

gw_status gw_transcript_begin(gw_transcript *transcript, uint32_t vocab, size_t more,
                              gw_error *error) {
    GW_TRY(read_prompt(transcript, vocab, more, error));
    transcript->prompt_count = transcript->count;
    return GW_OK;
}

void gw_transcript_free(gw_transcript *transcript) {
    gw_python_stop(&transcript->python);
    free(transcript->tokens);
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

/* Of the character at `bytes`. Returns how many it took: none, if it waits for more. */
static size_t show_character(const uint32_t *bytes, size_t count, bool is_end, FILE *out) {
    size_t length = printable_length(bytes, count);
    if (length > count && !is_end)
        return 0;
    if (length == 0 || length > count) {
        fputs("\xef\xbf\xbd", out);
        return 1;
    }
    for (size_t i = 0; i < length; i++)
        fputc((int)bytes[i], out);
    return length;
}

static void show_text(const char *text, size_t size, FILE *out) {
    for (size_t at = 0; at < size;) {
        uint32_t bytes[4];
        size_t count = GW_MIN(GW_COUNT(bytes), size - at);
        for (size_t i = 0; i < count; i++)
            bytes[i] = (uint8_t)text[at + i];
        at += show_character(bytes, count, true, out);
    }
}

/* The prompt is shown as it was typed, without any tokens that the tokenizer has put around it. */
static gw_status show_decoded(gw_transcript *t, gw_ending ending, FILE *out, gw_error *error) {
    if (t->shown_count == 0) {
        show_text(t->prompt, strlen(t->prompt), out);
        t->shown_count = t->prompt_count;
    }
    json_t *ids = json_array(), *text;
    for (; t->shown_count + (ending == GW_ENDING_TOKEN) < t->count; t->shown_count++)
        json_array_append_new(ids, json_integer(t->tokens[t->shown_count]));
    json_t *request = json_pack("[s, o, b]", "continue_prompt", ids, ending != GW_ENDING_NOT_YET);
    gw_status status = gw_python_call(&t->python, request, &text, error);
    show_text(json_string_value(text), json_string_length(text), out);
    json_decref(text);
    return status;
}

gw_status gw_transcript_show(gw_transcript *t, gw_ending ending, FILE *out, gw_error *error) {
    if (t->spelling == GW_SPELLING_TOKENIZER)
        GW_TRY(show_decoded(t, ending, out, error));
    for (; t->spelling == GW_SPELLING_IDS && t->shown_count < t->count; t->shown_count++)
        fprintf(out, "%s%u", t->shown_count ? " " : "", t->tokens[t->shown_count]);
    for (size_t taken = 1; t->spelling == GW_SPELLING_BYTES && t->shown_count < t->count && taken;
         t->shown_count += taken)
        taken = show_character(t->tokens + t->shown_count, t->count - t->shown_count,
                               ending != GW_ENDING_NOT_YET, out);
    fflush(out);
    return GW_OK;
}
