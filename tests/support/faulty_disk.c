/* For LD_PRELOAD. While the file $FAULTY_DISK.NAME exists, the directory $FAULTY_DISK misbehaves:
 *
 *   stalled    every call that names a path in it, and every write or sync of a file, waits
 *   unsynced   every sync waits
 *   broken     every sync fails with EIO */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static const char *directory(void) {
    const char *path = getenv("FAULTY_DISK");
    return path ? path : "/nowhere";
}

static bool is(const char *fault) {
    char path[PATH_MAX];
    int earlier = errno;
    snprintf(path, sizeof path, "%s.%s", directory(), fault);
    bool exists = faccessat(AT_FDCWD, path, F_OK, 0) == 0;
    errno = earlier;
    return exists;
}

static void wait_while(const char *fault) {
    while (is(fault))
        usleep(5000);
}

static void use_path(const char *path) {
    if (strncmp(path, directory(), strlen(directory())) == 0)
        wait_while("stalled");
}

static void use_file(int file) {
    struct stat facts;
    if (file > STDERR_FILENO && fstat(file, &facts) == 0 && S_ISREG(facts.st_mode))
        wait_while("stalled");
}

static int sync_with(int (*real)(int), int file) {
    wait_while("stalled");
    wait_while("unsynced");
    if (!is("broken"))
        return real(file);
    errno = EIO;
    return -1;
}

/* The C library's own names for the parameters are reserved ones. */
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int fsync(int file) {
    return sync_with(REAL(fsync), file);
}

int fdatasync(int file) {
    return sync_with(REAL(fdatasync), file);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    use_path(path);
    return REAL(open)(path, flags, mode);
}

#define DELAY(type, name, parameters, arguments, use)                                              \
    type name parameters {                                                                         \
        use;                                                                                       \
        return REAL(name) arguments;                                                               \
    }

// clang-format off
DELAY(ssize_t, write, (int file, const void *bytes, size_t size), (file, bytes, size), use_file(file))
DELAY(FILE *, fopen, (const char *path, const char *mode), (path, mode), use_path(path))
DELAY(DIR *, opendir, (const char *path), (path), use_path(path))
DELAY(char *, realpath, (const char *path, char *out), (path, out), use_path(path))
DELAY(int, stat, (const char *path, struct stat *out), (path, out), use_path(path))
DELAY(int, lstat, (const char *path, struct stat *out), (path, out), use_path(path))
DELAY(int, rename, (const char *path, const char *to), (path, to), use_path(path))
DELAY(int, mkdir, (const char *path, mode_t mode), (path, mode), use_path(path))
DELAY(int, unlink, (const char *path), (path), use_path(path))
// clang-format on
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
