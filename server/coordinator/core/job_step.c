/* A step's reports, its commit, and the validation after it. */
#include <inttypes.h>
#include <math.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "server/coordinator/core/job_state.h"

/* With an `owner`, only its own slots count. */
static void record(const gw_job *job, gw_tally *tallies, const gw_node *owner, uint64_t step,
                   Gw__SlotLoss *const *losses, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = losses[i]->slot;
        if (slot < job->slots && (!owner || job->slot_members[slot] == owner))
            tallies[slot] =
                (gw_tally){step, losses[i]->weight, losses[i]->loss, losses[i]->aux_loss};
    }
}

static gw_tally mean_of(const gw_job *job, const gw_tally *tallies, uint64_t step) {
    gw_tally sum = {step};
    for (const gw_tally *tally = tallies; tally < tallies + job->slots; tally++) {
        if (tally->step == step && tally->weight > 0) {
            sum.loss += tally->loss * (double)tally->weight;
            sum.aux_loss += tally->aux_loss * (double)tally->weight;
            sum.weight += tally->weight;
        }
    }
    double weight = sum.weight > 0 ? (double)sum.weight : NAN;
    return (gw_tally){step, sum.weight, sum.loss / weight, sum.aux_loss / weight};
}

static void fail_on_non_finite(gw_job *job, gw_moment at) {
    uint32_t slot = job->non_finite.slot, tensor = job->non_finite.tensor;
    char source[256] = "the encoded mean";
    if (slot < job->slots)
        gw_format(source, sizeof source, "slot %u on %s", slot, job->slot_members[slot]->label);
    gw_error verdict;
    gw_error_set(
        &verdict, GW_FAILED,
        "step %" PRIu64 " is not finite, first in the gradient of %s from %s; likely causes "
        "are too high a learning rate, weights that were not finite, or the fp16 codec's range",
        job->step + 1,
        tensor < job->reference->n_manifest ? job->reference->manifest[tensor]->name : "?", source);
    gw_job_fail_once_saved(job, &verdict, at);
}

void gw_job_keep_commit(gw_job *job, const Gw__Commit *commit) {
    gw_commit_copy(&job->commit, &job->commit_non_finite, commit);
}

static void commit(gw_job *job, gw_moment at) {
    job->step++;
    job->chain = gw_random(job->chain, job->report_digest);
    job->fingerprint = job->report_count = job->validation_count = 0;
    job->has_stepped = true;
    job->link_patience_ms = job->was_link_slow ? job->link_patience_ms : 0;
    job->was_link_slow = false;
    bool has_recovered = gw_job_close_events(job, at);
    gw_histogram_add(&at.effects->totals.steps, (double)(at.now_ms - job->step_began_ms) / 1e3);
    gw_job_time_step(job, at);
    gw_job_fit_flow(job, at);

    Gw__Commit message = GW__COMMIT__INIT;
    gw_tally mean = mean_of(job, job->losses, job->step);
    message.job_id = job->terms.id;
    message.generation = job->generation;
    message.step = job->step;
    message.chain = job->chain;
    message.loss = mean.loss;
    message.aux_loss = mean.aux_loss;
    message.non_finite = job->is_finite ? NULL : &job->non_finite;
    message.is_checkpoint = gw_job_plan_checkpoint(job);
    message.ends_plan = job->step == job->steps || job->change_wanted_ms != GW_NEVER;
    gw_job_keep_commit(job, &message);
    if (!job->is_finite)
        gw_job_name_non_finite_step(job, at);
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(COMMIT, commit, &message));
    GW_EACH_MEMBER (job, node) {
        gw_member *member = &node->member;
        if (member->slot_count == 0)
            continue;
        gw_effects_send(at.effects, node->peer, packed);
        member->step = job->step;
        member->chain = job->chain;
        member->has_reported = member->is_waiting = false;
        member->slots_sent = 0;
    }
    if (has_recovered)
        gw_job_store(job, at);
    if (message.ends_plan)
        gw_job_end_plan(job, at);
}

