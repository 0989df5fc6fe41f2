/* Files are read and not mapped, so that one that shrinks, or a volume that goes away, is an error
 * and not a signal. Either way the page cache holds what is used. */
#include "worker/data/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/sha256.h"

/* Further files are opened for each read. */
#define KEPT_DESCRIPTORS 64

/* Part of the digest's formula. */
#define DIGEST_BLOCKS ((uint64_t)4096)
#define DIGEST_BLOCK_TOKENS ((uint64_t)16384)

typedef struct gw_corpus_file {
    char *path;
    int descriptor; /* or -1 */
    uint64_t bytes;
    uint64_t first_token; /* among those of all files */
    gw_token_layout layout;
} corpus_file;

static uint64_t end_of(const corpus_file *file) {
    return file->first_token + file->layout.array.count;
}

static gw_status open_file(const char *path, int *descriptor, uint64_t *bytes, gw_error *error) {
    struct stat facts;
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (*descriptor < 0)
        return gw_fail_on_path(error, "open", path);
    if (fstat(*descriptor, &facts) != 0)
        return gw_fail_on_path(error, "read", path);
    if (!S_ISREG(facts.st_mode))
        return gw_fail(error, GW_INVALID, "%s is not a regular file", path);
    *bytes = (uint64_t)facts.st_size;
    return GW_OK;
}

static gw_status read_bytes(const corpus_file *file, uint64_t offset, size_t size, uint8_t *out,
                            gw_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->descriptor, out + done, size - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return gw_fail_on_path(error, "read", file->path);
        if (got == 0)
            return gw_fail(error, GW_FAILED, "%s has become shorter since the job began",
                           file->path);
        done += (size_t)GW_MAX(got, 0);
    }
    return GW_OK;
}

static gw_status read_open_file(const corpus_file *file, uint64_t first, size_t count,
                                uint32_t vocab, uint32_t *tokens, gw_error *error) {
    const gw_integer_array *array = &file->layout.array;
    uint8_t bytes[32 * GW_KIB];
    for (size_t done = 0; done < count;) {
        gw_stored_tokens stored = {file->path, &file->layout, bytes, first + done,
                                   GW_MIN(count - done, sizeof bytes / array->item_bytes)};
        GW_TRY(read_bytes(file, array->offset + stored.first * array->item_bytes,
                          stored.count * array->item_bytes, bytes, error));
        GW_TRY(gw_tokens_decode(&stored, vocab, tokens + done, error));
        done += stored.count;
    }
    return GW_OK;
}

static gw_status read_file(const corpus_file *file, uint64_t first, size_t count, uint32_t vocab,
                           uint32_t *tokens, gw_error *error) {
    if (file->descriptor >= 0)
        return read_open_file(file, first, count, vocab, tokens, error);
    corpus_file again = *file;
    gw_status status = open_file(file->path, &again.descriptor, &again.bytes, error);
    if (status == GW_OK && again.bytes != file->bytes)
        status = gw_fail(error, GW_FAILED, "%s has become %s since the job began", file->path,
                         again.bytes < file->bytes ? "shorter" : "longer");
    if (status == GW_OK)
        status = read_open_file(&again, first, count, vocab, tokens, error);
    if (again.descriptor >= 0)
        close(again.descriptor);
    return status;
}

static const corpus_file *file_with(const gw_corpus *corpus, uint64_t token) {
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
        const corpus_file *file = file_with(corpus, at);
        size_t here = GW_MIN(count - done, end_of(file) - at);
        GW_TRY(read_file(file, at - file->first_token, here, corpus->vocab, tokens + done, error));
        done += here;
    }
    return GW_OK;
}

static gw_status inspect(corpus_file *file, const gw_corpus_request *request, gw_error *error) {
    uint8_t bytes[GW_TOKEN_HEAD_BYTES];
    GW_TRY(open_file(file->path, &file->descriptor, &file->bytes, error));
    gw_token_file_head head = {file->path, bytes, GW_MIN(file->bytes, sizeof bytes), file->bytes};
    GW_TRY(read_bytes(file, 0, head.size, bytes, error));
    GW_TRY(gw_token_layout_find(&head, request->format, request->vocab, &file->layout, error));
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
    corpus_file *file = &corpus->files[index];
    GW_TRY(gw_path_absolute(&path, request->files->directory.text, request->files->names[index],
                            error));
    *file = (corpus_file){gw_duplicate(path.text, strlen(path.text) + 1, 1, error), -1,
                          .first_token = index > 0 ? end_of(file - 1) : 0};
    if (!file->path)
        return GW_EXHAUSTED;
    corpus->file_count++;
    GW_TRY(inspect(file, request, error));
    if (index >= KEPT_DESCRIPTORS) {
        close(file->descriptor);
        file->descriptor = -1;
    }
    corpus->format = corpus->files[0].layout.format;
    if (file->layout.format == corpus->format)
        return GW_OK;
    return gw_fail(error, GW_INVALID, "%s is in the format %s, but %s is in %s", file->path,
                   gw_token_format_name(file->layout.format), request->files->names[0],
                   gw_token_format_name(corpus->format));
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

/* All the tokens if they fit in the blocks, and otherwise blocks from the start to the end. */
static gw_status hash_tokens(const gw_corpus *corpus, gw_hasher *hasher, gw_error *error) {
    uint32_t tokens[DIGEST_BLOCK_TOKENS];
    uint64_t all = corpus->token_count, gaps = DIGEST_BLOCKS - 1;
    uint64_t last = GW_MAX(all, DIGEST_BLOCKS * DIGEST_BLOCK_TOKENS) - DIGEST_BLOCK_TOKENS;
    for (uint64_t i = 0; i < DIGEST_BLOCKS; i++) {
        uint64_t first = last / gaps * i + last % gaps * i / gaps; /* last * i / gaps */
        if (first >= all)
            break;
        size_t count = GW_MIN(DIGEST_BLOCK_TOKENS, all - first);
        GW_TRY(read_tokens(corpus, first, count, tokens, error));
        gw_hasher_add(hasher, tokens, count * sizeof *tokens);
    }
    return GW_OK;
}

static gw_status fold(const gw_corpus *corpus, uint64_t *digest, gw_error *error) {
    gw_hasher hasher = gw_hasher_begin();
    gw_sha256 sum;
    uint64_t header[] = {*digest, corpus->token_count};
    gw_hasher_add(&hasher, header, sizeof header);
    gw_status status = hash_tokens(corpus, &hasher, error);
    GW_TRY(gw_hasher_end(&hasher, &sum, error));
    memcpy(digest, sum.bytes, sizeof *digest);
    return status;
}

static gw_status open_corpus(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                             gw_error *error) {
    GW_TRY(gw_path_absolute(&corpus->path, ".", request->path, error));
    GW_TRY(GW_NEW(corpus->files, request->files->count, error));
    do
        GW_TRY(add_file(corpus, request, error));
    while (corpus->file_count < request->files->count);
    GW_TRY(choose_part(corpus, request, error));
    return fold(corpus, digest, error);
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
    for (size_t i = 0; i < corpus->file_count; i++) {
        if (corpus->files[i].descriptor >= 0)
            close(corpus->files[i].descriptor);
        free(corpus->files[i].path);
    }
    free(corpus->files);
    *corpus = (gw_corpus){0};
}

gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error) {
    GW_ASSERT(window < corpus->window_count);
    return read_tokens(corpus, window * corpus->context, (size_t)corpus->context + 1, tokens,
                       error);
}
