#include "common/artifact/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/file_lock.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/wire/digest.h"

/* With more files than this, one sync of the file system is quicker than one of each. */
#define SINGLY_SYNCED_LIMIT 64
#define RESERVED_FROM_BYTES GW_MIB

gw_status gw_target_resolve(const char *directory, gw_path *target, gw_error *error) {
    gw_path given, parent;
    GW_TRY(gw_path_absolute(&given, ".", directory, error));
    for (size_t end = strlen(given.text); end > 1 && given.text[end - 1] == '/';)
        given.text[--end] = '\0';
    gw_path_parent(&parent, given.text);
    GW_TRY(gw_directory_create(parent.text, error));
    bool exists = gw_path_exists(given.text);
    if (!realpath(exists ? given.text : parent.text, target->text))
        return gw_fail_on_path(error, exists ? "follow the link" : "find", given.text);
    if (!exists)
        GW_TRY(gw_path_join(target, target->text, strrchr(given.text, '/') + 1, error));
    gw_path_parent(&parent, target->text);

    struct statx facts;
    if (exists &&
        (statx(AT_FDCWD, target->text, 0, STATX_TYPE, &facts) != 0 || !S_ISDIR(facts.stx_mode)))
        return gw_fail(error, GW_INVALID, "%s is there already, and is not a directory", directory);
    if (exists && (facts.stx_attributes & STATX_ATTR_MOUNT_ROOT))
        return gw_fail(error, GW_INVALID,
                       "%s is a mount point, which cannot appear all at once: name a directory "
                       "inside it",
                       directory);
    return access(parent.text, W_OK) == 0 ? GW_OK : gw_fail_on_path(error, "write in", parent.text);
}

gw_status gw_target_staging(const char *target, gw_path *staging, gw_error *error) {
    const char *name = strrchr(target, '/') + 1;
    char hidden[NAME_MAX + 1];
    if ((size_t)snprintf(hidden, sizeof hidden, ".%s.gradwire-partial", name) >= sizeof hidden)
        snprintf(hidden, sizeof hidden, ".%016" PRIx64 ".gradwire-partial",
                 gw_digest_memory(name, strlen(name), 0));
    gw_path_parent(staging, target);
    return gw_path_join(staging, staging->text, hidden, error);
}

void gw_staging_lock_path(const gw_path *staging, gw_path *lock) {
    int stem = (int)(strlen(staging->text) - strlen("partial"));
    snprintf(lock->text, sizeof lock->text, "%.*slock", stem, staging->text);
}

gw_status gw_fail_on_occupied(gw_error *error, const char *target, const char *path) {
    return gw_fail(error, GW_INVALID,
                   "%s already holds something else (%.200s differs), and was left as it is: move "
                   "it, or name another directory",
                   target, path);
}

/* Opens the target if it seems to hold the listing's files. Leaves `storage` closed if it is
 * missing or empty, or may be repaired. */
static gw_status open_existing(gw_storage *storage, const gw_staging_request *request,
                               const char *target, gw_error *error) {
    if (!gw_path_exists(target))
        return GW_OK;
    gw_listing found = {0};
    gw_status status = gw_storage_scan(storage, target, (gw_selection){0}, &found, error);
    const char *difference = status ? NULL : gw_listing_difference(&found, request->listing);
    if (status != GW_OK || difference)
        gw_storage_close(storage);
    if (status != GW_OK)
        gw_error_prefix(error, "%.150s is there already, and was left as it is", target);
    else if (difference && found.count > 0)
        status = gw_fail_on_occupied(error, target, difference);
    gw_listing_free(&found);
    storage->listing = request->listing;
    storage->is_stamped = false;
    storage->is_writable = request->repairs;
    return request->repairs ? GW_OK : status;
}

static mode_t widest_mode(const gw_listing *listing) {
    return listing->is_private ? S_IRWXU : ACCESSPERMS;
}

/* Where all may write, as in /tmp, another user could have made the directory to read what
 * arrives. */
static bool is_planted(const char *staging, const struct stat *facts) {
    gw_path parent;
    struct stat around;
    gw_path_parent(&parent, staging);
    return facts->st_uid != geteuid() && stat(parent.text, &around) == 0 &&
           (around.st_mode & (S_IWGRP | S_IWOTH)) && around.st_uid != facts->st_uid;
}