static void take_first_report(gw_job *job, const gw_node *node, const Gw__Report *report) {
    job->first_reporter = node;
    job->report_digest = report->digest;
    job->report_fingerprint = report->fingerprint;
    job->is_finite = !report->non_finite;
    if (report->non_finite)
        job->non_finite = gw_non_finite_copy(report->non_finite);
}

/* A gradient from corrupt weights is in everyone's results, so such a step is not committed. */
static bool check_agreement(gw_job *job, const gw_node *node, const Gw__Report *report,
                            gw_moment at) {
    bool has_other_weights = report->fingerprint && job->report_fingerprint &&
                             report->fingerprint != job->report_fingerprint;
    if (report->digest == job->report_digest && !has_other_weights)
        return true;
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_RESULTS_DIFFERED};
    gw_error_set(
        &upset.cause, GW_FAILED, "%s and %s %s step %" PRIu64 ": suspect %s of one of them",
        node->label, job->first_reporter->label,
        has_other_weights ? "had different weights in" : "received different results for",
        report->step, has_other_weights ? gw_job_suspect(job) : "the memory or the network");
    gw_job_disagreed(job, &upset, at);
    return false;
}

void gw_job_reported(gw_job *job, gw_node *node, const Gw__Report *report, gw_moment at) {
    gw_member *member = &node->member;
    if (job->phase != GW_PHASE_STEPPING || report->generation != job->generation ||
        report->step != job->step + 1 || member->slot_count == 0 || member->has_reported)
        return;
    member->has_reported = true;
    gw_job_moved(job, at);
    gw_job_time_report(job, node, report);
    gw_job_measure_flow(job, node, report);
    record(job, job->losses, node, report->step, report->losses, report->n_losses);
    if (job->report_count++ == 0)
        take_first_report(job, node, report);
    if (!check_agreement(job, node, report, at) || job->report_count < job->planned_count)
        return;
    if (job->is_finite || job->fixed || job->is_program)
        commit(job, at);
    else
        fail_on_non_finite(job, at);
}

/* Whoever validates a slot gets the same bits, so it does not matter who, or how often. */
void gw_job_evaluated(gw_job *job, const Gw__Evaluation *evaluation, gw_moment at) {
    if (evaluation->step != job->step || job->step == 0 || job->validation.step == job->step)
        return;
    record(job, job->validations, NULL, job->step, evaluation->losses, evaluation->n_losses);
    while (job->validation_count < job->slots &&
           job->validations[job->validation_count].step == job->step)
        job->validation_count++;
    if (job->validation_count < job->slots)
        return;
    job->validation.step = job->step;
    job->validation.loss = mean_of(job, job->validations, job->step).loss;
    gw_job_record_if_whole(job, at);
    gw_effects_publish(at.effects, job->name);
}

/* For the slots of a worker that was lost before it had validated them. */
bool gw_job_complete_validation(gw_job *job, gw_moment at) {
    Gw__Order order = {.kind = GW__ORDER_KIND__ORDER_KIND_VALIDATE};
    if (gw_job_await_orders(job, order.kind))
        return true;
    uint32_t able = 0, missing = 0, *slots;
    GW_EACH_MEMBER (job, node)
        if (gw_job_is_held_by(job, node) && node->member.validates)
            able++;
    if (able == 0 || job->recorded_step >= job->step || job->validation.step == job->step ||
        GW_NEW(slots, job->slots, &at.effects->fault) != GW_OK)
        return false;
    for (uint32_t slot = 0; slot < job->slots; slot++)
        if (job->validations[slot].step != job->step)
            slots[missing++] = slot;
    order.slots = slots;
    GW_EACH_MEMBER (job, node) {
        if (missing == 0 || able == 0 || !gw_job_is_held_by(job, node) || !node->member.validates)
            continue;
        order.n_slots = GW_DIVIDE_UP(missing, able);
        gw_job_order(job, node, order, at);
        order.slots += order.n_slots;
        missing -= (uint32_t)order.n_slots;
        able--;
    }
    free(slots);
    return gw_job_await_orders(job, order.kind);
}
