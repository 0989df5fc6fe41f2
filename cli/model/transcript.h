/* A prompt and what follows it, as people type and read them: text, or token ids. */
#pragma once

#include "cli/model/python.h"
#include "common/base/numbers.h"

typedef enum gw_spelling {
    GW_SPELLING_IDS,
    GW_SPELLING_BYTES,    /* text, of which each byte is a token */
    GW_SPELLING_TOKENIZER /* text, through the model's tokenizer.json */
} gw_spelling;

/* Set the first three, and leave zeros in the rest. */
typedef struct gw_transcript {
    gw_spelling spelling;
    const char *directory, *prompt; /* the model's directory */
    uint32_t *tokens;
    size_t count, shown_count, prompt_count;
    gw_python python;
} gw_transcript;

/* Whether a prompt is nothing but token ids. */
bool gw_prompt_is_ids(const char *prompt);

/* Reads the prompt, and leaves room for `more` tokens. Free the transcript even after a failure. */
gw_status gw_transcript_begin(gw_transcript *transcript, uint32_t vocab, size_t more,
                              gw_error *error);
void gw_transcript_free(gw_transcript *transcript);

typedef enum gw_ending {
    GW_ENDING_NOT_YET,
    GW_ENDING_CUT,
    GW_ENDING_TOKEN /* the last token ends the text, and a tokenizer's text leaves it out */
} gw_ending;

/* Writes what has not been shown. Text comes out as valid UTF-8 that cannot drive a terminal, with
 * U+FFFD for any other byte; the start of a character waits for its rest until the end. */
gw_status gw_transcript_show(gw_transcript *transcript, gw_ending ending, FILE *out,
                             gw_error *error);
