/* A command's channel to its coordinator. It retries calls while the coordinator is away, since
 * that may only be restarting. For one thread. */
#pragma once

#include "cli/command.h"
#include "common/rpc/call.h"
#include "common/session/session.h"

/* A timeout that is short until the coordinator has answered once, and long from then on. */
#define GW_DEFAULT_TIMEOUT UINT64_MAX

typedef struct gw_channel {
    const gw_node_options *node; /* the address and the security */
    uint64_t timeout_ms;         /* for each outage */
    gw_call_check check;         /* is also run between calls */
    bool is_quiet;               /* outages are not logged */

    unsigned outages;
    bool was_reached;
    bool is_down;
    int64_t give_up_ms; /* during an outage */
} gw_channel;

#define GW_CHANNEL_INIT(invocation)                                                                \
    { &(invocation)->node, .timeout_ms = GW_DEFAULT_TIMEOUT }

#define GW_CHANNEL_FLAG(channel)                                                                   \
    {                                                                                              \
        "--connect-timeout", "TIME", GW_FLAG_DURATION, &(channel).timeout_ms,                      \
            "how long to wait for the coordinator (default: 5s, or 5m once it has answered)", 0,   \
            864e5                                                                                  \
    }

typedef struct gw_query {
    const char *method;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *answer_type;
    gw_status (*answered)(void *context, const void *answer, gw_error *error); /* may be NULL */
    void *context;
    void (*begin)(void *context); /* before each attempt; may be NULL */
    bool is_list;                 /* so it may have no answer at all */
} gw_query;

/* Retries until the coordinator has ended a call itself, so the query must be safe to repeat. */
gw_status gw_channel_call(gw_channel *channel, const gw_query *query, gw_error *error);

/* Calls once, for an answer that may take long. This cannot tell a slow coordinator from one that
 * is away, so after GW_UNREACHABLE another query must find the coordinator again. */
gw_status gw_channel_call_slow(gw_channel *channel, const gw_query *query, gw_error *error);

/* Waits until the coordinator answers. */
gw_status gw_channel_connect(gw_channel *channel, gw_error *error);

/* After a slow call has broken with `error`: backs off, or fails if too many have broken. */
gw_status gw_channel_retry(const gw_channel *channel, unsigned earlier, gw_error *error);

/* Waits between two attempts. Fails if the channel's check does. */
gw_status gw_channel_back_off(const gw_channel *channel, gw_error *error);
