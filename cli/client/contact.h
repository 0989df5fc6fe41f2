/* A command's calls to its coordinator, which may be restarting. For one thread. */
#pragma once

#include "cli/command.h"
#include "common/rpc/call.h"
#include "common/session/session.h"

/* A patience that is short until the coordinator has answered once, and long from then on. */
#define GW_USUAL_PATIENCE UINT64_MAX

typedef struct gw_contact {
    const gw_node_options *node; /* its coordinator and security */
    uint64_t patience_ms;        /* for each of its absences */
    gw_call_check check;         /* is also asked between calls */
    bool is_quiet;               /* absences are not logged */

    unsigned absences;
    bool was_reached;
    bool is_absent;
    int64_t give_up_ms; /* while it is absent */
} gw_contact;

#define GW_CONTACT_INIT(invocation)                                                                \
    { &(invocation)->node, .patience_ms = GW_USUAL_PATIENCE }

#define GW_CONTACT_FLAG(contact)                                                                   \
    {                                                                                              \
        "--connect-timeout", "TIME", GW_FLAG_DURATION, &(contact).patience_ms,                     \
            "how long to wait for the coordinator (default: 5s, or 5m once it has answered)", 0,   \
            864e5                                                                                  \
    }

typedef struct gw_question {
    const char *method;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *answer_type;
    gw_status (*answered)(void *context, const void *answer, gw_error *error); /* may be NULL */
    void *context;
    void (*begin)(void *context); /* before each attempt; may be NULL */
    bool is_list;                 /* so it may have no answer at all */
} gw_question;

/* Asks until the coordinator has ended a call itself, so the question must bear repeating. */
gw_status gw_contact_ask(gw_contact *contact, const gw_question *question, gw_error *error);

/* Asks once, for an answer that may take long. If the call breaks, with GW_UNREACHABLE, another
 * question must find the coordinator again: this one cannot tell its silence from its absence. */
gw_status gw_contact_await(gw_contact *contact, const gw_question *question, gw_error *error);

/* Such a question, which asks nothing else. */
gw_status gw_contact_reach(gw_contact *contact, gw_error *error);

/* For such a break, which `error` tells of: fails if there have been too many. */
gw_status gw_contact_bear_break(const gw_contact *contact, unsigned earlier, gw_error *error);

/* The moment between two attempts. Fails if the contact's check does. */
gw_status gw_contact_pause(const gw_contact *contact, gw_error *error);
