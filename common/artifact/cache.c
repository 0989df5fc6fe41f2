#include "common/artifact/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/artifact/staging.h"
#include "common/base/file_lock.h"
#include "common/base/memory.h"
#include "common/base/privacy.h"
#include "common/base/text.h"

#define FORMAT_DIRECTORY "v1"
#define USE_SUFFIX ".use"
#define FALLBACK_DIRECTORY "/var/tmp/gradwire-%u"

typedef struct cache_entry {
    gw_sha256_text id;
    uint64_t bytes;
    double used_s;
} cache_entry;

/* The cache while its lock is held. */
typedef struct cache_index {
    gw_path path;
    DIR *directory;
    cache_entry *entries; /* all but the one that is being added */
    size_t count, capacity;
    uint64_t bytes;
} cache_index;

gw_status gw_cache_default_directory(gw_path *directory, gw_error *error) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (caches && caches[0] == '/')
        return gw_path_join(directory, caches, "gradwire/artifacts", error);
    if (home && home[0] == '/' && access(home, W_OK) == 0)
        return gw_path_join(directory, home, ".cache/gradwire/artifacts", error);
    gw_format(directory->text, sizeof directory->text, FALLBACK_DIRECTORY "/artifacts", getuid());
    return GW_OK;
}

gw_status gw_cache_path(const gw_cache *cache, const char *id, gw_path *path, gw_error *error) {
    GW_TRY(gw_path_absolute(path, cache->directory.text, FORMAT_DIRECTORY, error));
    return gw_path_join(path, path->text, id, error);
}

void gw_cache_make_private(const gw_cache *cache) {
    gw_path path;
    gw_error ignored; /* gw_cache_admit reports it */
    if (gw_path_absolute(&path, cache->directory.text, FORMAT_DIRECTORY, &ignored) == GW_OK)
        gw_path_make_private(path.text);
}

/* Any user could have created that directory first. */
static gw_status check_fallback_directory(const gw_cache *cache, gw_error *error) {
    char top[64];
    struct stat facts;
    gw_format(top, sizeof top, FALLBACK_DIRECTORY, getuid());
    if (strncmp(cache->directory.text, top, strlen(top)) != 0 ||
        cache->directory.text[strlen(top)] != '/')
        return GW_OK;
    if ((mkdir(top, S_IRWXU) != 0 && errno != EEXIST) || lstat(top, &facts) != 0)
        return gw_fail_on_path(error, "create the directory", top);
    if (facts.st_uid != geteuid())
        return gw_fail(error, GW_INVALID,
                       "%s belongs to another user (%u), who could read what is cached in it: name "
                       "another directory with --cache",
                       top, facts.st_uid);
    return GW_OK;
}

static int open_use(const cache_index *all, const char *id, int flags) {
    char name[GW_SHA256_TEXT_BYTES + sizeof USE_SUFFIX];
    gw_format(name, sizeof name, "%s" USE_SUFFIX, id);
    return openat(dirfd(all->directory), name, flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0666);
}

static gw_status list_entries(cache_index *all, const char *new_id, gw_error *error) {
    for (const struct dirent *found; (found = readdir(all->directory));) {
        cache_entry one = {0};
        gw_format(one.id.text, sizeof one.id.text, "%.64s", found->d_name);
        if (!gw_sha256_is_text(one.id.text) || strcmp(one.id.text, new_id) == 0 ||
            strcmp(found->d_name + strlen(one.id.text), USE_SUFFIX) != 0)
            continue;
        char text[32] = "";
        struct stat facts;
        int use = open_use(all, one.id.text, 0);
        if (use < 0)
            continue;
        if (fstat(use, &facts) == 0 && read(use, text, sizeof text - 1) >= 0)
            one.used_s = (double)facts.st_mtim.tv_sec + (double)facts.st_mtim.tv_nsec / 1e9;
        close(use);
        one.bytes = GW_MIN(strtoull(text, NULL, 10), GW_ARTIFACT_LIMIT_BYTES);
        GW_TRY(gw_reserve(&all->entries, &all->capacity, all->count + 1, sizeof one, error));
        all->entries[all->count++] = one;
        all->bytes += one.bytes;
    }
    return GW_OK;
}

