/* Serves an artifact to those who pull it: the manifest as it grows, offers as pieces arrive, and
 * the pieces that they ask for. Owned by the loop's thread. */
#pragma once

#include "common/artifact/coordinator_call.h"
#include "common/artifact/local_copy.h"
#include "common/artifact/piece_cache.h"

/* One puller's stream, and what it has asked for. */
typedef struct gw_puller gw_puller;

/* What all servers of a process share. Starts as zeros. */
typedef struct gw_send_pool {
    struct gw_piece_server *servers;
    gw_puller *unidentified; /* they have not yet named an artifact */
    uint32_t puller_count;
    uint64_t request_count;
    size_t buffer_bytes, overdue_bytes; /* of the pieces that are on their way out */
    int64_t returned_ms;                /* when the network last gave a buffer back */
    gw_task_queue waiting_for_buffers;
} gw_send_pool;

typedef struct gw_piece_server {
    gw_send_pool *pool;
    gw_lifecycle *life;
    const gw_content *content;
    gw_local_copy *copy;
    struct gw_piece_server *next;
    gw_puller *pullers;      /* those whose streams are open */
    unsigned puller_count;   /* also those whose memory the network has not given back */
    uint32_t pieces_offered; /* of those that the local copy has checked */
    uint64_t bytes_sent;
    gw_piece_cache cache;
} gw_piece_server;

/* Takes a Pull call whose first message will name the artifact. */
void gw_send_pool_accept(void *pool, gw_stream *stream);
void gw_send_pool_close(gw_send_pool *pool);

void gw_piece_server_open(gw_piece_server *server, gw_send_pool *pool, gw_local_copy *copy);
void gw_piece_server_advance(gw_piece_server *server);

/* Takes a Pull call whose first message has been read. */
void gw_piece_server_accept(gw_piece_server *server, gw_stream *stream);

/* Serves the coordinator on the call's stream, and tells the call of answers and of the end. */
void gw_piece_server_upload(gw_piece_server *server, gw_coordinator_call *call);

/* Offers a piece that has just arrived, and keeps it in memory for a while. */
void gw_piece_server_relay(gw_piece_server *server, gw_piece_buffer *buffer);

/* Ends every stream, and may be repeated. The server must last until `puller_count` is 0. */
void gw_piece_server_close(gw_piece_server *server, const gw_error *why);
