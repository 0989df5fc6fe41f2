/* The tokens of one or more files, end to end, seen as windows of context + 1 tokens that overlap
 * by one. Immutable once open, so any thread may read it. */
#pragma once

#include "common/base/file_set.h"
#include "worker/data/token_format.h"

typedef struct gw_corpus {
    gw_path path; /* as the job names it */
    gw_token_format format;
    struct gw_corpus_file *files;
    size_t file_count;
    uint64_t first_token, token_count, window_count; /* the part of the files that this is */
    uint32_t context, vocab;
} gw_corpus;

typedef struct gw_corpus_request {
    const char *path;
    const gw_file_set *files; /* that the path stands for */
    gw_token_format format;
    bool needs_tokenizer; /* then text is refused, unless `format` asks for it */
    double from, to;      /* the part to use, as fractions of all the tokens */
    uint32_t context, vocab;
} gw_corpus_request;

/* Checks the files, and folds the part's tokens into `*digest`, which checkpoints store:
 * docs/data.md fixes the formula. A failure leaves the corpus all zeros. */
gw_status gw_corpus_open(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                         gw_error *error);

/* Takes one that is all zeros. */
void gw_corpus_close(gw_corpus *corpus);

gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error);
