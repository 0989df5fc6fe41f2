#include "cli/role.h"

#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "common/base/log.h"

void gw_role_init(gw_role *role, const gw_invocation *invocation, const gw_address *address) {
    *role = (gw_role){invocation, address, .main_thread = pthread_self(),
                      .has_failed = ATOMIC_FLAG_INIT};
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
    if (atomic_flag_test_and_set(&role->has_failed))
        return;
    role->fault = *why;
    pthread_kill(role->main_thread, SIGUSR1);
}

gw_status gw_role_wait(gw_role *role, gw_error *error) {
    int received;
    do
        sigwait(&role->signals, &received);
    while (received == SIGUSR1 && role->fault.status == GW_OK);
    sigdelset(&role->signals, SIGUSR1);
    pthread_sigmask(SIG_UNBLOCK, &role->signals, NULL);
    if (received == SIGUSR1)
        return (*error = role->fault).status;
    gw_log(GW_LOG_INFO, "stopping on SIG%s", sigabbrev_np(received));
    if (role->invocation->json)
        gw_print_json(json_pack("{s:s}", "event", "stopped"));
    return GW_OK;
}
