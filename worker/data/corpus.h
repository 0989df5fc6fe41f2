/* The tokens of one or more files, end to end, seen as windows of context + 1 tokens that overlap
 * by one. One thread at a time may read it. */
#pragma once

#include "common/base/file_set.h"
#include "worker/data/token_file.h"

/* Is asked after every read whether a file that has `stamp` now still holds the same tokens. */
typedef struct gw_file_checker {
    gw_status (*check)(void *context, gw_token_file *file, const gw_file_stamp *stamp,
                       gw_error *error);
    void *context;
} gw_file_checker;

typedef struct gw_corpus {
    gw_path path; /* as the job names it */
    gw_token_format format;
    gw_token_file *files;
    size_t file_count;
    bool owns_files;
    uint64_t first_token, token_count, window_count; /* the part of the files that this is */
    uint32_t context, vocab;
    gw_file_checker checker; /* at first, one that refuses a file that has been modified */
} gw_corpus;

typedef struct gw_corpus_request {
    const char *path;
    const gw_file_set *files; /* that the path stands for */
    const gw_corpus *sibling; /* or NULL: one that has opened them, and will outlive this one */
    gw_token_format format;
    bool needs_tokenizer; /* then text is refused, unless `format` asks for it */
    double from, to;      /* the part to use, as fractions of all the tokens */
    uint32_t context, vocab;
} gw_corpus_request;

/* Checks the files and a sample of the part's tokens. Unless `digest` is NULL it folds the sample
 * into that, which checkpoints store: docs/data.md fixes the formula. A failure leaves the corpus
 * all zeros. */
gw_status gw_corpus_open(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                         gw_error *error);

/* Takes one that is all zeros. */
void gw_corpus_close(gw_corpus *corpus);

gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error);
