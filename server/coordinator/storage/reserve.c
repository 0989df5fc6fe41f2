#include "server/coordinator/storage/reserve.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/numbers.h"

#define RESERVE_BYTES (8 * GW_MIB)
#define LARGEST_SHARE 16 /* of a small disk, it takes one part in so many */

/* Small, since whatever has filled the disk may take what the database leaves. */
#define DRAW_BYTES (64 * GW_KIB)

void gw_reserve_file_fill(const char *path) {
    struct stat facts;
    struct statvfs disk;
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR);
    if (file < 0)
        return;
    if (fstat(file, &facts) == 0 && fstatvfs(file, &disk) == 0) {
        uint64_t wanted = GW_MIN(RESERVE_BYTES, disk.f_blocks * disk.f_frsize / LARGEST_SHARE);
        uint64_t missing = wanted - GW_MIN((uint64_t)facts.st_size, wanted);
        if (missing > 0 && disk.f_bavail * disk.f_frsize >= missing + wanted)
            posix_fallocate(file, facts.st_size, (off_t)missing);
    }
    close(file);
}

bool gw_reserve_file_draw(const char *path) {
    struct stat facts;
    int file = open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW);
    if (file < 0)
        return false;
    bool has_shrunk =
        fstat(file, &facts) == 0 && facts.st_size > 0 &&
        ftruncate(file, facts.st_size - GW_MIN(facts.st_size, (off_t)DRAW_BYTES)) == 0;
    if (has_shrunk) /* a journalling file system reuses blocks only after its commit */
        fsync(file);
    close(file);
    return has_shrunk;
}
