#include "server/coordinator/core/parts/handover.h"

#include <inttypes.h>

#define LONGEST_GRACE_MS 86400000

void gw_handover_take_join(gw_node *node, const Gw__Join *join) {
    node->member.grace_ms = GW_MIN(join->grace_ms, LONGEST_GRACE_MS);
    node->member.saves_locally = join->saves_locally;
}

/* Only a worker that has given its grace period acts on the message. */
static void tell(const gw_handover *handover, gw_node *node, bool is_relied_on, gw_moment at) {
    gw_member *member = &node->member;
    Gw__Unsaved unsaved = GW__UNSAVED__INIT;
    unsaved.job_id = handover->checkpoints->spec->terms.id;
    unsaved.checkpoint_step = handover->checkpoints->durable_step;
    unsaved.step = is_relied_on && member->step > unsaved.checkpoint_step ? member->step : 0;
    if (!member->grace_ms || (member->was_told_unsaved && member->told_step == unsaved.step))
        return;
    member->was_told_unsaved = true;
    member->told_step = unsaved.step;
    gw_effects_tell(at.effects, node->peer, GW_TO_NODE(UNSAVED, unsaved, &unsaved));
}

static void describe_loss(const gw_handover *handover, gw_error *loss) {
    uint64_t saved_step = handover->checkpoints->durable_step;
    char saved[64] = "there is no checkpoint";
    if (saved_step > 0)
        gw_format(saved, sizeof saved, "the newest checkpoint is of step %" PRIu64, saved_step);
    gw_error_set(
        loss, GW_FAILED, "the last worker left before step %" PRIu64 " was saved, and %s; %s",
        handover->step, saved,
        handover->place[0] ? handover->place : "no worker has said that its own disk has the step");
}

bool gw_handover_follow(gw_handover *handover, gw_moment at, gw_error *loss) {
    const gw_replicas *replica = handover->checkpoints->replica;
    uint32_t staying = 0, leaving = 0;
    GW_EACH_MEMBER (replica->members, node)
        *(node->is_draining ? &leaving : &staying) += gw_replicas_is_held_by(replica, node);
    GW_EACH_MEMBER (replica->members, node) {
        /* One that has missed a commit may still have the latest step that is left. */
        bool is_best = leaving > 0 ? gw_replicas_is_held_by(replica, node)
                                   : node->member.has_replica && node->member.step != replica->step;
        if (node->is_draining)
            tell(handover, node, staying == 0 && is_best, at);
    }

    bool is_unsaved = replica->step > handover->checkpoints->durable_step;
    bool is_same = handover->step == replica->step && handover->chain == replica->chain;
    bool is_lost = is_unsaved && is_same && staying + leaving == 0;
    if (is_lost)
        describe_loss(handover, loss);
    if (!is_unsaved || staying > 0 || leaving == 0)
        handover->step = 0;
    else if (!is_same)
        *handover = (gw_handover){handover->checkpoints, replica->step, replica->chain, at.now_ms};
    return is_lost;
}

bool gw_handover_is_step_overdue(const gw_handover *handover, gw_moment at) {
    if (handover->step == 0)
        return false;
    GW_EACH_MEMBER (handover->checkpoints->replica->members, node)
        if (node->member.saves_locally && node->member.slot_count > 0 &&
            at.now_ms - handover->since_ms >= gw_last_step_wait_ms(node->member.grace_ms))
            return true;
    return false;
}

bool gw_handover_claim_local_save(const gw_handover *handover, gw_node *node) {
    if (handover->step == 0 || !node->member.saves_locally ||
        node->member.local_step == handover->step)
        return false;
    node->member.local_step = handover->step;
    return true;
}

void gw_handover_take_local_checkpoint(gw_handover *handover, const gw_node *node,
                                       const Gw__LocalCheckpoint *local) {
    if (handover->step == 0 || local->step != handover->step || handover->is_kept)
        return;
    handover->is_kept = local->path[0] && !local->fault;
    if (handover->is_kept)
        gw_format(handover->place, sizeof handover->place, "it is on the disk of %s, in %s",
                  node->label, local->path);
    else if (local->fault)
        gw_format(handover->place, sizeof handover->place, "the disk of %s could not take it: %s",
                  node->label, local->fault->message);
}

bool gw_handover_claim_warning(const gw_handover *handover, gw_node *node) {
    gw_member *member = &node->member;
    if (!member->grace_ms || member->was_warned || node->is_draining ||
        handover->checkpoints->upload_ms <= (int64_t)member->grace_ms)
        return false;
    member->was_warned = true;
    return true;
}
