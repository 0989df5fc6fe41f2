/* slow_switch DELAY_MS LOSS PORT...: an Ethernet switch that holds every frame for that long, and
 * drops that share of them at random, for kernels without netem. The host behind the n-th port must
 * have n as its address's last two bytes. Frames keep their offloads, so a 64 KiB segment passes or
 * is lost as one. It prints a line once it is up. */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/clock.h"

enum {
    PORT_LIMIT = 256,
    FRAME_LIMIT_BYTES = 66000,
    SOCKET_BYTES = 64 << 20
};

typedef struct frame {
    struct frame *next;
    int64_t due_us;
    size_t from, size;
    uint8_t bytes[]; /* the offloads' header, and then the frame */
} frame;

static struct pollfd ports[PORT_LIMIT];
static size_t port_count;
static frame *oldest, **end = &oldest; /* the ports' rates bound this queue */

static int open_port(const char *name) {
    int port = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0), yes = 1, bytes = SOCKET_BYTES;
    struct sockaddr_ll address = {AF_PACKET, htons(ETH_P_ALL), (int)if_nametoindex(name)};
    if (port < 0 || address.sll_ifindex == 0 ||
        setsockopt(port, SOL_PACKET, PACKET_VNET_HDR, &yes, sizeof yes) ||
        setsockopt(port, SOL_PACKET, PACKET_IGNORE_OUTGOING, &yes, sizeof yes) ||
        setsockopt(port, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof bytes) ||
        setsockopt(port, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof bytes) ||
        bind(port, (struct sockaddr *)&address, sizeof address)) {
        fprintf(stderr, "slow_switch: %s: %s\n", name, strerror(errno));
        exit(1);
    }
    return port;
}

static void take(size_t port, int64_t delay_us, double loss) {
    static uint8_t bytes[FRAME_LIMIT_BYTES];
    for (ssize_t size; (size = recv(ports[port].fd, bytes, sizeof bytes, 0)) > 0;) {
        if (drand48() < loss)
            continue;
        frame *held = malloc(sizeof *held + (size_t)size);
        if (!held)
            return;
        *held = (frame){NULL, gw_now_us() + delay_us, port, (size_t)size};
        memcpy(held->bytes, bytes, held->size);
        *end = held;
        end = &held->next;
    }
}

/* A port whose queue is full drops the frame, as a switch does. */
static void forward(const frame *due) {
    const uint8_t *to = due->bytes + sizeof(struct virtio_net_hdr);
    for (size_t port = 0; port < port_count; port++)
        if (port != due->from && (to[0] & 1 || port == (size_t)(to[4] << 8 | to[5])))
            send(ports[port].fd, due->bytes, due->size, 0);
}

int main(int argc, char **argv) {
    if (argc < 4 || argc - 3 > PORT_LIMIT) {
        fprintf(stderr, "usage: slow_switch DELAY_MS LOSS PORT...\n");
        return 2;
    }
    int64_t delay_us = (int64_t)(1000 * strtod(argv[1], NULL));
    double loss = strtod(argv[2], NULL);
    for (int i = 3; i < argc; i++)
        ports[port_count++] = (struct pollfd){open_port(argv[i]), POLLIN};
    puts("up");
    fflush(stdout);
    for (;;) {
        int64_t wait_us = oldest ? oldest->due_us - gw_now_us() : 1000000;
        if (oldest && wait_us <= 0) {
            frame *due = oldest;
            oldest = due->next;
            end = oldest ? end : &oldest;
            forward(due);
            free(due);
            continue;
        }
        ppoll(ports, port_count, &(struct timespec){wait_us / 1000000, wait_us % 1000000 * 1000},
              NULL);
        for (size_t port = 0; port < port_count; port++)
            if (ports[port].revents)
                take(port, delay_us, loss);
    }
}
