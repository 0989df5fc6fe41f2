#include "worker/exchange/tenure.h"

#include <inttypes.h>

#include "common/base/random.h"

void gw_tenure_init(gw_tenure *tenure, uint64_t job_id, uint64_t process_id) {
    *tenure = (gw_tenure){job_id, process_id, .is_fixed = job_id == 0, .has_replica = job_id == 0,
                          .held = GW__REPORT__INIT};
}

void gw_tenure_cut_off(gw_tenure *tenure) {
    gw_wire_free(tenure->next_plan);
    gw_wire_free(tenure->next_order);
    tenure->next_plan = NULL;
    tenure->next_order = NULL;
    tenure->is_plan_live = tenure->is_order_live = false;
}

void gw_tenure_free(gw_tenure *tenure) {
    gw_tenure_cut_off(tenure);
    gw_wire_free(tenure->order);
    gw_participant_free(&tenure->participant);
    gw_vigil_free(&tenure->vigil);
    gw_residuals_free(&tenure->residuals);
}

/* A commit would have come before it, so the results that were held are void. */
static void turn_to_new_work(gw_tenure *tenure) {
    gw_tenure_cut_off(tenure);
    tenure->held.step = 0;
}

static gw_status take_plan(gw_tenure *tenure, const Gw__Plan *plan, gw_error *error) {
    turn_to_new_work(tenure);
    tenure->job_id = plan->job_id;
    if (!tenure->has_replica || plan->step != tenure->step + 1 || plan->chain != tenure->chain)
        return gw_fail(error, GW_FAILED,
                       "the plan begins at step %" PRIu64 ", which does not follow this worker's",
                       plan->step);
    tenure->generation = plan->generation;
    tenure->next_plan = gw_wire_copy(&plan->base, error);
    return tenure->next_plan ? GW_OK : GW_EXHAUSTED;
}

static gw_status take_order(gw_tenure *tenure, const Gw__Order *order, gw_error *error) {
    turn_to_new_work(tenure);
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_RESTORE ||
        order->kind == GW__ORDER_KIND__ORDER_KIND_FETCH) {
        tenure->has_replica = false;
        tenure->has_reloaded = true;
        tenure->commit.step = 0;
    }
    tenure->next_order = gw_wire_copy(&order->base, error);
    return tenure->next_order ? GW_OK : GW_EXHAUSTED;
}

/* The chain shows that it is a commit of the very results that are held. */
static void take_commit(gw_tenure *tenure, const Gw__Commit *commit) {
    if (!tenure->held.step || commit->chain != gw_random(tenure->chain, tenure->held.digest) ||
        !gw_participant_committed(&tenure->participant, commit))
        return;
    tenure->step = commit->step;
    tenure->chain = commit->chain;
    tenure->held.step = 0;
    tenure->is_stepping = false;
    tenure->is_plan_live &= !commit->ends_plan;
    gw_commit_copy(&tenure->commit, &tenure->non_finite, commit);
}

gw_status gw_tenure_told(gw_tenure *tenure, const Gw__CoordinatorMessage *message,
                         gw_error *error) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_COMMIT)
        take_commit(tenure, message->commit);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN &&
        (message->plan->job_id == tenure->job_id || !tenure->job_id))
        return take_plan(tenure, message->plan, error);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ORDER && !tenure->is_fixed &&
        message->order->job_id == tenure->job_id)
        return take_order(tenure, message->order, error);
    return GW_OK;
}

Gw__Position gw_tenure_position(gw_tenure *tenure) {
    Gw__Position position = GW__POSITION__INIT;
    position.job_id = tenure->job_id;
    position.has_replica = tenure->has_replica;
    position.step = tenure->step;
    position.chain = tenure->chain;
    position.generation = tenure->generation;
    position.report = tenure->held.step ? &tenure->held : NULL;
    position.commit = tenure->commit.step ? &tenure->commit : NULL;
    return position;
}

