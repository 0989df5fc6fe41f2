/* Keeps connections from taking the process's last file descriptors.
 *
 * gRPC accepts without limit, has no hook there, and in version 1.51 stops listening for good after
 * one failure. So the program stands in for the C library's accept4. The library leaves that alone,
 * and listens nowhere. */
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* Descriptors are given out from the lowest, so a high one means that all below it are taken. */
static bool is_reserved(int descriptor) {
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0 &&
           (rlim_t)descriptor >= files.rlim_cur - files.rlim_cur / 4;
}

/* After EINTR gRPC accepts the next connection at once, and after EAGAIN it waits for one. */
__attribute__((visibility("default"))) int accept4(int listener, __SOCKADDR_ARG address,
                                                   socklen_t *length, int flags) {
    __typeof__(accept4) *next = (__typeof__(accept4) *)dlsym(RTLD_NEXT, "accept4");
    int accepted = next(listener, address, length, flags);
    if (accepted < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM))
        errno = EAGAIN;
    if (accepted < 0 || !is_reserved(accepted))
        return accepted;
    close(accepted);
    errno = EINTR;
    return -1;
}
