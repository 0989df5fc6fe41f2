#include "worker/data/digest_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/wire/digest.h"
#include "common/wire/sha256.h"

#define FORMAT_DIRECTORY "digests-v1"
#define RECORD_LIMIT_BYTES (16 * GW_MIB) /* enough for a million files */

/* Images that are built reproducibly give all their files a time in 1970 or 1980. */
#define EARLIEST_TRUE_TIME_S 946684800

typedef struct entry {
    uint64_t key, digest;
} entry;

uint64_t gw_digest_cache_key(const gw_token_file *file) {
    if (file->stamp.changed_s < EARLIEST_TRUE_TIME_S)
        return 0;
    const char *name = strrchr(file->path, '/');
    uint64_t key = gw_digest_memory(name, strlen(name), file->layout.format);
    return gw_digest_memory(&file->stamp, sizeof file->stamp, key);
}

static int compare_keys(const void *first, const void *second) {
    uint64_t a = ((const entry *)first)->key, b = ((const entry *)second)->key;
    return (a > b) - (a < b);
}

static gw_status record_path(const char *directory, const gw_corpus *corpus, gw_path *path,
                             gw_error *error) {
    gw_sha256_text name;
    gw_piece text = {(const uint8_t *)corpus->path.text, strlen(corpus->path.text)};
    GW_TRY(gw_sha256_text_of(text, &name, error));
    GW_TRY(gw_path_join(path, directory, FORMAT_DIRECTORY, error));
    return gw_path_join(path, path->text, name.text, error);
}

/* Returns the entries, for free(), or NULL. */
static entry *read_record(int descriptor, size_t *count) {
    struct stat facts;
    gw_error error;
    if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_uid != geteuid() ||
        (uint64_t)facts.st_size > RECORD_LIMIT_BYTES ||
        (size_t)facts.st_size % sizeof(entry) != sizeof(uint64_t))
        return NULL;
    *count = (size_t)facts.st_size / sizeof(entry);
    entry *entries = gw_allocate(*count + 1, sizeof(entry), &error);
    if (entries && read(descriptor, entries, (size_t)facts.st_size) == facts.st_size &&
        entries[*count].key == gw_digest_memory(entries, *count * sizeof(entry), 0))
        return entries;
    free(entries);
    return NULL;
}

void gw_digest_cache_load(const char *directory, gw_corpus *corpus) {
    gw_path path;
    gw_error error;
    if (record_path(directory, corpus, &path, &error) != GW_OK)
        return;
    int descriptor = open(path.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0)
        return;
    size_t count = 0;
    entry *entries = read_record(descriptor, &count);
    close(descriptor);
    for (size_t i = 0; entries && i < corpus->file_count; i++) {
        entry wanted = {gw_digest_cache_key(&corpus->files[i])};
        const entry *found = bsearch(&wanted, entries, count, sizeof wanted, compare_keys);
        corpus->files[i].digest = found ? found->digest : 0;
    }
    free(entries);
}

/* Nothing is synced: a record that a power loss tears fails its checksum. */
static gw_status write_record(const char *path, const void *bytes, size_t size, gw_error *error) {
    gw_path parent, staged;
    gw_path_parent(&parent, path);
    if (mkdir(parent.text, 0700) != 0 && errno != EEXIST)
        return gw_fail_on_path(error, "create", parent.text);
    GW_TRY(gw_path_join(&staged, parent.text, ".XXXXXX", error));
    int descriptor = mkostemp(staged.text, O_CLOEXEC);
    if (descriptor < 0)
        return gw_fail_on_path(error, "write in", parent.text);
    errno = ENOSPC; /* which a short write does not say */
    bool is_whole = write(descriptor, bytes, size) == (ssize_t)size;
    if (close(descriptor) == 0 && is_whole && rename(staged.text, path) == 0)
        return GW_OK;
    gw_status status = gw_fail_on_path(error, "write", path);
    unlink(staged.text);
    return status;
}

gw_status gw_digest_cache_save(const char *directory, const gw_corpus *corpus, gw_error *error) {
    gw_path path;
    entry *entries;
    size_t count = 0;
    GW_TRY(record_path(directory, corpus, &path, error));
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(GW_NEW(entries, corpus->file_count + 1, error));
    for (size_t i = 0; i < corpus->file_count; i++) {
        entries[count] = (entry){gw_digest_cache_key(&corpus->files[i]), corpus->files[i].digest};
        count += entries[count].key && entries[count].digest;
    }
    qsort(entries, count, sizeof(entry), compare_keys);
    entries[count].key = gw_digest_memory(entries, count * sizeof(entry), 0);
    gw_status status =
        write_record(path.text, entries, count * sizeof(entry) + sizeof(uint64_t), error);
    free(entries);
    return status;
}
