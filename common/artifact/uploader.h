/* Uploads an artifact to the coordinator. The coordinator cannot dial a client, so it pulls the
 * pieces on a call that the source makes. Owned by the loop's thread. */
#pragma once

#include "common/artifact/piece_server.h"

/* Starts as zeros, apart from `server` and the call's `life`. */
typedef struct gw_uploader {
    gw_piece_server *server;
    gw_coordinator_call call;
    bool is_calling, is_uploaded;
} gw_uploader;

gw_status gw_uploader_advance(gw_uploader *uploader, gw_error *error);
