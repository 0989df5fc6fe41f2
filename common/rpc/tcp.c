#include "common/rpc/tcp.h"

#include <grpc/support/sync.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

enum {
    LONG_TRIP_US = 10000,
    RENEW_EVERY_MS = 8000,
    SOCKET_LIMIT = 8, /* a channel dials all of a name's addresses; the latest are kept */

    /* The versions of the C core in gRPC 1.51 and 1.83. */
    OLDEST_KNOWN_CORE = 29,
    NEWEST_KNOWN_CORE = 56
};

/* GRPC_ARG_SOCKET_MUTATOR is public, but the layout of what it points to is not installed. These
 * three types match gRPC's socket_mutator.h. */
typedef struct offered_socket {
    int descriptor;
    enum {
        UNCONNECTED_CLIENT,
        LISTENER,
        ACCEPTED
    } kind;
} offered_socket;

typedef struct mutator_functions {
    void *deprecated;
    int (*compare)(void *a, void *b);
    void (*destroy)(void *mutator);
    bool (*take)(const offered_socket *offered, void *mutator);
} mutator_functions;

typedef struct mutator {
    const mutator_functions *functions;
    gpr_refcount references;
} mutator;

/* gRPC may close a socket at any time, and the inode tells whether its number has been reused. */
typedef struct known_socket {
    int descriptor;
    ino_t inode;
} known_socket;

struct gw_tcp_sockets {
    mutator base;
    pthread_mutex_t mutex; /* guards the rest */
    known_socket known[SOCKET_LIMIT];
    size_t offered_count;
};

/* The process's sockets that we have given BBR. */
static struct {
    pthread_mutex_t mutex; /* guards the rest */
    known_socket *sockets;
    size_t count, capacity;
    _Atomic int64_t due_ms; /* may be read without the mutex */
} with_bbr = {PTHREAD_MUTEX_INITIALIZER, .due_ms = GW_NEVER};

static bool is_layout_known(void) {
    long core = strtol(grpc_version_string(), NULL, 10);
    return core >= OLDEST_KNOWN_CORE && core <= NEWEST_KNOWN_CORE;
}

/* What the kernel does not tell is 0. */
static struct tcp_info read_state(int descriptor) {
    struct tcp_info state = {0};
    getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){sizeof state});
    return state;
}

static ino_t inode_of(int descriptor) {
    struct stat facts;
    return fstat(descriptor, &facts) == 0 ? facts.st_ino : 0;
}

static bool is_open(known_socket known) {
    return known.inode != 0 && inode_of(known.descriptor) == known.inode;
}

