#include "common/base/thread_load.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The file has the nanoseconds on a core, those on a run queue, and the number of time slices. */
static uint64_t read_queued_us(void) {
    char text[96] = "";
    int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    const char *second = read(file, text, sizeof text - 1) > 0 ? strchr(text, ' ') : NULL;
    close(file);
    return second ? strtoull(second, NULL, 10) / 1000 : 0;
}

static uint64_t microseconds(struct timeval time) {
    return (uint64_t)time.tv_sec * 1000000 + (uint64_t)time.tv_usec;
}

gw_thread_load gw_thread_load_now(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return (gw_thread_load){microseconds(usage.ru_utime) + microseconds(usage.ru_stime),
                            read_queued_us(), (uint64_t)usage.ru_nvcsw, (uint64_t)usage.ru_nivcsw};
}
