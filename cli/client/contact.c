#include "cli/client/contact.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/protocol.h"

enum {
    FIRST_PATIENCE_MS = 5000, /* a wrong address should not take long to tell */
    LATER_PATIENCE_MS = 300000,
    RETRY_MS = 100,
    LEAST_ANSWER_MS = 1000,
    ANSWER_MS = 10000,
    DAY_MS = 86400000,
    BREAK_LIMIT = 20
};

typedef struct attempt {
    gw_contact *contact;
    const gw_question *question;
    bool was_answered;
} attempt;

static void note_presence(gw_contact *contact) {
    if (contact->is_absent && !contact->is_quiet)
        gw_log(GW_LOG_INFO, "the coordinator at %s answers",
               gw_address_format(&contact->node->coordinator).text);
    contact->is_absent = false;
    contact->was_reached = true;
}

static gw_status responded(void *context, const void *answer, gw_error *error) {
    attempt *made = context;
    const gw_question *question = made->question;
    made->was_answered = true;
    note_presence(made->contact);
    return question->answered ? question->answered(question->context, answer, error) : GW_OK;
}

/* Each call has a new connection, and so asks DNS anew. */
static gw_status call_once(gw_contact *contact, const gw_question *question, int64_t answer_ms,
                           gw_error *error) {
    attempt made = {contact, question};
    gw_call call = {&contact->node->coordinator,
                    question->method,
                    question->request,
                    question->answer_type,
                    answer_ms,
                    responded,
                    &made,
                    contact->check,
                    contact->node->security};
    if (question->begin)
        question->begin(question->context);
    gw_status status = gw_call_run(&call, error);
    if (status == GW_OK && !made.was_answered && !question->is_list)
        return gw_fail(error, GW_UNREACHABLE, "it gave no answer");
    if (status == GW_OK || status == GW_INVALID) /* a refusal is an answer too */
        note_presence(contact);
    return status;
}

gw_status gw_contact_pause(const gw_contact *contact, gw_error *error) {
    nanosleep(&(struct timespec){.tv_nsec = RETRY_MS * 1000000L}, NULL);
    return contact->check.run ? contact->check.run(contact->check.context, error) : GW_OK;
}

/* `error` tells why a call broke. Fails once the patience has run out. */
static gw_status bear_absence(gw_contact *contact, int64_t called_ms, gw_error *error) {
    gw_address_text address = gw_address_format(&contact->node->coordinator);
    int64_t patience_ms = contact->patience_ms != GW_USUAL_PATIENCE ? (int64_t)contact->patience_ms
                          : contact->was_reached                    ? LATER_PATIENCE_MS
                                                                    : FIRST_PATIENCE_MS;
    if (!contact->is_absent)
        contact->give_up_ms = (contact->was_reached ? gw_now_ms() : called_ms) + patience_ms;
    if (gw_now_ms() >= contact->give_up_ms || gw_security_is_mismatch(error))
        return gw_fail_within(error, "%s the coordinator at %s",
                              contact->was_reached ? "lost" : "could not reach", address.text);
    contact->absences += !contact->is_absent;
    if (!contact->is_absent && !contact->is_quiet)
        gw_log(GW_LOG_WARN, "waiting up to %s for the coordinator at %s: %s",
               gw_duration_text((double)patience_ms / 1e3).text, address.text, error->message);
    contact->is_absent = true;
    return gw_contact_pause(contact, error);
}

gw_status gw_contact_ask(gw_contact *contact, const gw_question *question, gw_error *error) {
    for (;;) {
        int64_t called_ms = gw_now_ms();
        int64_t left_ms = contact->is_absent ? contact->give_up_ms - called_ms : ANSWER_MS;
        gw_status status =
            call_once(contact, question, GW_CLAMP(left_ms, LEAST_ANSWER_MS, ANSWER_MS), error);
        if (status != GW_UNREACHABLE)
            return status;
        GW_TRY(bear_absence(contact, called_ms, error));
    }
}

gw_status gw_contact_await(gw_contact *contact, const gw_question *question, gw_error *error) {
    int64_t called_ms = gw_now_ms();
    gw_status status = call_once(contact, question, DAY_MS, error);
    if (status == GW_UNREACHABLE && gw_now_ms() - called_ms >= DAY_MS)
        return error->status = GW_TIMEOUT;
    return status;
}

gw_status gw_contact_reach(gw_contact *contact, gw_error *error) {
    Gw__JobRequest nameless = GW__JOB_REQUEST__INIT;
    gw_question question = {GW_METHOD_GET_JOB, &nameless.base,
                            .answer_type = &gw__job_status__descriptor};
    gw_status status = gw_contact_ask(contact, &question, error);
    return status == GW_INVALID ? GW_OK : status;
}

gw_status gw_contact_bear_break(const gw_contact *contact, unsigned earlier, gw_error *error) {
    if (earlier + 1 < BREAK_LIMIT)
        return gw_contact_pause(contact, error);
    return gw_fail_within(error, "the call to the coordinator at %s broke %d times",
                          gw_address_format(&contact->node->coordinator).text, BREAK_LIMIT);
}
