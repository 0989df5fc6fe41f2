#include "worker/data/corpus.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/digest.h"
#include "common/wire/sha256.h"

/* Further files are opened for each read. */
#define KEPT_DESCRIPTORS 64

#define READ_ATTEMPTS 4

/* Part of the digest's formula. */
#define DIGEST_BLOCKS ((uint64_t)4096)
#define DIGEST_BLOCK_TOKENS ((uint64_t)16384)

static uint64_t end_of(const gw_token_file *file) {
    return file->first_token + file->layout.array.count;
}

static gw_status refuse_modified(void *context, gw_token_file *file, const gw_file_stamp *stamp,
                                 gw_error *error) {
    if (stamp->modified_s != file->stamp.modified_s ||
        stamp->modified_ns != file->stamp.modified_ns)
        return gw_fail(error, GW_INVALID, "%s was modified while it was being read", file->path);
    return GW_OK;
}

/* A file with a new stamp may have been changed and changed back. So once the checker has passed
 * it, the tokens count only if they are the same after the check as before. */
static gw_status read_file(const gw_corpus *corpus, gw_token_file *file, gw_token_range range,
                           uint32_t *tokens, gw_error *error) {
    const gw_file_checker *checker = &corpus->checker;
    uint64_t before = 0;
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        gw_file_stamp stamp;
        GW_TRY(gw_token_file_read(file, range, corpus->vocab, tokens, &stamp, error));
        if (!checker->check) /* the corpus is still being opened */
            return GW_OK;
        bool is_untouched = gw_file_stamp_equal(&stamp, &file->stamp);
        GW_TRY(checker->check(checker->context, file, &stamp, error));
        if (is_untouched)
            return GW_OK;
        uint64_t after = gw_digest_memory(tokens, range.count * sizeof *tokens, 0);
        if (attempt > 0 && after == before)
            return GW_OK;
        before = after;
    }
    return gw_fail(error, GW_INVALID, "%s keeps changing while it is being read", file->path);
}

static gw_token_file *file_with(const gw_corpus *corpus, uint64_t token) {
    size_t low = 0, high = corpus->file_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(&corpus->files[middle]) <= token)
            low = middle + 1;
        else
            high = middle;
    }
    return &corpus->files[low];
}

/* `first` counts from the start of the part. */
static gw_status read_tokens(const gw_corpus *corpus, uint64_t first, size_t count,
                             uint32_t *tokens, gw_error *error) {
    GW_ASSERT(first + count <= corpus->token_count);
    for (size_t done = 0; done < count;) {
        uint64_t at = corpus->first_token + first + done;
        gw_token_file *file = file_with(corpus, at);
        gw_token_range range = {at - file->first_token, GW_MIN(count - done, end_of(file) - at)};
        GW_TRY(read_file(corpus, file, range, tokens + done, error));
        done += range.count;
    }
    return GW_OK;
}

static gw_status check_tokenized(const gw_token_file *file, const gw_corpus_request *request,
                                 gw_error *error) {
    if (request->needs_tokenizer && request->format == GW_TOKENS_DETECT &&
        file->layout.format == GW_TOKENS_TEXT)
        return gw_fail(error, GW_INVALID,
                       "%s is raw text, but the model has its own tokenizer: tokenize it, as in "
                       "`python -m gradwire.tokenize TEXT --tokenizer MODEL --output tokens.npy` "
                       "(see docs/data.md), or set data.format to text to train on its bytes",
                       file->path);
    return GW_OK;
}

static gw_status add_file(gw_corpus *corpus, const gw_corpus_request *request, gw_error *error) {
    gw_path path;
    size_t index = corpus->file_count;
    gw_token_file *file = &corpus->files[index];
    GW_TRY(gw_path_absolute(&path, request->files->directory.text, request->files->names[index],
                            error));
    corpus->file_count++;
    GW_TRY(gw_token_file_open(file, path.text, request->format, request->vocab, error));
    GW_TRY(check_tokenized(file, request, error));
    file->first_token = index > 0 ? end_of(file - 1) : 0;
    if (index >= KEPT_DESCRIPTORS)
        gw_token_file_release(file);
    if (file->layout.format == corpus->files[0].layout.format)
        return GW_OK;
    return gw_fail(error, GW_INVALID, "%s is in the format %s, but %s is in %s", file->path,
                   gw_token_format_name(file->layout.format), request->files->names[0],
                   gw_token_format_name(corpus->files[0].layout.format));
}