static int compare_use(const void *first, const void *second) {
    double a = ((const cache_entry *)first)->used_s, b = ((const cache_entry *)second)->used_s;
    return (a > b) - (a < b);
}

static void evict_unless_used(cache_index *all, const cache_entry *victim) {
    gw_path path, staging, lock;
    gw_error error;
    int use = open_use(all, victim->id.text, 0);
    if (use >= 0 && flock(use, LOCK_EX | LOCK_NB) == 0 &&
        gw_path_join(&path, all->path.text, victim->id.text, &error) == GW_OK &&
        gw_target_staging(path.text, &staging, &error) == GW_OK) {
        gw_directory_remove(path.text);
        gw_directory_remove(staging.text);
        gw_staging_lock_path(&staging, &lock);
        unlink(lock.text);
        snprintf(path.text + strlen(path.text), sizeof path.text - strlen(path.text), USE_SUFFIX);
        unlink(path.text);
        all->bytes -= victim->bytes;
    }
    if (use >= 0)
        close(use);
}

static gw_status make_room(cache_index *all, const gw_cache *cache, const char *id, uint64_t bytes,
                           gw_error *error) {
    struct statvfs disk;
    if (fstatvfs(dirfd(all->directory), &disk) != 0)
        return gw_fail_on_path(error, "measure", all->path.text);
    uint64_t limit = cache->limit_bytes ? cache->limit_bytes : disk.f_blocks * disk.f_frsize / 2;
    GW_TRY(list_entries(all, id, error));
    bool is_here = faccessat(dirfd(all->directory), id, F_OK, 0) == 0;
    uint64_t room = is_here ? limit : GW_MIN(limit, all->bytes + disk.f_bavail * disk.f_frsize);
    if (all->count > 0)
        qsort(all->entries, all->count, sizeof(cache_entry), compare_use);
    for (size_t i = 0; bytes <= room && all->bytes + bytes > room && i < all->count; i++)
        evict_unless_used(all, &all->entries[i]);
    if (all->bytes + bytes <= limit)
        return GW_OK;
    return gw_fail(error, GW_EXHAUSTED,
                   "%s does not fit in the cache %s, which may hold %s%s: raise --cache-size, or "
                   "set data.mounted",
                   gw_bytes_text((double)bytes).text, cache->directory.text,
                   gw_bytes_text((double)limit).text,
                   bytes <= limit ? " and is taken by other jobs" : "");
}

static gw_status take_place(const cache_index *all, const char *id, uint64_t bytes, int *pin,
                            gw_error *error) {
    *pin = open_use(all, id, O_CREAT);
    if (*pin < 0 || flock(*pin, LOCK_SH) != 0 || dprintf(*pin, "%" PRIu64 "\n", bytes) < 0)
        return gw_fail_on_path(error, "write in", all->path.text);
    return GW_OK;
}

gw_status gw_cache_admit(const gw_cache *cache, const char *id, uint64_t bytes, int *pin,
                         gw_error *error) {
    cache_index all = {0};
    gw_path lock_path;
    int lock;
    GW_ASSERT(gw_sha256_is_text(id));
    GW_TRY(check_fallback_directory(cache, error));
    GW_TRY(gw_path_absolute(&all.path, cache->directory.text, FORMAT_DIRECTORY, error));
    GW_TRY(gw_directory_create_private(all.path.text, error));
    GW_TRY(gw_path_join(&lock_path, all.path.text, GW_LOCK_FILE, error));
    GW_TRY(gw_file_lock(lock_path.text, &lock, error));
    all.directory = opendir(all.path.text); /* only now, so that NFS lists what others have added */
    gw_status status = all.directory ? make_room(&all, cache, id, bytes, error)
                                     : gw_fail_on_path(error, "open", all.path.text);
    if (all.directory && status == GW_OK)
        status = take_place(&all, id, bytes, pin, error);
    if (all.directory)
        closedir(all.directory);
    close(lock);
    free(all.entries);
    return status;
}
