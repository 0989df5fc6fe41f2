/* Reads a job's log from the coordinator: each line once, however often a call breaks. */
#pragma once

#include "cli/client/channel.h"
#include "common/wire/protocol.h"

typedef struct gw_log_reader {
    const char *job;
    void (*take)(void *context, const Gw__LogLine *line);
    void *context;
    double after; /* the time of the last line that was taken */
} gw_log_reader;

/* Reads the lines that are there now. */
gw_status gw_log_reader_catch_up(gw_log_reader *reader, gw_channel *channel, gw_error *error);

/* Reads until the job has ended. `*job` is as for gw_client_get. */
gw_status gw_log_reader_follow(gw_log_reader *reader, gw_channel *channel, Gw__JobStatus **job,
                               gw_error *error);
