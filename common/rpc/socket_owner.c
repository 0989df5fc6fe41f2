#include "common/rpc/socket_owner.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/numbers.h"

enum {
    LOOPBACK_INTERFACE = 1,
    USUAL_OVERFLOW_USER = 65534,
    TABLE_PASSES = 3 /* a table that changes while it is read may leave a line out */
};

/* One end of a connection. IPv4 is mapped into IPv6, as a socket of both families has it. */
typedef struct end {
    struct in6_addr host;
    uint16_t port;
} end;

/* A listener's `peer` is zeros. */
typedef struct query {
    end own, peer;
} query;

static struct in6_addr map_ipv4(uint32_t host) {
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), host}};
}

static bool parse_end(const gw_address *address, end *out) {
    struct in_addr ipv4;
    out->port = address->port;
    if (inet_pton(AF_INET, address->host, &ipv4) != 1)
        return inet_pton(AF_INET6, address->host, &out->host) == 1;
    out->host = map_ipv4(ipv4.s_addr);
    return true;
}

static bool is_shortage(int cause) {
    return cause == EMFILE || cause == ENFILE || cause == ENOMEM || cause == ENOBUFS;
}

/* Returns 0 or an errno. The kernel has answered by the time that the request is sent. */
static int call_kernel(const struct inet_diag_req_v2 *body, uint16_t flags,
                       struct inet_diag_msg *found) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | flags}, *body};
    struct {
        struct nlmsghdr header;
        union {
            int failure;
            struct inet_diag_msg found;
        };
    } reply = {0};
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return errno;
    struct sockaddr_nl sender = {0};
    bool answered = send(kernel, &request, sizeof request, 0) >= 0 &&
                    recvfrom(kernel, &reply, sizeof reply, MSG_DONTWAIT, (struct sockaddr *)&sender,
                             &(socklen_t){sizeof sender}) >= 0;
    int cause = errno;
    close(kernel);
    if (!answered || sender.nl_pid != 0)
        return answered ? EPROTO : cause;
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return -reply.failure;
    *found = reply.found;
    return 0;
}

