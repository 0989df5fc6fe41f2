/* Finds the digest of all of a job's tokens, reading as few of them as it can, and from then on
 * makes sure that what is read from the files is still those tokens. Used by one thread at a time:
 * the one that reads the corpora. */
#pragma once

#include "worker/data/corpus.h"

/* That files with these stamps hold these tokens. It is true on any machine, so it is passed on. */
typedef struct gw_data_digest {
    uint64_t tokens;
    uint64_t stamps; /* of all the files; 0 if the data is to be read every time */
} gw_data_digest;

typedef struct gw_verifier_options {
    const char *job, *cache_directory; /* which outlive the verifier */
    gw_data_digest known[2];           /* from other workers and earlier runs; or zeros */

    /* Called for every few thousand tokens that are read. A fault ends the reading. */
    gw_status (*moved)(void *context, gw_error *error);
    void *context;
} gw_verifier_options;

typedef struct gw_verifier {
    gw_verifier_options options;
    gw_corpus *corpora[2]; /* those that have files of their own */
    size_t corpus_count;
    bool is_large; /* only then are stamps trusted from one start to the next */
    gw_data_digest digest;
    gw_error fault; /* once there is one, no read succeeds */
} gw_verifier;

/* `validation` may be all zeros. The corpora point at `*verifier` afterwards, so it must stay where
 * it is. It owns nothing. */
gw_status gw_verifier_start(gw_verifier *verifier, gw_corpus *training, gw_corpus *validation,
                            const gw_verifier_options *options, gw_error *error);