void gw_tenure_fill_heartbeat(gw_tenure *tenure, Gw__Heartbeat *heartbeat) {
    const gw_participant *participant = &tenure->participant;
    if (tenure->is_fixed ? participant->stage != GW_STAGE_BETWEEN_STEPS : tenure->is_stepping) {
        heartbeat->step = participant->step.number;
        heartbeat->slots_sent = gw_outbox_turns_sent(&participant->outbox);
    }
    heartbeat->generation = participant->generation;
    if (tenure->is_plan_live)
        gw_vigil_report(&tenure->vigil, heartbeat);
}

gw_status gw_tenure_adopt(gw_tenure *tenure, gw_staging *staging, Gw__Plan **out, gw_error *error) {
    gw_participant *participant = &tenure->participant;
    const Gw__Plan *plan = *out = tenure->next_plan;
    GW_ASSERT(plan && !tenure->is_stepping);
    tenure->next_plan = NULL;
    if (participant->kept) {
        GW_TRY(gw_participant_replan(participant, plan, staging, error));
    } else {
        gw_participant_free(participant);
        GW_TRY(gw_participant_init(participant, plan, tenure->process_id, error));
        if (tenure->is_fixed)
            GW_TRY(gw_participant_keep_contributions(participant, error));
    }
    gw_vigil_free(&tenure->vigil);
    GW_TRY(gw_vigil_init(&tenure->vigil, plan, error));
    tenure->is_plan_live = true;
    return GW_OK;
}

gw_status gw_tenure_keep_residuals(gw_tenure *tenure, gw_staging *staging, gw_error *error) {
    gw_participant *participant = &tenure->participant;
    const gw_layout *layout = &participant->layout;
    if (layout->codec != GW_CODEC_TOPK)
        return GW_OK;
    if (tenure->has_reloaded)
        gw_residuals_free(&tenure->residuals);
    tenure->has_reloaded = false;
    GW_TRY(gw_residuals_follow(&tenure->residuals, staging, &participant->step,
                               layout->tensor_offsets[layout->tensor_count], error));
    participant->residuals = tenure->residuals.of_slots;
    return GW_OK;
}

bool gw_tenure_take_report(gw_tenure *tenure, Gw__Report *report) {
    if (!tenure->is_plan_live || !gw_participant_take_report(&tenure->participant, report))
        return false;
    tenure->held.job_id = report->job_id;
    tenure->held.generation = report->generation;
    tenure->held.step = report->step;
    tenure->held.digest = report->digest;
    return true;
}

bool gw_tenure_next_duty(gw_tenure *tenure, gw_duty *duty) {
    gw_error unused;
    gw_wire_free(tenure->order);
    tenure->order = tenure->next_order;
    tenure->next_order = NULL;
    tenure->is_order_live = tenure->order != NULL;
    tenure->is_stepping =
        tenure->is_plan_live && gw_participant_next(&tenure->participant, &unused) == GW_OK;
    *duty = (gw_duty){tenure->order, tenure->is_stepping ? &tenure->participant.step : NULL};
    return duty->order || duty->step;
}

bool gw_tenure_is_called_off(const gw_tenure *tenure) {
    if (tenure->order)
        return !tenure->is_order_live;
    return tenure->is_stepping && !tenure->is_plan_live && !tenure->held.step;
}

bool gw_tenure_answer(gw_tenure *tenure, const gw_findings *findings, Gw__Position *answer) {
    const Gw__Order *order = tenure->order;
    if (!tenure->is_order_live)
        return false;
    bool is_fetched = order->kind == GW__ORDER_KIND__ORDER_KIND_FETCH;
    if (is_fetched || order->kind == GW__ORDER_KIND__ORDER_KIND_RESTORE) {
        tenure->has_replica = true;
        tenure->step = is_fetched ? order->step : findings->restored_step;
        tenure->chain = is_fetched ? order->chain : 0;
        tenure->generation = is_fetched ? order->generation : 0;
    }
    *answer = gw_tenure_position(tenure);
    answer->commit = NULL;
    answer->order = order->number;
    answer->fingerprint = findings->fingerprint;
    answer->validates = findings->validates;
    answer->digest = findings->digest ? (char *)findings->digest : "";
    return true;
}
