/* Remembers the digests of a corpus's files, by their stamps. It only saves time: whatever is
 * missing, damaged or not this user's own is passed over. Any processes may share it.
 *
 * Format 1 lies in the subdirectory digests-v1/, which only its owner may read. It has a file for
 * each path of data, named by the path's SHA-256. That holds pairs of a key and a digest in the
 * keys' order, and then their XXH3-64, all as little-endian numbers of 64 bits. */
#pragma once

#include "worker/data/corpus.h"

/* Stands for a file's name, stamp and layout. It is 0 if the stamp cannot show a change. */
uint64_t gw_digest_cache_key(const gw_token_file *file);

/* Gives the files the digests that are remembered. */
void gw_digest_cache_load(const char *directory, gw_corpus *corpus);

/* Replaces what is remembered of the corpus with the digests that its files have. */
gw_status gw_digest_cache_save(const char *directory, const gw_corpus *corpus, gw_error *error);
