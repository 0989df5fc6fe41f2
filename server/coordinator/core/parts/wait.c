#include "server/coordinator/core/parts/wait.h"

#include <inttypes.h>
#include <string.h>

void gw_wait_reset(gw_wait *wait, gw_moment at) {
    wait->moved_ms = at.now_ms;
    wait->obstacle[0] = wait->shown[0] = '\0';
}

void gw_wait_restart_clock(gw_wait *wait, gw_moment at) {
    wait->moved_ms = at.now_ms;
}

bool gw_wait_for(gw_wait *wait, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(wait->obstacle, sizeof wait->obstacle, format, arguments);
    va_end(arguments);
    return true;
}

static const char *task_of(Gw__OrderKind kind) {
    switch (kind) {
    case GW__ORDER_KIND__ORDER_KIND_INSPECT:
        return "to say where it stands";
    case GW__ORDER_KIND__ORDER_KIND_RESTORE:
        return "to load a checkpoint or the start";
    case GW__ORDER_KIND__ORDER_KIND_OFFER:
        return "to offer its replica";
    case GW__ORDER_KIND__ORDER_KIND_FETCH:
        return "to fetch the replica";
    case GW__ORDER_KIND__ORDER_KIND_VALIDATE:
        return "to validate";
    case GW__ORDER_KIND__ORDER_KIND_SAVE:
        return "to upload a checkpoint";
    case GW__ORDER_KIND__ORDER_KIND_CATCH_UP:
        return "to catch up";
    default:
        return "to carry out an order";
    }
}

bool gw_wait_for_order(gw_wait *wait, const gw_node *node) {
    return gw_wait_for(wait, "%s %s", node->label, task_of(node->member.order_kind));
}

bool gw_wait_for_orders(gw_wait *wait, Gw__OrderKind kind) {
    GW_EACH_MEMBER (wait->replica->members, node)
        if (gw_member_has_order(node, kind))
            return gw_wait_for_order(wait, node);
    return false;
}

void gw_wait_announce(gw_wait *wait, const char *what, gw_moment at) {
    const gw_replicas *replica = wait->replica;
    if (strcmp(wait->shown, what) == 0)
        return;
    gw_format(wait->shown, sizeof wait->shown, "%s", what);
    gw_effects_publish(at.effects, replica->spec->name);
    if (!what[0])
        return;
    gw_job_log(replica->spec->name, GW_LOG_INFO, at, "step=%" PRIu64 " waiting for %s",
               replica->step, what);
    Gw__Waiting waiting = GW__WAITING__INIT;
    waiting.job_id = replica->spec->terms.id;
    waiting.reason = wait->shown;
    gw_members_tell(replica->members,
                    gw_effects_pack(at.effects, GW_TO_NODE(WAITING, waiting, &waiting)), at);
}

void gw_wait_moved(gw_wait *wait, gw_moment at) {
    wait->moved_ms = at.now_ms;
    gw_wait_announce(wait, "", at);
}

void gw_wait_show_in_status(gw_wait *wait) {
    gw_format(wait->shown, sizeof wait->shown, "%s", wait->obstacle);
}
