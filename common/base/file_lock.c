#include "common/base/file_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ATTEMPTS = 16
};

/* Its last holder may have removed the file between our opening and our locking it. */
static bool is_named(int descriptor, const char *path) {
    struct stat opened, named;
    return fstat(descriptor, &opened) == 0 && lstat(path, &named) == 0 &&
           opened.st_ino == named.st_ino && opened.st_nlink > 0;
}

static gw_status lock(const char *path, int operation, int *descriptor, gw_error *error) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        *descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (*descriptor < 0)
            return gw_fail_on_path(error, "lock", path);
        int cause = flock(*descriptor, operation) == 0 ? 0 : errno;
        if (cause == 0 && is_named(*descriptor, path))
            return GW_OK;
        close(*descriptor);
        *descriptor = -1;
        errno = cause;
        if (cause == EWOULDBLOCK)
            break;
        if (cause != 0 && cause != ESTALE && cause != EINTR)
            return gw_fail_on_path(error, "lock", path);
    }
    return gw_fail(error, GW_TIMEOUT, "another process has locked %s", path);
}

gw_status gw_file_lock(const char *path, int *descriptor, gw_error *error) {
    return lock(path, LOCK_EX, descriptor, error);
}

gw_status gw_file_try_lock(const char *path, int *descriptor, gw_error *error) {
    return lock(path, LOCK_EX | LOCK_NB, descriptor, error);
}

void gw_file_lock_remove(const char *path, int descriptor) {
    if (descriptor < 0)
        return;
    unlink(path);
    close(descriptor);
}
