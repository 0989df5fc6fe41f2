#include "worker/data/verifier.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "common/wire/digest.h"
#include "worker/data/digest_cache.h"
#include "worker/data/token_digest.h"

enum {
    SMALL_TOKENS = 1 << 26, /* this many are read in a fraction of a second */
    REPORT_MS = 30000
};

/* The reading of those files of a corpus that have no digest. */
typedef struct reading {
    const gw_verifier *verifier;
    gw_corpus *corpus;
    uint64_t digest; /* of the file under way, so far */
    uint64_t tokens_read, token_count;
    int64_t reported_ms;
} reading;

static void remember(const reading *work) {
    const gw_verifier_options *options = &work->verifier->options;
    gw_error error;
    if (gw_digest_cache_save(options->cache_directory, work->corpus, &error) != GW_OK)
        gw_log(GW_LOG_WARN, "job=%s the data's digest cannot be kept for later jobs: %s",
               options->job, error.message);
}

static gw_status add_tokens(void *context, const uint32_t *tokens, size_t count, gw_error *error) {
    reading *work = context;
    const gw_verifier_options *options = &work->verifier->options;
    work->digest = gw_token_digest_add(work->digest, tokens, count);
    work->tokens_read += count;
    if (work->verifier->is_large && gw_now_ms() - work->reported_ms >= REPORT_MS) {
        gw_log(GW_LOG_INFO, "job=%s has read %.0f%% of %s", options->job,
               100 * (double)work->tokens_read / (double)work->token_count,
               work->corpus->path.text);
        remember(work);
        work->reported_ms = gw_now_ms();
    }
    return options->moved(options->context, error);
}

static gw_status read_files(reading *work, gw_error *error) {
    for (size_t n = 0; n < work->corpus->file_count; n++) {
        gw_token_file *file = &work->corpus->files[n];
        if (file->digest)
            continue;
        work->digest = GW_NO_TOKENS_DIGEST;
        GW_TRY(gw_token_file_scan(file, work->corpus->vocab, (gw_token_visitor){add_tokens, work},
                                  error));
        file->digest = work->digest;
    }
    return GW_OK;
}

/* The files that were read to their ends are remembered even if the reading is interrupted. */
static gw_status complete_digests(const gw_verifier *verifier, gw_corpus *corpus, gw_error *error) {
    reading work = {verifier, corpus, .reported_ms = gw_now_ms()};
    uint64_t bytes = 0;
    for (size_t n = 0; n < corpus->file_count; n++) {
        const gw_token_file *file = &corpus->files[n];
        work.token_count += file->digest ? 0 : file->layout.array.count;
        bytes += file->digest ? 0 : file->stamp.bytes;
    }
    if (!verifier->is_large || bytes == 0)
        return read_files(&work, error);
    gw_log(GW_LOG_INFO, "job=%s reading %s of %s for its digest", verifier->options.job,
           gw_bytes_text((double)bytes).text, corpus->path.text);
    gw_status status = read_files(&work, error);
    remember(&work);
    return status;
}

static gw_status digest_tokens(const gw_verifier *verifier, uint64_t *digest, gw_error *error) {
    *digest = GW_NO_TOKENS_DIGEST;
    for (size_t i = 0; i < verifier->corpus_count; i++) {
        GW_TRY(complete_digests(verifier, verifier->corpora[i], error));
        for (size_t n = 0; n < verifier->corpora[i]->file_count; n++) {
            const gw_token_file *file = &verifier->corpora[i]->files[n];
            *digest = gw_token_digest_join(*digest, file->digest, file->layout.array.count);
        }
    }
    return GW_OK;
}

static uint64_t digest_stamps(const gw_verifier *verifier) {
    uint64_t digest = 0;
    for (size_t i = 0; verifier->is_large && i < verifier->corpus_count; i++) {
        for (size_t n = 0; n < verifier->corpora[i]->file_count; n++) {
            const gw_token_file *file = &verifier->corpora[i]->files[n];
            uint64_t key = gw_digest_cache_key(file);
            if (!key)
                return 0;
            digest = gw_digest_memory(&key, sizeof key, digest);
        }
    }
    return digest;
}

/* A new stamp may come from a touch or a chmod, so the tokens decide. */
static gw_status verify(gw_verifier *verifier, gw_token_file *file, gw_error *error) {
    uint64_t digest;
    bool was_known = file->digest != 0;
    file->digest = 0;
    GW_TRY(digest_tokens(verifier, &digest, error));
    if (digest == verifier->digest.tokens)
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "the data has changed since the job began: %s%s has other tokens now",
                   file->path, was_known ? "" : ", or another of its files,");
}

static gw_status check_file(void *context, gw_token_file *file, const gw_file_stamp *stamp,
                            gw_error *error) {
    gw_verifier *verifier = context;
    if (verifier->fault.status == GW_OK && !gw_file_stamp_equal(stamp, &file->stamp) &&
        verify(verifier, file, error) != GW_OK)
        verifier->fault = *error;
    if (verifier->fault.status != GW_OK)
        *error = verifier->fault;
    return verifier->fault.status;
}

gw_status gw_verifier_start(gw_verifier *verifier, gw_corpus *training, gw_corpus *validation,
                            const gw_verifier_options *options, gw_error *error) {
    *verifier = (gw_verifier){*options,
                              {training, validation},
                              validation->owns_files ? 2 : 1,
                              training->token_count + validation->token_count > SMALL_TOKENS};
    training->checker = validation->checker = (gw_file_checker){check_file, verifier};
    for (size_t i = 0; verifier->is_large && i < verifier->corpus_count; i++)
        gw_digest_cache_load(options->cache_directory, verifier->corpora[i]);
    uint64_t stamps = digest_stamps(verifier);
    for (size_t i = 0; stamps && i < GW_COUNT(options->known); i++) {
        if (options->known[i].stamps == stamps && options->known[i].tokens) {
            verifier->digest = options->known[i];
            return GW_OK;
        }
    }
    GW_TRY(digest_tokens(verifier, &verifier->digest.tokens, error));
    verifier->digest.stamps = digest_stamps(verifier); /* reading renews them */
    return GW_OK;
}