static gw_status open_files(gw_corpus *corpus, const gw_corpus_request *request, gw_error *error) {
    if (request->sibling) {
        corpus->files = request->sibling->files;
        corpus->file_count = request->sibling->file_count;
        return GW_OK;
    }
    GW_TRY(GW_NEW(corpus->files, request->files->count, error));
    corpus->owns_files = true;
    do
        GW_TRY(add_file(corpus, request, error));
    while (corpus->file_count < request->files->count);
    return GW_OK;
}

static gw_status choose_part(gw_corpus *corpus, const gw_corpus_request *request, gw_error *error) {
    uint64_t all = end_of(&corpus->files[corpus->file_count - 1]);
    uint64_t first = (uint64_t)(request->from * (double)all);
    uint64_t tokens = (uint64_t)(request->to * (double)all) - first;
    if (tokens <= request->context)
        return gw_fail(error, GW_INVALID,
                       "%s%s is too short: it has %" PRIu64 " tokens, and a context of %u needs %u",
                       tokens == all ? ""
                       : first > 0   ? "the validation part of "
                                     : "the training part of ",
                       request->path, tokens, request->context, request->context + 1);
    corpus->first_token = first;
    corpus->token_count = tokens;
    corpus->window_count = (tokens - 1) / request->context;
    return GW_OK;
}

/* All the tokens if they fit in the blocks, and otherwise blocks from the start to the end. With
 * a NULL `hasher` they are only checked. */
static gw_status read_sample(const gw_corpus *corpus, gw_hasher *hasher, gw_error *error) {
    uint32_t tokens[DIGEST_BLOCK_TOKENS];
    uint64_t all = corpus->token_count, gaps = DIGEST_BLOCKS - 1;
    uint64_t last = GW_MAX(all, DIGEST_BLOCKS * DIGEST_BLOCK_TOKENS) - DIGEST_BLOCK_TOKENS;
    for (uint64_t i = 0; i < DIGEST_BLOCKS; i++) {
        uint64_t first = last / gaps * i + last % gaps * i / gaps; /* last * i / gaps */
        if (first >= all)
            break;
        size_t count = GW_MIN(DIGEST_BLOCK_TOKENS, all - first);
        GW_TRY(read_tokens(corpus, first, count, tokens, error));
        if (hasher)
            gw_hasher_add(hasher, tokens, count * sizeof *tokens);
    }
    return GW_OK;
}

static gw_status fold(const gw_corpus *corpus, uint64_t *digest, gw_error *error) {
    gw_hasher hasher = gw_hasher_begin();
    gw_sha256 sum;
    uint64_t header[] = {*digest, corpus->token_count};
    gw_hasher_add(&hasher, header, sizeof header);
    gw_status status = read_sample(corpus, &hasher, error);
    GW_TRY(gw_hasher_end(&hasher, &sum, error));
    memcpy(digest, sum.bytes, sizeof *digest);
    return status;
}

static gw_status open_corpus(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                             gw_error *error) {
    GW_TRY(gw_path_absolute(&corpus->path, ".", request->path, error));
    GW_TRY(open_files(corpus, request, error));
    corpus->format = corpus->files[0].layout.format;
    GW_TRY(choose_part(corpus, request, error));
    GW_TRY(digest ? fold(corpus, digest, error) : read_sample(corpus, NULL, error));
    corpus->checker = (gw_file_checker){refuse_modified};
    return GW_OK;
}

gw_status gw_corpus_open(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                         gw_error *error) {
    GW_ASSERT(request->files->count > 0);
    *corpus = (gw_corpus){.context = request->context, .vocab = request->vocab};
    gw_status status = open_corpus(corpus, request, digest, error);
    if (status != GW_OK)
        gw_corpus_close(corpus);
    return status;
}

void gw_corpus_close(gw_corpus *corpus) {
    for (size_t i = 0; corpus->owns_files && i < corpus->file_count; i++)
        gw_token_file_close(&corpus->files[i]);
    if (corpus->owns_files)
        free(corpus->files);
    *corpus = (gw_corpus){0};
}

gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error) {
    GW_ASSERT(window < corpus->window_count);
    return read_tokens(corpus, window * corpus->context, (size_t)corpus->context + 1, tokens,
                       error);
}
