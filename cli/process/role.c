#include "cli/process/role.h"

#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"

void gw_role_init(gw_role *role, const gw_invocation *invocation, const gw_address *address) {
    *role = (gw_role){invocation, address, .main_thread = pthread_self(),
                      .is_ending = ATOMIC_FLAG_INIT};
    sigemptyset(&role->signals);
    sigaddset(&role->signals, SIGINT);
    sigaddset(&role->signals, SIGTERM);
    sigaddset(&role->signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &role->signals, NULL);
    const char *name = invocation->node.name;
    gw_log_configure(name ? name : invocation->command->name, GW_LOG_INFO);
}

void gw_role_ready(void *context, const char *name) {
    const gw_role *role = context;
    gw_address_text address =
        role->address ? gw_address_format(role->address) : (gw_address_text){""};
    gw_log(GW_LOG_INFO, "ready as %s%s%s", name, role->address ? " on " : "", address.text);
    if (role->invocation->json)
        gw_print_json(json_pack("{s:s, s:s, s:s*}", "event", "ready", "name", name, "address",
                                role->address ? address.text : NULL));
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

gw_status gw_role_wait(gw_role *role, const gw_handover *handover, gw_error *error) {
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
