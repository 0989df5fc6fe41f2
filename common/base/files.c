#include "common/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file_lock.h"

gw_status gw_path_join(gw_path *out, const char *directory, const char *name, gw_error *error) {
    gw_path joined;
    int length = name[0] == '/'
                     ? snprintf(joined.text, sizeof joined.text, "%s", name)
                     : snprintf(joined.text, sizeof joined.text, "%s/%s", directory, name);
    if ((size_t)length >= sizeof joined.text)
        return gw_fail(error, GW_INVALID, "the path %.100s... is too long", joined.text);
    *out = joined;
    return GW_OK;
}

gw_status gw_path_absolute(gw_path *out, const char *base, const char *name, gw_error *error) {
    gw_path directory;
    if (!getcwd(directory.text, sizeof directory.text))
        return gw_fail_on_path(error, "find", "the current directory");
    if (strcmp(base, ".") != 0)
        GW_TRY(gw_path_join(&directory, directory.text, base, error));
    return gw_path_join(out, directory.text, name, error);
}

void gw_path_parent(gw_path *out, const char *path) {
    const char *slash = strrchr(path, '/');
    if (slash)
        snprintf(out->text, sizeof out->text, "%.*s", (int)(slash - path) + (slash == path), path);
    else
        snprintf(out->text, sizeof out->text, ".");
}

bool gw_path_exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

bool gw_errno_may_pass(int number) {
    return number == EIO || number == ESTALE || number == ETIMEDOUT || number == ENOTCONN ||
           number == ENOLCK || number == EMFILE || number == ENFILE;
}

gw_status gw_fail_on_path(gw_error *error, const char *verb, const char *path) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == ENOMEM || errno == EFBIG;
    gw_status status = full ? GW_EXHAUSTED : gw_errno_may_pass(errno) ? GW_FAILED : GW_INVALID;
    return gw_fail(error, status, "could not %s %s: %s", verb, path, strerror(errno));
}

gw_status gw_walk_check(const FTSENT *found, gw_error *error) {
    if (found->fts_info == FTS_DC)
        return gw_fail(error, GW_INVALID, "%s is a link to a directory that it lies in",
                       found->fts_path);
    if (found->fts_info != FTS_DNR && found->fts_info != FTS_ERR && found->fts_info != FTS_NS)
        return GW_OK;
    errno = found->fts_errno;
    return gw_fail_on_path(error, "read", found->fts_path);
}

static gw_status map_descriptor(gw_mapped_file *file, int descriptor, const char *path,
                                gw_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return gw_fail_on_path(error, "read", path);
    if (!S_ISREG(facts.st_mode))
        return gw_fail(error, GW_INVALID, "%s is %s", path,
                       S_ISDIR(facts.st_mode) ? "a directory, not a file" : "not a regular file");
    if (facts.st_size == 0)
        return GW_OK;
    void *bytes = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return gw_fail_on_path(error, "map", path);
    *file = (gw_mapped_file){bytes, (size_t)facts.st_size};
    return GW_OK;
}

gw_status gw_file_map(gw_mapped_file *file, const char *path, gw_error *error) {
    *file = (gw_mapped_file){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (descriptor < 0)
        return gw_fail_on_path(error, "open", path);
    gw_status status = map_descriptor(file, descriptor, path, error);
    close(descriptor);
    return status;
}

void gw_file_unmap(gw_mapped_file *file) {
    if (file->bytes)
        munmap((void *)file->bytes, file->size);
    *file = (gw_mapped_file){0};
}

gw_status gw_file_create(FILE **file, const char *path, gw_error *error) {
    *file = fopen(path, "wxe");
    return *file ? GW_OK : gw_fail_on_path(error, "create", path);
}

gw_status gw_file_close(FILE *file, const char *path, gw_error *error) {
    bool written = !ferror(file) && fflush(file) == 0 && fsync(fileno(file)) == 0;
    gw_status status = written ? GW_OK : gw_fail_on_path(error, "write", path);
    if (fclose(file) != 0 && written)
        return gw_fail_on_path(error, "write", path);
    return status;
}

gw_status gw_file_replace(const char *path, const char *text, gw_error *error) {
    gw_path parent, staged;
    gw_path_parent(&parent, path);
    GW_TRY(gw_path_join(&staged, parent.text, ".new-XXXXXX", error));
    int descriptor = mkostemp(staged.text, O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!file)
        return gw_fail_on_path(error, "create", path);
    fputs(text, file);
    gw_status status = gw_file_close(file, path, error);
    if (status == GW_OK && rename(staged.text, path) != 0)
        status = gw_fail_on_path(error, "write", path);
    if (status != GW_OK)
        unlink(staged.text);
    return status == GW_OK ? gw_directory_sync(parent.text, error) : status;
}

gw_status gw_directory_create(const char *path, gw_error *error) {
    gw_path partial;
    GW_TRY(gw_path_absolute(&partial, ".", path, error));
    for (char *end = partial.text; *end;) {
        end = strchrnul(end + 1, '/');
        char separator = *end;
        *end = '\0';
        struct stat facts;
        if (mkdir(partial.text, 0777) != 0 && errno != EEXIST)
            return gw_fail_on_path(error, "create the directory", partial.text);
        if (stat(partial.text, &facts) != 0 || !S_ISDIR(facts.st_mode))
            return gw_fail(error, GW_INVALID, "%s is not a directory", partial.text);
        *end = separator;
    }
    return GW_OK;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    remove(path);
    return 0;
}

void gw_directory_remove(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

gw_status gw_directory_sync(const char *path, gw_error *error) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return gw_fail_on_path(error, "open", path);
    gw_status status = fsync(descriptor) == 0 ? GW_OK : gw_fail_on_path(error, "sync", path);
    close(descriptor);
    return status;
}

gw_status gw_directory_publish(const char *staged, const char *path, gw_error *error) {
    GW_TRY(gw_directory_sync(staged, error));
    if (rename(staged, path) != 0) /* refuses a target that holds anything */
        return gw_fail_on_path(error, "create", path);
    gw_path parent;
    gw_path_parent(&parent, path);
    return gw_directory_sync(parent.text, error);
}

gw_status gw_path_move_aside(const char *path, const char *name, const char *reason,
                             gw_error *error) {
    char aside[PATH_MAX + 64];
    snprintf(aside, sizeof aside, "%s.%s", name, reason);
    for (unsigned number = 2; gw_path_exists(aside); number++)
        snprintf(aside, sizeof aside, "%s.%s-%u", name, reason, number);
    return rename(path, aside) == 0 ? GW_OK : gw_fail_on_path(error, "rename", path);
}

gw_status gw_directory_lock(const char *path, int *descriptor, gw_error *error) {
    gw_path file;
    *descriptor = -1;
    GW_TRY(gw_path_join(&file, path, GW_LOCK_FILE, error));
    gw_status status = gw_file_try_lock(file.text, descriptor, error);
    if (status == GW_TIMEOUT)
        return gw_fail(error, GW_INVALID, "%s is in use by another gradwire process", path);
    return status;
}

void gw_directory_unlock(const char *path, int descriptor) {
    gw_path file;
    gw_error unused;
    gw_path_join(&file, path, GW_LOCK_FILE, &unused); /* which locking has shown to fit */
    gw_file_lock_remove(file.text, descriptor);
}