/* Returns 0 or an errno. */
static int ask_netlink(const query *wanted, gw_socket_owner *owner) {
    bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&wanted->own.host);
    size_t skipped = is_ipv4 ? 12 : 0;
    struct inet_diag_req_v2 request = {
        is_ipv4 ? AF_INET : AF_INET6, IPPROTO_TCP,
        .id = {htons(wanted->own.port), htons(wanted->peer.port), .idiag_if = LOOPBACK_INTERFACE,
               .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    memcpy(request.id.idiag_src, wanted->own.host.s6_addr + skipped, 16 - skipped);
    memcpy(request.id.idiag_dst, wanted->peer.host.s6_addr + skipped, 16 - skipped);
    struct inet_diag_msg found = {0};
    int failure = call_kernel(&request, 0, &found);
    /* A kernel without the TCP diagnostics module says this too, but also to a request for a
     * list. */
    if (failure == ENOENT)
        return call_kernel(&(struct inet_diag_req_v2){AF_INET, IPPROTO_TCP}, NLM_F_DUMP, &found);
    /* For a connection that is gone, the kernel offers whatever listens on its port. */
    if (failure == 0 && (found.idiag_state == TCP_LISTEN) == (wanted->peer.port == 0))
        *owner = (gw_socket_owner){found.idiag_inode, found.idiag_uid};
    return failure;
}

/* A table writes an end as HOST:PORT in hexadecimal, the host in words of this machine's order. */
static end read_end(const char *text) {
    end out = {0};
    size_t words = GW_MIN(strcspn(text, ":") / 8, 4);
    for (size_t i = 0; i < words; i++) {
        char word[9] = "";
        memcpy(word, text + 8 * i, 8);
        out.host.s6_addr32[i] = (uint32_t)strtoul(word, NULL, 16);
    }
    if (words == 1)
        out.host = map_ipv4(out.host.s6_addr32[0]);
    if (text[8 * words] == ':')
        out.port = (uint16_t)strtoul(text + 8 * words + 1, NULL, 16);
    return out;
}

static bool is_same_end(const end *a, const end *b) {
    return a->port == b->port && IN6_ARE_ADDR_EQUAL(&a->host, &b->host);
}

/* Returns 0 if this is not the wanted socket. Among listeners, the most specific rates highest. */
static int rate_fit(const query *wanted, const query *found, bool is_listening) {
    struct in6_addr any_ipv4 = map_ipv4(INADDR_ANY);
    if (is_listening != (wanted->peer.port == 0) || found->own.port != wanted->own.port)
        return 0;
    if (is_same_end(&found->own, &wanted->own))
        return is_listening || is_same_end(&found->peer, &wanted->peer) ? 3 : 0;
    if (is_listening && IN6_IS_ADDR_V4MAPPED(&wanted->own.host) &&
        IN6_ARE_ADDR_EQUAL(&found->own.host, &any_ipv4))
        return 2;
    return is_listening && IN6_IS_ADDR_UNSPECIFIED(&found->own.host);
}

/* Returns 0 or an errno. */
static int search_table(const char *path, const query *wanted, int *best_fit,
                        gw_socket_owner *owner) {
    FILE *table = fopen(path, "re");
    if (!table)
        return errno;
    for (char line[256], own[48], peer[48], state[8], user[16], inode[24];
         fgets(line, sizeof line, table);) {
        if (sscanf(line, "%*s %47s %47s %7s %*s %*s %*s %15s %*s %23s", own, peer, state, user,
                   inode) != 5)
            continue;
        gw_socket_owner found = {strtoull(inode, NULL, 10), (uid_t)strtoul(user, NULL, 10)};
        int fit = rate_fit(wanted, &(query){read_end(own), read_end(peer)},
                           strtoul(state, NULL, 16) == TCP_LISTEN);
        if (found.inode && fit > *best_fit) {
            *best_fit = fit;
            *owner = found;
        }
    }
    fclose(table);
    return 0;
}

/* Slower, for sandboxes that have no netlink. Returns 0 or an errno. */
static int ask_tables(const query *wanted, gw_socket_owner *owner) {
    for (int pass = 0, best_fit = 0; pass < TABLE_PASSES && best_fit == 0; pass++) {
        int failure = search_table("/proc/net/tcp", wanted, &best_fit, owner);
        if (failure)
            return failure;
        failure = search_table("/proc/net/tcp6", wanted, &best_fit, owner);
        if (failure && failure != ENOENT) /* a kernel may lack IPv6 */
            return failure;
    }
    return 0;
}

gw_status gw_socket_owner_find(const gw_address *own, const gw_address *peer,
                               gw_socket_owner *owner, gw_error *error) {
    query wanted = {0};
    *owner = (gw_socket_owner){0};
    if (!parse_end(own, &wanted.own) || (peer && (!parse_end(peer, &wanted.peer) || !peer->port)))
        return GW_OK;
    int failure = ask_netlink(&wanted, owner);
    if (failure && !is_shortage(failure))
        failure = ask_tables(&wanted, owner);
    if (is_shortage(failure))
        return gw_fail(error, GW_EXHAUSTED, "%s", strerror(failure));
    if (failure)
        return gw_fail(error, GW_INVALID,
                       "the kernel answers neither over netlink nor in /proc/net/tcp (%s)",
                       strerror(failure));
    return GW_OK;
}

/* The sum of one of the columns of numbers in a file, or `otherwise` if it cannot be read. */
static uint64_t sum_column(const char *path, int column, uint64_t otherwise) {
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    uint64_t sum = 0;
    for (char line[128]; fgets(line, sizeof line, file);) {
        char *rest = line;
        for (int i = 0; i < column; i++)
            strtoull(rest, &rest, 10);
        sum += strtoull(rest, NULL, 10);
    }
    fclose(file);
    return sum;
}

bool gw_user_is_unmapped(uid_t user) {
    if (user != sum_column("/proc/sys/kernel/overflowuid", 0, USUAL_OVERFLOW_USER))
        return false;
    /* A kernel that has /proc but no map has no user namespaces. */
    bool has_namespaces = access("/proc/self/uid_map", F_OK) == 0 || access("/proc/self", F_OK);
    return has_namespaces && sum_column("/proc/self/uid_map", 2, 0) < UINT32_MAX;
}
