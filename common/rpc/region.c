#include "common/rpc/region.h"

#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/text.h"

#define MEMFD_NAME "gradwire-payloads"
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

enum {
    FROM_CREATOR,
    FROM_OPENER
};

/* The peer can write to all of this at any time, so no size or index is ever read from it. */
typedef struct layout {
    uint8_t token[16];
    atomic_uchar is_opened;
    alignas(64) atomic_uchar is_claimed[2][GW_REGION_CELLS];
    alignas(4096) uint8_t cells[2][GW_REGION_CELLS * GW_REGION_CELL_BYTES];
} layout;

struct gw_region {
    layout *shared;
    int descriptor; /* the creator's, until the peer has opened it; otherwise -1 */
    unsigned outgoing, incoming;
    unsigned holders;
};

static gw_status fail_from_errno(gw_error *error, const char *action) {
    return gw_fail(error, GW_UNREACHABLE, "could not %s shared memory: %s", action,
                   strerror(errno));
}

static gw_status map(int descriptor, unsigned outgoing, gw_region **region, gw_error *error) {
    layout *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (shared == MAP_FAILED)
        return fail_from_errno(error, "map");
    /* A forked child, such as a data loader, would keep the memory alive. */
    madvise(shared, sizeof *shared, MADV_DONTFORK);
    if (GW_NEW(*region, 1, error) != GW_OK) {
        munmap(shared, sizeof *shared);
        return GW_EXHAUSTED;
    }
    **region = (gw_region){shared, -1, outgoing, !outgoing, .holders = 1};
    return GW_OK;
}

gw_status gw_region_create(gw_region **region, gw_region_offer *offer, gw_error *error) {
    int descriptor = memfd_create(MEMFD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return fail_from_errno(error, "create");
    *offer = (gw_region_offer){(uint32_t)getpid(), (uint32_t)descriptor};
    bool is_ready =
        fchmod(descriptor, 0600) == 0 && ftruncate(descriptor, sizeof(layout)) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, SEALS) == 0 &&
        getrandom(offer->token, sizeof offer->token, GRND_NONBLOCK) == sizeof offer->token;
    gw_status status =
        is_ready ? map(descriptor, FROM_CREATOR, region, error) : fail_from_errno(error, "create");
    if (status != GW_OK) {
        close(descriptor);
        return status;
    }
    (*region)->descriptor = descriptor;
    memcpy((*region)->shared->token, offer->token, sizeof offer->token);
    return GW_OK;
}

/* Opening a device or a pipe has effects, so `handle` is an O_PATH descriptor, which is opened for
 * real only once it is known to be a memfd. */
static gw_status open_memfd(int handle, int *descriptor, gw_error *error) {
    char path[64], target[64] = "";
    struct stat facts;
    gw_format(path, sizeof path, "/proc/self/fd/%d", handle);
    if (readlink(path, target, sizeof target - 1) < 0 ||
        strcmp(target, "/memfd:" MEMFD_NAME " (deleted)") != 0 || fstat(handle, &facts) != 0 ||
        !S_ISREG(facts.st_mode))
        return gw_fail(error, GW_INVALID, "the offered file is not Gradwire's shared memory");
    if (facts.st_uid != geteuid())
        return gw_fail(error, GW_INVALID, "the offered memory belongs to another user");
    *descriptor = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    return *descriptor < 0 ? fail_from_errno(error, "open") : GW_OK;
}

/* Without the seals, the peer could shrink the file, and reading it would raise SIGBUS. */
static gw_status check_memfd(int descriptor, const gw_region_offer *offer, gw_error *error) {
    struct stat facts;
    uint8_t token[sizeof offer->token];
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(descriptor, &facts) != 0 ||
        facts.st_size != sizeof(layout))
        return gw_fail(error, GW_INVALID, "the offered memory is not sealed at the right size");
    if (pread(descriptor, token, sizeof token, 0) != sizeof token ||
        memcmp(token, offer->token, sizeof token) != 0)
        return gw_fail(error, GW_INVALID, "the offered memory has another token");
    return GW_OK;
}

gw_status gw_region_open(const gw_region_offer *offer, gw_region **region, gw_error *error) {
    char path[64];
    gw_format(path, sizeof path, "/proc/%u/fd/%u", offer->process, offer->descriptor);
    int handle = open(path, O_PATH | O_CLOEXEC), descriptor = -1;
    if (handle < 0)
        return fail_from_errno(error, "find");
    gw_status status = open_memfd(handle, &descriptor, error);
    close(handle);
    GW_TRY(status);
    status = check_memfd(descriptor, offer, error);
    if (status == GW_OK)
        status = map(descriptor, FROM_OPENER, region, error);
    close(descriptor);
    if (status == GW_OK)
        atomic_store(&(*region)->shared->is_opened, 1);
    return status;
}

gw_region *gw_region_hold(gw_region *region) {
    region->holders++;
    return region;
}

void gw_region_release(gw_region *region) {
    if (!region || --region->holders > 0)
        return;
    if (region->descriptor >= 0)
        close(region->descriptor);
    munmap(region->shared, sizeof *region->shared);
    free(region);
}

bool gw_region_is_shared(gw_region *region) {
    if (region->descriptor >= 0 && atomic_load(&region->shared->is_opened)) {
        close(region->descriptor);
        region->descriptor = -1;
    }
    return region->descriptor < 0;
}

static size_t cells_for(size_t bytes) {
    return GW_DIVIDE_UP(bytes, GW_REGION_CELL_BYTES);
}

static void mark(atomic_uchar *flags, gw_region_span span, bool is_claimed) {
    for (size_t i = 0; i < cells_for(span.bytes); i++)
        atomic_store_explicit(&flags[span.first_cell + i], is_claimed, memory_order_release);
}

/* First fit: while the peer keeps pace, the same few cells are used, and stay in cache. */
uint8_t *gw_region_claim(gw_region *region, size_t bytes, gw_region_span *span) {
    atomic_uchar *flags = region->shared->is_claimed[region->outgoing];
    size_t wanted = cells_for(bytes), first = 0;
    for (size_t cell = 0; cell < GW_REGION_CELLS; cell++) {
        if (atomic_load_explicit(&flags[cell], memory_order_acquire)) {
            first = cell + 1;
        } else if (cell + 1 - first == wanted) {
            *span = (gw_region_span){(uint32_t)first, (uint32_t)bytes};
            mark(flags, *span, true);
            return region->shared->cells[region->outgoing] + first * GW_REGION_CELL_BYTES;
        }
    }
    return NULL;
}

gw_status gw_region_find(const gw_region *region, gw_region_span span, gw_piece *payload,
                         gw_error *error) {
    if (span.first_cell >= GW_REGION_CELLS ||
        cells_for(span.bytes) > GW_REGION_CELLS - span.first_cell)
        return gw_fail(error, GW_INVALID, "a payload lies outside the shared memory");
    const uint8_t *cells = region->shared->cells[region->incoming];
    *payload = (gw_piece){cells + (size_t)span.first_cell * GW_REGION_CELL_BYTES, span.bytes};
    return GW_OK;
}

void gw_region_free(gw_region *region, gw_region_span span) {
    mark(region->shared->is_claimed[region->incoming], span, false);
}
