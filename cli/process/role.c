#include "cli/process/role.h"

#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "common/base/log.h"
#include "common/base/trace.h"

gw_status gw_role_open(gw_role *role, const gw_invocation *invocation, const gw_address *address,
                       const gw_outlets *outlets, gw_error *error) {
    *role = (gw_role){invocation,
                      address,
                      .main_thread = pthread_self(),
                      .is_ending = ATOMIC_FLAG_INIT,
                      .outlets = *outlets,
                      .mutex = PTHREAD_MUTEX_INITIALIZER};
    sigemptyset(&role->signals);
    sigaddset(&role->signals, SIGINT);
    sigaddset(&role->signals, SIGTERM);
    sigaddset(&role->signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &role->signals, NULL);
    const char *kind = invocation->command->name;
    const char *name = invocation->node.name ? invocation->node.name : kind;
    gw_log_configure(name, GW_LOG_INFO);
    if (outlets->metrics.host[0] && gw_http_open(&role->outlets.metrics, kind, &role->http, error))
        return gw_fail_within(error, "--metrics");
    if (outlets->trace && gw_trace_open(outlets->trace, name, GW_TRACE_LIMIT_BYTES, error)) {
        gw_http_close(role->http);
        return gw_fail_within(error, "--trace");
    }
    return GW_OK;
}

void gw_role_close(gw_role *role) {
    gw_trace_close();
    gw_http_close(role->http);
}

static void announce(const gw_role *role) {
    if (!role->is_shown || !role->name[0])
        return;
    gw_address_text address =
        role->address ? gw_address_format(role->address) : (gw_address_text){""};
    gw_address_text metrics =
        role->http ? gw_address_format(&role->outlets.metrics) : (gw_address_text){""};
    gw_log(GW_LOG_INFO, "ready as %s%s%s%s%s", role->name, role->address ? " on " : "",
           address.text, role->http ? ", with metrics on " : "", metrics.text);
    if (role->invocation->json)
        gw_print_json(json_pack("{s:s, s:s, s:s*, s:s*}", "event", "ready", "name", role->name,
                                "address", role->address ? address.text : NULL, "metrics",
                                role->http ? metrics.text : NULL));
}

void gw_role_ready(void *context, const char *name) {
    gw_role *role = context;
    gw_log_rename(name);
    pthread_mutex_lock(&role->mutex);
    gw_format(role->name, sizeof role->name, "%s", name);
    announce(role);
    pthread_mutex_unlock(&role->mutex);
}

void gw_role_give_up(void *context, const gw_error *why) {
    gw_role *role = context;
    if (atomic_flag_test_and_set(&role->is_ending))
        return;
    role->fault = *why;
    atomic_store(&role->has_ended, true);
    pthread_kill(role->main_thread, SIGUSR1);
}

static void dismissed(void *role) {
    gw_role_give_up(role, &(gw_error){GW_OK});
}

gw_node_events gw_role_events(gw_role *role) {
    return (gw_node_events){gw_role_ready, gw_role_give_up, role, dismissed};
}

static void hand_over(gw_role *role, const gw_handover *handover) {
    int64_t deadline_ms = gw_now_ms() + (int64_t)handover->grace_ms;
    sigset_t wake;
    sigemptyset(&wake);
    sigaddset(&wake, SIGUSR1);
    handover->begin(handover->node);
    for (int64_t left_ms;
         !atomic_load(&role->has_ended) && (left_ms = deadline_ms - gw_now_ms()) > 0;)
        sigtimedwait(&wake, NULL, &(struct timespec){left_ms / 1000, left_ms % 1000 * 1000000});
    if (!atomic_load(&role->has_ended))
        gw_log(GW_LOG_WARN, "leaving without a handover, since its --grace is over");
}

static gw_status await_end(gw_role *role, const gw_handover *handover, gw_error *error) {
    int received;
    do
        sigwait(&role->signals, &received);
    while (received == SIGUSR1 && !atomic_load(&role->has_ended));
    sigdelset(&role->signals, SIGUSR1);
    if (received == SIGUSR1 && role->fault.status != GW_OK) {
        pthread_sigmask(SIG_UNBLOCK, &role->signals, NULL);
        return (*error = role->fault).status;
    }
    if (received == SIGUSR1) { /* a supervisor's SIGTERM that comes now is the first */
        gw_log(GW_LOG_INFO, "stopping, since it was drained");
    } else {
        pthread_sigmask(SIG_UNBLOCK, &role->signals, NULL);
        gw_log(GW_LOG_INFO, "stopping on SIG%s", sigabbrev_np(received));
        if (handover)
            hand_over(role, handover);
    }
    if (role->invocation->json)
        gw_print_json(json_pack("{s:s}", "event", "stopped"));
    return GW_OK;
}

gw_status gw_role_wait(gw_role *role, gw_subject subject, const gw_handover *handover,
                       gw_error *error) {
    gw_http_show(role->http, &subject);
    pthread_mutex_lock(&role->mutex);
    role->is_shown = true;
    announce(role);
    pthread_mutex_unlock(&role->mutex);
    gw_status status = await_end(role, handover, error);
    gw_http_show(role->http, NULL);
    return status;
}
