/* A running job: reports and commits, validations, and the final digests. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/random.h"
#include "server/coordinator/job_state.h"

/* Records a member's own slots, and returns how many were new. */
static uint32_t record(const gw_job *job, gw_tally *tallies, uint32_t member, uint64_t step,
                       Gw__SlotLoss *const *losses, size_t count) {
    uint32_t added = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = losses[i]->slot;
        if (slot < job->slots && slot % job->member_count == member && tallies[slot].step < step) {
            tallies[slot] =
                (gw_tally){step, losses[i]->weight, losses[i]->loss, losses[i]->aux_loss};
            added++;
        }
    }
    return added;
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
        gw_format(source, sizeof source, "slot %u on %s", slot,
                  gw_member_label(job, slot % job->member_count));
    gw_error verdict;
    gw_error_set(
        &verdict, GW_FAILED,
        "step %" PRIu64 " is not finite, first in the gradient of %s from %s; likely causes "
        "are too high a learning rate, weights that were not finite, or the fp16 codec's range",
        job->step + 1,
        tensor < job->first_join->n_manifest ? job->first_join->manifest[tensor]->name : "?",
        source);
    gw_job_fail_once_saved(job, &verdict, at);
}

static void commit(gw_job *job, gw_moment at) {
    job->step++;
    job->chain = gw_random(job->chain, job->report_digest);
    job->answer_count = 0;
    for (uint32_t i = 0; i < job->member_count; i++) {
        gw_member *member = &job->members[i];
        member->reported = member->waiting = false;
        member->slots_sent = 0;
    }
    Gw__Commit message = GW__COMMIT__INIT;
    message.job_id = job->id;
    message.generation = job->generation;
    message.step = job->step;
    message.chain = job->chain;
    gw_tally mean = mean_of(job, job->losses, job->step);
    message.loss = mean.loss;
    message.aux_loss = mean.aux_loss;
    message.is_checkpoint = gw_job_plan_checkpoint(job);
    message.non_finite = job->is_finite ? NULL : &job->non_finite;
    gw_job_tell_members(job, gw_effects_pack(at.effects, GW_TO_NODE(COMMIT, commit, &message)), at);
    if (job->step == job->steps)
        job->phase = GW_PHASE_FINISHING;
}

static void take_first_report(gw_job *job, uint32_t member, const Gw__Report *report) {
    job->first_answerer = member;
    job->report_digest = report->digest;
    job->is_finite = !report->non_finite;
    gw__non_finite__init(&job->non_finite);
    if (report->non_finite) {
        job->non_finite.slot = report->non_finite->slot;
        job->non_finite.tensor = report->non_finite->tensor;
    }
}

void gw_job_reported(gw_job *job, uint32_t member, const Gw__Report *report, gw_moment at) {
    if (job->phase != GW_PHASE_STEPPING || report->generation != job->generation ||
        report->step != job->step + 1 || job->members[member].reported)
        return;
    job->members[member].reported = true;
    gw_job_moved(job, at);
    record(job, job->losses, member, report->step, report->losses, report->n_losses);
    if (job->answer_count++ == 0)
        take_first_report(job, member, report);
    if (report->digest != job->report_digest)
        gw_job_conclude(job, at, GW_FAILED,
                        "%s and %s received different results for step %" PRIu64
                        ": suspect the memory or the network of one of them",
                        gw_member_label(job, member), gw_member_label(job, job->first_answerer),
                        report->step);
    else if (job->answer_count == job->member_count && !job->is_finite && !job->fixed)
        fail_on_non_finite(job, at);
    else if (job->answer_count == job->member_count)
        commit(job, at);
}

/* No worker can validate step n + 1 before all have validated step n: a commit lies between. */
void gw_job_evaluated(gw_job *job, uint32_t member, const Gw__Evaluation *evaluation,
                      gw_moment at) {
    if (evaluation->step != job->step || job->step == 0)
        return;
    job->validation_count += record(job, job->validations, member, evaluation->step,
                                    evaluation->losses, evaluation->n_losses);
    if (job->validation_count < job->slots)
        return;
    job->validation_count = 0;
    job->validation.step = evaluation->step;
    job->validation.loss = mean_of(job, job->validations, evaluation->step).loss;
    gw_job_record_if_whole(job, at);
    gw_effects_publish(at.effects, job->name);
}

void gw_job_finished(gw_job *job, uint32_t member, const Gw__Finished *finished, gw_moment at) {
    if (job->phase == GW_PHASE_JOINING && !job->fixed && finished->restored_step > 0) {
        gw_job_resume(job, finished->restored_step, finished->restored_step);
        job->saves = true;
        gw_job_enter(job, GW_PHASE_FINISHING, at);
    }
    if (job->phase != GW_PHASE_FINISHING || job->members[member].finished)
        return;
    job->members[member].finished = true;

    gw_job_moved(job, at);
    if (job->answer_count++ == 0) {
        job->first_answerer = member;
        gw_format(job->digest, sizeof job->digest, "%s", finished->digest);
    }
    if (strcmp(finished->digest, job->digest) != 0)
        gw_job_conclude(
            job, at, GW_FAILED,
            "%s and %s ended with different weights: suspect the hardware of one of them",
            gw_member_label(job, member), gw_member_label(job, job->first_answerer));
    else if (job->answer_count == job->member_count && job->saves)
        gw_job_collect(job, at);
    else if (job->answer_count == job->member_count)
        gw_job_conclude(job, at, GW_OK, "digest %s", job->digest);
}