static gw_status lock(gw_storage *storage, gw_staging_request *request, gw_error *error) {
    const char *staging = storage->staging.text;
    gw_staging_lock_path(&storage->staging, &storage->lock_path);
    gw_status status = gw_file_try_lock(storage->lock_path.text, &storage->lock, error);
    request->is_busy = status == GW_TIMEOUT;
    if (request->is_busy)
        return gw_fail(error, GW_INVALID, "another gradwire process is receiving %s",
                       storage->path.text);
    GW_TRY(status);
    storage->is_blank = mkdir(staging, widest_mode(request->listing)) == 0;
    if (!storage->is_blank && errno != EEXIST)
        return gw_fail_on_path(error, "create the directory", staging);
    storage->root = open(staging, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat opened;
    if (storage->root < 0 || fstat(storage->root, &opened) != 0)
        return gw_fail_on_path(error, "open", staging);
    if (!storage->is_blank && !request->repairs && is_planted(staging, &opened))
        return gw_fail(error, GW_INVALID,
                       "%s belongs to another user (%u), who could read what arrives in it: have "
                       "it removed, or name another directory",
                       staging, opened.st_uid);
    return GW_OK;
}

/* A damaged directory becomes the staged one, so that its intact pieces are kept. */
static gw_status restage(gw_storage *storage, gw_error *error) {
    int damaged = open(storage->path.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (damaged < 0)
        return gw_fail_on_path(error, "repair", storage->path.text);
    gw_status status = GW_OK;
    if (rename(storage->path.text, storage->staging.text) == 0) {
        close(storage->root);
        storage->root = damaged;
        storage->is_blank = false;
        return GW_OK;
    }
    if (errno == ENOTEMPTY || errno == EEXIST) /* an earlier repair is there to resume */
        gw_directory_remove(storage->path.text);
    else
        status = gw_fail_on_path(error, "repair", storage->path.text);
    close(damaged);
    return status;
}

/* The target is looked at again under the lock: its last holder may just have published it. */
static gw_status open_or_stage(gw_storage *storage, gw_staging_request *request,
                               const gw_path *target, gw_error *error) {
    GW_TRY(open_existing(storage, request, target->text, error));
    if (storage->root >= 0)
        return GW_OK;
    gw_storage existing = GW_STORAGE_INIT;
    *storage = (gw_storage){request->listing, *target, -1, .is_writable = true};
    GW_TRY(gw_target_staging(target->text, &storage->staging, error));
    GW_TRY(lock(storage, request, error));
    gw_status status = open_existing(&existing, request, target->text, error);
    if (status == GW_OK && existing.root < 0)
        return request->repairs && gw_path_exists(target->text) ? restage(storage, error) : GW_OK;
    rmdir(storage->staging.text);
    gw_storage_close(storage);
    *storage = existing;
    return status;
}

/* An empty target is replaced, so its permissions are carried over. */
static void inherit_access(const gw_storage *storage) {
    struct stat facts;
    if (stat(storage->path.text, &facts) != 0)
        return;
    bool keeps_group = fchown(storage->root, facts.st_uid, facts.st_gid) == 0 ||
                       fchown(storage->root, (uid_t)-1, facts.st_gid) == 0;
    fchmod(storage->root, S_IRWXU | (facts.st_mode & (keeps_group ? 07777U : 07707U)));
}

/* Leaves only plain files of the listing, so that no write can follow a link out of the directory.
 * Adds the space that those take already to `*kept_bytes`. */
static gw_status sweep(const gw_storage *storage, uint64_t *kept_bytes, gw_error *error) {
    char *top = (char *)storage->staging.text;
    FTS *tree = fts_open((char *[]){top, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!tree)
        return gw_fail_on_path(error, "read", top);
    gw_status status = GW_OK;
    for (FTSENT *found; status == GW_OK && (found = fts_read(tree));) {
        if (found->fts_level == FTS_ROOTLEVEL || found->fts_info == FTS_D)
            continue;
        const gw_entry *entry =
            gw_listing_find(storage->listing, found->fts_path + strlen(top) + 1);
        const struct stat *facts = found->fts_statp;
        if (found->fts_info == FTS_F && entry && entry->size > 0 && facts->st_nlink == 1 &&
            (entry->kind == GW__ENTRY_KIND__ENTRY_KIND_EXECUTABLE) == !!(facts->st_mode & S_IXUSR))
            *kept_bytes += (uint64_t)facts->st_blocks * 512;
        else if (remove(found->fts_path) != 0 && errno != ENOTEMPTY)
            status = gw_fail_on_path(error, "remove", found->fts_path);
    }
    fts_close(tree);
    return status;
}

static gw_status check_space(const gw_storage *storage, uint64_t kept_bytes, gw_error *error) {
    struct statvfs disk;
    uint64_t needed = storage->listing->bytes - GW_MIN(kept_bytes, storage->listing->bytes);
    if (fstatvfs(storage->root, &disk) != 0 || disk.f_blocks == 0 ||
        needed <= (uint64_t)disk.f_bavail * disk.f_frsize)
        return GW_OK;
    return gw_fail(error, GW_EXHAUSTED,
                   "the disk is too full for %s: it needs %s more, and %s is free",
                   storage->path.text, gw_bytes_text((double)needed).text,
                   gw_bytes_text((double)disk.f_bavail * (double)disk.f_frsize).text);
}

/* Returns false with errno set. */
static bool create_entry(int root, const gw_entry *entry, mode_t widest) {
    char path[GW_ENTRY_PATH_LIMIT + 2];
    bool is_directory = entry->kind == GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY;
    snprintf(path, sizeof path, "%s%s", entry->path, is_directory ? "/" : "");
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdirat(root, path, widest) != 0 && errno != EEXIST)
            return false;
        *slash = '/';
    }
    if (is_directory)
        return true;
    mode_t mode = widest & (entry->kind == GW__ENTRY_KIND__ENTRY_KIND_EXECUTABLE ? 0777 : 0666);
    int file = openat(root, path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, mode);
    if (file >= 0 && widest == S_IRWXU) /* an earlier attempt may have left it */
        fchmod(file, mode);
    bool created = file >= 0 && ftruncate(file, (off_t)entry->size) == 0;
    if (created &&
        entry->size >= RESERVED_FROM_BYTES) /* so that pieces in any order lie together */
        created =
            fallocate(file, 0, 0, (off_t)entry->size) == 0 || (errno != ENOSPC && errno != EDQUOT);
    if (file >= 0)
        close(file);
    return created;
}

gw_status gw_staging_open(gw_storage *storage, gw_staging_request *request, gw_error *error) {
    const gw_listing *listing = request->listing;
    gw_path target;
    /* A directory that may be repaired can vanish at any moment, into another process's staging. */
    GW_TRY(request->repairs ? gw_path_absolute(&target, ".", request->directory, error)
                            : gw_target_resolve(request->directory, &target, error));
    GW_TRY(open_or_stage(storage, request, &target, error));
    if (!storage->staging.text[0])
        return GW_OK;
    uint64_t kept_bytes = 0;
    if (listing->is_private || gw_path_exists(target.text)) /* which may be private too */
        fchmod(storage->root, S_IRWXU);
    GW_TRY(sweep(storage, &kept_bytes, error));
    gw_status status = check_space(storage, kept_bytes, error);
    for (size_t i = 0; i < listing->count && status == GW_OK; i++)
        if (!create_entry(storage->root, &listing->entries[i], widest_mode(listing)))
            status = gw_storage_fail(storage, "create", &listing->entries[i], error);
    if (status != GW_OK && kept_bytes == 0) /* it would only take space, with nothing to resume */
        gw_directory_remove(storage->staging.text);
    return status;
}

/* Syncs the entry, and every directory above it. Returns false with errno set. */
static bool sync_entry(int root, const gw_entry *entry) {
    char path[GW_ENTRY_PATH_LIMIT + 1];
    snprintf(path, sizeof path, "%s", entry->path);
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        int file = openat(root, path, O_RDONLY | O_CLOEXEC);
        bool synced = file >= 0 && fsync(file) == 0;
        if (file >= 0)
            close(file);
        if (!synced)
            return false;
    }
    return true;
}