static bool use_algorithm(int descriptor, const char *name) {
    return setsockopt(descriptor, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0;
}

static void renew_from_now_on(int descriptor) {
    gw_error ignored;      /* the connection is then only slower */
    gw_tcp_renew_if_due(); /* which forgets the closed ones, even in a process that never sends */
    pthread_mutex_lock(&with_bbr.mutex);
    if (gw_reserve(&with_bbr.sockets, &with_bbr.capacity, with_bbr.count + 1, sizeof(known_socket),
                   &ignored) == GW_OK)
        with_bbr.sockets[with_bbr.count++] = (known_socket){descriptor, inode_of(descriptor)};
    if (with_bbr.due_ms == GW_NEVER)
        with_bbr.due_ms = gw_now_ms() + RENEW_EVERY_MS;
    pthread_mutex_unlock(&with_bbr.mutex);
}

/* BBR all but stops a connection for 200 ms once its least round trip is 10 s old, to time it on an
 * empty link. A step waits for its slowest connection, so with dozens of them most steps would be
 * held up; and each step empties the links anyway. BBR that begins anew takes the least round trip
 * from TCP, and keeps the congestion window. Linux begins anew only on a change of algorithm. */
void gw_tcp_renew_if_due(void) {
    int64_t due_ms = with_bbr.due_ms;
    if (due_ms == GW_NEVER || gw_now_ms() < due_ms || pthread_mutex_trylock(&with_bbr.mutex) != 0)
        return;
    for (size_t i = with_bbr.count; i-- > 0;) {
        known_socket known = with_bbr.sockets[i];
        if (!is_open(known) || !use_algorithm(known.descriptor, "reno") ||
            !use_algorithm(known.descriptor, "bbr"))
            with_bbr.sockets[i] = with_bbr.sockets[--with_bbr.count];
    }
    with_bbr.due_ms = with_bbr.count > 0 ? gw_now_ms() + RENEW_EVERY_MS : GW_NEVER;
    pthread_mutex_unlock(&with_bbr.mutex);
}

/* A connection works without either option, so a refusal is no fault. The first keeps the timeout
 * from doubling when a heartbeat is lost again: three such losses would take a whole lease. */
static void fit(int descriptor) {
    struct tcp_info state = read_state(descriptor);
    if (GW_MIN(state.tcpi_rtt, state.tcpi_min_rtt) < LONG_TRIP_US)
        return;
    setsockopt(descriptor, IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS, &(int){1}, sizeof(int));
    const char *setting = getenv("GRADWIRE_BBR");
    if ((!setting || strcmp(setting, "0") != 0) && use_algorithm(descriptor, "bbr"))
        renew_from_now_on(descriptor);
}

static bool take_at_server(const offered_socket *offered, void *unused) {
    if (offered->kind == ACCEPTED)
        fit(offered->descriptor);
    return true;
}

static bool take_at_client(const offered_socket *offered, void *context) {
    gw_tcp_sockets *sockets = context;
    known_socket added = {offered->descriptor, inode_of(offered->descriptor)};
    pthread_mutex_lock(&sockets->mutex);
    sockets->known[sockets->offered_count++ % SOCKET_LIMIT] = added;
    pthread_mutex_unlock(&sockets->mutex);
    return true;
}

static int compare(void *a, void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static void destroy(void *context) {
    gw_tcp_sockets *sockets = context;
    GW_NOTE_HANDOVER(acquire, sockets);
    pthread_mutex_destroy(&sockets->mutex);
    free(sockets);
}

static void *hold(void *held) {
    gpr_ref(&((mutator *)held)->references);
    return held;
}

static void release(void *context) {
    mutator *held = context;
    GW_NOTE_HANDOVER(release, held);
    if (gpr_unref(&held->references))
        held->functions->destroy(held);
}

static grpc_arg argument_for(mutator *given) {
    static const grpc_arg_pointer_vtable functions = {hold, release, compare};
    return (grpc_arg){GRPC_ARG_POINTER, (char *)GRPC_ARG_SOCKET_MUTATOR,
                      .value.pointer = {given, &functions}};
}

gw_tcp_sockets *gw_tcp_sockets_create(void) {
    static const mutator_functions functions = {NULL, compare, destroy, take_at_client};
    gw_tcp_sockets *sockets = is_layout_known() ? malloc(sizeof *sockets) : NULL;
    if (sockets) {
        *sockets = (gw_tcp_sockets){{&functions}, PTHREAD_MUTEX_INITIALIZER};
        gpr_ref_init(&sockets->base.references, 1);
    }
    return sockets;
}

void gw_tcp_sockets_release(gw_tcp_sockets *sockets) {
    if (sockets)
        release(sockets);
}

size_t gw_tcp_client_argument(gw_tcp_sockets *sockets, grpc_arg *argument) {
    if (sockets)
        *argument = argument_for(&sockets->base);
    return sockets != NULL;
}

size_t gw_tcp_server_argument(grpc_arg *argument) {
    static const mutator_functions functions = {NULL, compare, NULL, take_at_server};
    static mutator of_all_servers = {&functions, {1}}; /* that reference is never released */
    *argument = argument_for(&of_all_servers);
    return is_layout_known();
}

static size_t list_open(gw_tcp_sockets *sockets, int descriptors[SOCKET_LIMIT]) {
    size_t count = 0;
    if (!sockets)
        return 0;
    pthread_mutex_lock(&sockets->mutex);
    for (size_t i = 0; i < GW_MIN(sockets->offered_count, SOCKET_LIMIT); i++) {
        if (is_open(sockets->known[i]))
            descriptors[count++] = sockets->known[i].descriptor;
    }
    pthread_mutex_unlock(&sockets->mutex);
    return count;
}

void gw_tcp_sockets_fit(gw_tcp_sockets *sockets) {
    int descriptors[SOCKET_LIMIT];
    for (size_t i = list_open(sockets, descriptors); i-- > 0;)
        fit(descriptors[i]);
}

uint32_t gw_tcp_sockets_count_packets(gw_tcp_sockets *sockets) {
    int descriptors[SOCKET_LIMIT];
    uint32_t count = 0;
    for (size_t i = list_open(sockets, descriptors); i-- > 0;)
        count += read_state(descriptors[i]).tcpi_data_segs_in;
    return count;
}
