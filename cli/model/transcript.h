/* A prompt and what follows it, as people type and read them: text, or token ids. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/numbers.h"

typedef struct gw_transcript {
    bool is_text; /* each token is a byte */
    uint32_t *tokens;
    size_t count, shown_count;
} gw_transcript;

/* Leaves room for `more` tokens. Free `tokens` even after a failure. */
gw_status gw_transcript_init(gw_transcript *transcript, const char *prompt, bool is_text,
                             uint32_t vocab, size_t more, gw_error *error);

/* Writes what has not been shown. Text comes out as valid UTF-8 that cannot drive a terminal, with
 * U+FFFD for any other byte; the start of a character waits for its rest, unless this is the end.
 */
void gw_transcript_show(gw_transcript *transcript, bool is_end, FILE *out);
