/* Tokens in a file, seen as windows of context + 1 tokens that overlap by one.
 * Immutable once open, so any thread may read it. */
#pragma once

#include "common/base/files.h"

typedef struct gw_corpus {
    gw_path path;
    int descriptor;
    uint64_t first_token, window_count; /* the part of the file that this is */
    uint32_t context, vocab;
} gw_corpus;

typedef struct gw_corpus_request {
    const char *path;
    bool is_text;    /* the user said so; otherwise a file that looks binary is refused */
    double from, to; /* the part to use, as fractions of the file */
    uint32_t context, vocab;
} gw_corpus_request;

/* Checks the part, and folds its bytes into `*digest`. */
gw_status gw_corpus_open(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                         gw_error *error);

/* Takes one that is all zeros, or failed to open. */
void gw_corpus_close(gw_corpus *corpus);

gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error);
