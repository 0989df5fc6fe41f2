/* One file of tokens. It is read and not mapped, so that a file that shrinks, or a volume that goes
 * away, is an error and not a signal. Either way the page cache holds what is used. */
#pragma once

#include <string.h>

#include "worker/data/token_format.h"

/* What the file system says of a file. No program can set the time of the last change, so the stamp
 * changes whenever the content does. The device's number is left out: each mount has its own. */
typedef struct gw_file_stamp {
    uint64_t inode, bytes;
    int64_t modified_s, modified_ns, changed_s, changed_ns;
} gw_file_stamp;

static inline bool gw_file_stamp_equal(const gw_file_stamp *first, const gw_file_stamp *second) {
    return memcmp(first, second, sizeof *first) == 0;
}

typedef struct gw_token_file {
    char *path;
    int descriptor; /* or -1, and then it is opened for each read */
    gw_token_layout layout;
    uint64_t first_token; /* among those of all files */
    gw_file_stamp stamp;
    int64_t stamped_ms; /* when the stamp was first seen */
    uint64_t digest;    /* of the tokens that it had with that stamp; 0 if that is not known */
} gw_token_file;

/* Finds the layout. Close the file even after a failure. */
gw_status gw_token_file_open(gw_token_file *file, const char *path, gw_token_format wanted,
                             uint32_t vocab, gw_error *error);
void gw_token_file_close(gw_token_file *file);

/* Gives the descriptor up. The file can still be read. */
void gw_token_file_release(gw_token_file *file);

typedef struct gw_token_range {
    uint64_t first;
    size_t count;
} gw_token_range;

/* `*stamp` gets the file's stamp after the read. Fails if the file has another size than it had. */
gw_status gw_token_file_read(const gw_token_file *file, gw_token_range range, uint32_t vocab,
                             uint32_t *tokens, gw_file_stamp *stamp, gw_error *error);

/* Is given each part of a file in turn. A fault ends the scan. */
typedef struct gw_token_visitor {
    gw_status (*visit)(void *context, const uint32_t *tokens, size_t count, gw_error *error);
    void *context;
} gw_token_visitor;

/* Renews the stamp, and reads all the tokens. If the file has that stamp at any later time, it
 * still has those tokens. */
gw_status gw_token_file_scan(gw_token_file *file, uint32_t vocab, gw_token_visitor visitor,
                             gw_error *error);
