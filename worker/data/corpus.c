#include "worker/data/corpus.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/base/numbers.h"
#include "common/wire/digest.h"

#define SNIFFED_BYTES (64 * GW_KIB)

static gw_status fail_on_token(const gw_corpus *corpus, uint32_t token, uint64_t offset,
                               gw_error *error) {
    return gw_fail(error, GW_INVALID,
                   "%s has the byte %u at offset %" PRIu64 ", outside the model's vocabulary of %u",
                   corpus->path.text, token, offset, corpus->vocab);
}

/* Token files, archives and UTF-16 all have zero bytes, and would train a model on nonsense. */
static gw_status check_is_text(const gw_corpus *corpus, gw_mapped_file file, gw_error *error) {
    const uint8_t *zero = memchr(file.bytes, 0, GW_MIN(file.size, SNIFFED_BYTES));
    if (!zero)
        return GW_OK;
    return gw_fail(
        error, GW_INVALID,
        "%s does not look like UTF-8 text (a zero byte at offset %td): convert it, or set "
        "data.format to text to train on its bytes as they are",
        corpus->path.text, zero - file.bytes);
}

static gw_status inspect(gw_corpus *corpus, const gw_corpus_request *request, gw_mapped_file file,
                         uint64_t *digest, gw_error *error) {
    if (file.size == 0)
        return gw_fail(error, GW_INVALID, "%s is empty", request->path);
    if (!request->is_text)
        GW_TRY(check_is_text(corpus, file, error));
    uint64_t first = (uint64_t)(request->from * (double)file.size);
    uint64_t tokens = (uint64_t)(request->to * (double)file.size) - first;
    if (tokens <= request->context)
        return gw_fail(error, GW_INVALID,
                       "%s%s is too short: it has %" PRIu64 " tokens, and a context of %u needs %u",
                       tokens == file.size ? ""
                       : first > 0         ? "the validation part of "
                                           : "the training part of ",
                       request->path, tokens, request->context, request->context + 1);
    for (uint64_t at = first; request->vocab <= UINT8_MAX && at < first + tokens; at++)
        if (file.bytes[at] >= request->vocab)
            return fail_on_token(corpus, file.bytes[at], at, error);
    corpus->first_token = first;
    corpus->window_count = (tokens - 1) / request->context;
    *digest = gw_digest_memory(file.bytes + first, tokens, *digest);
    return GW_OK;
}

gw_status gw_corpus_open(gw_corpus *corpus, const gw_corpus_request *request, uint64_t *digest,
                         gw_error *error) {
    *corpus = (gw_corpus){.context = request->context, .vocab = request->vocab};
    GW_TRY(gw_path_absolute(&corpus->path, ".", request->path, error));
    gw_mapped_file file;
    GW_TRY(gw_file_map(&file, request->path, error));
    gw_status status = inspect(corpus, request, file, digest, error);
    gw_file_unmap(&file);
    GW_TRY(status);
    corpus->descriptor = open(request->path, O_RDONLY | O_CLOEXEC);
    if (corpus->descriptor >= 0)
        return GW_OK;
    corpus->window_count = 0;
    return gw_fail_on_path(error, "open", request->path);
}

void gw_corpus_close(gw_corpus *corpus) {
    if (corpus->window_count > 0)
        close(corpus->descriptor);
    corpus->window_count = 0;
}

/* Read and not mapped, so that a file that shrinks is an error and not a signal. */
gw_status gw_corpus_read(const gw_corpus *corpus, uint64_t window, uint32_t *tokens,
                         gw_error *error) {
    GW_ASSERT(window < corpus->window_count);
    size_t count = (size_t)corpus->context + 1;
    uint64_t offset = corpus->first_token + window * corpus->context;
    uint8_t *bytes = (uint8_t *)tokens;
    ssize_t got = pread(corpus->descriptor, bytes, count, (off_t)offset);
    if (got < 0)
        return gw_fail_on_path(error, "read", corpus->path.text);
    if ((size_t)got < count)
        return gw_fail(error, GW_FAILED, "%s has become shorter since the job began",
                       corpus->path.text);
    for (size_t i = count; i-- > 0;) { /* widened in place, so from the end */
        tokens[i] = bytes[i];
        if (tokens[i] >= corpus->vocab)
            return fail_on_token(corpus, tokens[i], offset + i, error);
    }
    return GW_OK;
}
