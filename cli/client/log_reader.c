#include "cli/client/log_reader.h"

#include "cli/client/client.h"

typedef struct reading {
    gw_log_reader *reader;
    Gw__LogRequest request;
} reading;

static void begin(void *context) {
    reading *under_way = context;
    under_way->request.after = under_way->reader->after;
}

static gw_status line_arrived(void *context, const void *answer, gw_error *error) {
    gw_log_reader *reader = ((reading *)context)->reader;
    const Gw__LogLine *line = answer;
    reader->after = line->time;
    reader->take(reader->context, line);
    if (ferror(stdout)) /* as in `logs --follow | head`, which must end */
        return gw_fail(error, GW_FAILED, "could not write the log to stdout");
    return GW_OK;
}

static gw_status read_lines(gw_log_reader *reader, gw_channel *channel, bool follow,
                            gw_error *error) {
    reading under_way = {reader, GW__LOG_REQUEST__INIT};
    under_way.request.name = (char *)reader->job;
    under_way.request.follow = follow;
    gw_query query = {GW_METHOD_READ_LOG,
                      &under_way.request.base,
                      &gw__log_line__descriptor,
                      line_arrived,
                      &under_way,
                      .begin = begin,
                      .is_list = true};
    return (follow ? gw_channel_call_slow : gw_channel_call)(channel, &query, error);
}

gw_status gw_log_reader_catch_up(gw_log_reader *reader, gw_channel *channel, gw_error *error) {
    return read_lines(reader, channel, false, error);
}

gw_status gw_log_reader_follow(gw_log_reader *reader, gw_channel *channel, Gw__JobStatus **job,
                               gw_error *error) {
    for (unsigned breaks = 0;; breaks++) {
        double after = reader->after;
        unsigned outages = channel->outages;
        GW_TRY(gw_client_get(channel, reader->job, job, error));
        gw_status status = read_lines(reader, channel, true, error);
        if (status != GW_UNREACHABLE && status != GW_TIMEOUT)
            return status;
        if (status == GW_TIMEOUT || reader->after != after || channel->outages != outages)
            breaks = 0; /* a job may be silent for days, and outlive any number of restarts */
        GW_TRY(gw_channel_retry(channel, breaks, error));
    }
}
