#include "cli/client/channel.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/protocol.h"

enum {
    FIRST_TIMEOUT_MS = 5000, /* a wrong address should be reported soon */
    LATER_TIMEOUT_MS = 300000,
    RETRY_MS = 100,
    LEAST_ANSWER_MS = 1000,
    ANSWER_MS = 10000,
    DAY_MS = 86400000,
    BREAK_LIMIT = 20
};

typedef struct attempt {
    gw_channel *channel;
    const gw_query *query;
    bool was_answered;
} attempt;

static void note_answer(gw_channel *channel) {
    if (channel->is_down && !channel->is_quiet)
        gw_log(GW_LOG_INFO, "the coordinator at %s answers",
               gw_address_format(&channel->node->coordinator).text);
    channel->is_down = false;
    channel->was_reached = true;
}

static gw_status responded(void *context, const void *answer, gw_error *error) {
    attempt *made = context;
    const gw_query *query = made->query;
    made->was_answered = true;
    note_answer(made->channel);
    return query->answered ? query->answered(query->context, answer, error) : GW_OK;
}

/* Each call has a new connection, and so asks DNS anew. */
static gw_status call_once(gw_channel *channel, const gw_query *query, int64_t answer_ms,
                           gw_error *error) {
    attempt made = {channel, query};
    gw_call call = {&channel->node->coordinator,
                    query->method,
                    query->request,
                    query->answer_type,
                    answer_ms,
                    responded,
                    &made,
                    channel->check,
                    channel->node->security};
    if (query->begin)
        query->begin(query->context);
    gw_status status = gw_call_run(&call, error);
    if (status == GW_OK && !made.was_answered && !query->is_list)
        return gw_fail(error, GW_UNREACHABLE, "it gave no answer");
    if (status == GW_OK || status == GW_INVALID) /* a refusal is an answer too */
        note_answer(channel);
    return status;
}

gw_status gw_channel_back_off(const gw_channel *channel, gw_error *error) {
    nanosleep(&(struct timespec){.tv_nsec = RETRY_MS * 1000000L}, NULL);
    return channel->check.run ? channel->check.run(channel->check.context, error) : GW_OK;
}

/* `error` says why a call broke. Backs off, or fails once the outage has lasted too long. */
static gw_status handle_outage(gw_channel *channel, int64_t called_ms, gw_error *error) {
    gw_address_text address = gw_address_format(&channel->node->coordinator);
    int64_t timeout_ms = channel->timeout_ms != GW_DEFAULT_TIMEOUT ? (int64_t)channel->timeout_ms
                         : channel->was_reached                    ? LATER_TIMEOUT_MS
                                                                   : FIRST_TIMEOUT_MS;
    if (!channel->is_down)
        channel->give_up_ms = (channel->was_reached ? gw_now_ms() : called_ms) + timeout_ms;
    if (gw_now_ms() >= channel->give_up_ms || gw_security_is_mismatch(error))
        return gw_fail_within(error, "%s the coordinator at %s",
                              channel->was_reached ? "lost" : "could not reach", address.text);
    channel->outages += !channel->is_down;
    if (!channel->is_down && !channel->is_quiet)
        gw_log(GW_LOG_WARN, "waiting up to %s for the coordinator at %s: %s",
               gw_duration_text((double)timeout_ms / 1e3).text, address.text, error->message);
    channel->is_down = true;
    return gw_channel_back_off(channel, error);
}

gw_status gw_channel_call(gw_channel *channel, const gw_query *query, gw_error *error) {
    for (;;) {
        int64_t called_ms = gw_now_ms();
        int64_t left_ms = channel->is_down ? channel->give_up_ms - called_ms : ANSWER_MS;
        gw_status status =
            call_once(channel, query, GW_CLAMP(left_ms, LEAST_ANSWER_MS, ANSWER_MS), error);
        if (status != GW_UNREACHABLE)
            return status;
        GW_TRY(handle_outage(channel, called_ms, error));
    }
}

gw_status gw_channel_call_slow(gw_channel *channel, const gw_query *query, gw_error *error) {
    int64_t called_ms = gw_now_ms();
    gw_status status = call_once(channel, query, DAY_MS, error);
    if (status == GW_UNREACHABLE && gw_now_ms() - called_ms >= DAY_MS)
        return error->status = GW_TIMEOUT;
    return status;
}

gw_status gw_channel_connect(gw_channel *channel, gw_error *error) {
    Gw__JobRequest nameless = GW__JOB_REQUEST__INIT;
    gw_query query = {GW_METHOD_GET_JOB, &nameless.base,
                      .answer_type = &gw__job_status__descriptor};
    gw_status status = gw_channel_call(channel, &query, error);
    return status == GW_INVALID ? GW_OK : status;
}

gw_status gw_channel_retry(const gw_channel *channel, unsigned earlier, gw_error *error) {
    if (earlier + 1 < BREAK_LIMIT)
        return gw_channel_back_off(channel, error);
    return gw_fail_within(error, "the call to the coordinator at %s broke %d times",
                          gw_address_format(&channel->node->coordinator).text, BREAK_LIMIT);
}