gw_status gw_staging_publish(gw_storage *storage, gw_error *error) {
    const gw_listing *listing = storage->listing;
    if (storage->blocks || (!storage->staging.text[0] && storage->bytes_written == 0))
        return GW_OK;
    if (listing->count > SINGLY_SYNCED_LIMIT && syncfs(storage->root) != 0)
        return gw_fail_on_path(error, "sync", storage->path.text);
    for (size_t i = 0; listing->count <= SINGLY_SYNCED_LIMIT && i < listing->count; i++)
        if (!sync_entry(storage->root, &listing->entries[i]))
            return gw_storage_fail(storage, "sync", &listing->entries[i], error);
    if (!storage->staging.text[0])
        return GW_OK;
    inherit_access(storage);
    GW_TRY(gw_directory_publish(storage->staging.text, storage->path.text, error));
    gw_storage_unlock(storage);
    return GW_OK;
}

uint64_t gw_staging_copy_id(const gw_storage *storage) {
    char host[256] = "";
    struct statx facts;
    if (storage->root < 0 || statx(storage->root, "", AT_EMPTY_PATH, STATX_ALL, &facts) != 0 ||
        gethostname(host, sizeof host - 1) != 0)
        return gw_random_id();
    /* Without a time of birth, machines that are clones of each other would seem to be one. */
    struct statx_timestamp time = facts.stx_mask & STATX_BTIME ? facts.stx_btime : facts.stx_mtime;
    uint64_t marks[] = {facts.stx_ino, (uint64_t)time.tv_sec, time.tv_nsec,
                        gw_digest_memory(storage->path.text, strlen(storage->path.text), 0)};
    return gw_digest_memory(marks, sizeof marks, gw_digest_memory(host, strlen(host), 0)) | 1;
}
