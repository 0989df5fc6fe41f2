/* A job's workers: taking them on, hearing them join, and letting them go. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/settings/setting_list.h"
#include "server/coordinator/core/job_state.h"

void gw_job_tell_members(gw_job *job, gw_effect packed, gw_moment at) {
    GW_EACH_MEMBER (job, node)
        gw_effects_send(at.effects, node->peer, packed);
}

uint32_t gw_job_count_holders(const gw_job *job) {
    uint32_t count = 0;
    GW_EACH_MEMBER (job, node)
        count += gw_job_is_held_by(job, node);
    return count;
}

uint32_t gw_job_least_workers(const gw_job *job) {
    if (job->fixed)
        return job->slots;
    return (uint32_t)GW_MIN(job->settings->workers.min, job->slots ? job->slots : GW_SLOT_LIMIT);
}

gw_absentee *gw_job_await(gw_job *job, uint64_t process_id, int64_t until_ms, gw_moment at) {
    if (gw_reserve(&job->absentees, &job->absentee_capacity, job->absentee_count + 1,
                   sizeof(gw_absentee), &at.effects->fault) != GW_OK)
        return NULL;
    job->absentees[job->absentee_count] = (gw_absentee){process_id, until_ms};
    return &job->absentees[job->absentee_count++];
}

gw_absentee *gw_job_find_absentee(const gw_job *job, uint64_t process_id) {
    for (size_t i = 0; i < job->absentee_count; i++)
        if (job->absentees[i].process_id == process_id)
            return &job->absentees[i];
    return NULL;
}

gw_status gw_job_seat(gw_job *job, gw_node *node, gw_moment at, gw_error *error) {
    GW_TRY(gw_reserve(&job->members, &job->member_capacity, job->member_count + 1, sizeof(void *),
                      error));
    job->members[job->member_count++] = node;
    job->is_brittle |= !node->recovers;
    node->job = job;
    node->member = (gw_member){.moved_ms = at.now_ms};
    size_t kinds = job->device_count;
    gw_job_note_device(job, node->device);
    if (kinds == 1 && job->device_count == 2)
        gw_job_log(job, GW_LOG_WARN, at,
                   "mixes kinds of device (%s and %s): its replicas will agree, but its "
                   "digest depends on who computes which slot",
                   job->devices[0], job->devices[1]);
    return GW_OK;
}

void gw_job_unseat(gw_job *job, gw_node *node, gw_moment at) {
    if (node->member.slot_count > 0)
        gw_job_end_plan(job, at);
    gw_job_forget_saver(job, node);
    if (node->member.transfer_round == job->transfer_round && gw_job_is_held_by(job, node))
        job->transfer_round++; /* a source that is frozen would hold the others up */
    uint32_t place = 0;
    while (job->members[place] != node)
        place++;
    memmove(job->members + place, job->members + place + 1,
            (--job->member_count - place) * sizeof(void *));
    node->job = NULL;
    if (node->member.slow_windows > 0)
        gw_job_name_slow_workers(job);
}

void gw_job_release(gw_job *job, gw_node *node, const gw_error *why, gw_moment at) {
    gw_job_unseat(job, node, at);
    gw_effects_send(at.effects, node->peer,
                    gw_effects_pack_release(at.effects, job->terms.id, why));
}

static void assign(gw_job *job, gw_node *const *workers, uint32_t count, gw_moment at) {
    gw_setting_list settings;
    gw_setting_list_init(&settings, job->settings);
    Gw__Assignment assignment = GW__ASSIGNMENT__INIT;
    assignment.job_id = job->terms.id;
    assignment.settings = settings.items;
    assignment.n_settings = settings.count;
    assignment.output = job->output;
    assignment.checkpoints = job->history->checkpoints;
    assignment.n_checkpoints = job->is_brittle ? job->history->n_checkpoints : 0;
    assignment.description = job->description;
    if (job->history->n_checkpoints > 0)
        assignment.newest_checkpoint = job->history->checkpoints[0];
    assignment.tokens_digest = job->reference ? job->reference->tokens_digest : 0;
    assignment.data_stamps = job->reference ? job->reference->data_stamps : 0;
    assignment.inputs = job->request->inputs;
    assignment.n_inputs = job->request->n_inputs;
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(ASSIGNMENT, assignment, &assignment));
    for (uint32_t i = 0; i < count; i++)
        gw_effects_send(at.effects, workers[i]->peer, packed);
}

/* The number of slots is on disk before any worker hears it. */
static bool leave_queue(gw_job *job, const gw_offering *offering, gw_moment at) {
    uint32_t needed = gw_job_least_workers(job), idle = offering->worker_count;
    char missing[192] = "";
    if (job->is_paused)
        return false;
    if (idle < needed)
        gw_append(missing, sizeof missing, "idle workers (%u of %u)%s", idle, needed,
                  offering->server_count ? "" : " and ");
    if (offering->server_count == 0)
        gw_append(missing, sizeof missing, "a server");
    if (!missing[0] && offering->ahead && !job->is_program)
        gw_append(missing, sizeof missing, "its turn, behind job %s", offering->ahead->name);
    gw_job_wait_for(job, missing, at);
    if (missing[0])
        return false;
    gw_error error;
    uint32_t most = (uint32_t)GW_MIN(job->settings->train.batch, GW_SLOT_LIMIT);
    if (!job->slot_members &&
        gw_job_fix_slots(job, job->slots ? job->slots : GW_MIN(idle, most), &error) != GW_OK) {
        gw_job_end(job, &error, at);
        return false;
    }
    if (job->generation)
        gw_chronicle_halt(&job->chronicle, at);
    gw_job_enter(job, GW_PHASE_REGROUPING, at);
    gw_job_store(job, at);
    return true;
}

/* One for each slot, and one to replace a straggler. Those who are expected back keep their seats.
 */
static uint32_t count_vacancies(const gw_job *job) {
    uint32_t seats = job->slots + (gw_job_slowest(job) != NULL), taken = 0;
    GW_EACH_MEMBER (job, node)
        taken += !node->is_draining;
    for (size_t i = 0; i < job->absentee_count; i++)
        taken += !job->absentees[i].is_server;
    if (gw_job_is_at_last_step(job))
        seats = gw_job_count_holders(job) == 0;
    return seats - GW_MIN(taken, seats);
}

void gw_job_recruit(gw_job *job, gw_offering *offering, gw_moment at) {
    bool is_first = job->phase == GW_PHASE_QUEUED;
    if (job->fixed || job->is_brittle || job->is_pausing ||
        (is_first && !leave_queue(job, offering, at)))
        return;
    gw_node **workers = offering->workers;
    bool is_in_need = job->member_count < gw_job_least_workers(job);
    uint32_t willing = gw_job_sift(job, workers, offering->worker_count, is_in_need, at);
    uint32_t vacancies = willing ? count_vacancies(job) : 0, count = 0;
    gw_error error;
    for (uint32_t i = 0; i < willing && count < vacancies; i++)
        if (((is_first && !job->generation) || workers[i]->recovers) &&
            gw_job_seat(job, workers[i], at, &error) == GW_OK)
            workers[count++] = workers[i];
    if (count > 0)
        assign(job, workers, count, at);
}

void gw_job_take_back(gw_job *job, gw_node *node, gw_moment at) {
    gw_error why = {GW_FAILED, "the job has ended"};
    if (job->fixed || job->phase == GW_PHASE_QUEUED || gw_job_has_ended(job) ||
        gw_job_seat(job, node, at, &why) != GW_OK)
        gw_effects_send(at.effects, node->peer,
                        gw_effects_pack_release(at.effects, job->terms.id, &why));
}

static gw_manifest manifest_of(const Gw__Join *join) {
    return (gw_manifest){join->manifest, join->n_manifest};
}

static gw_status compare_ranks(const Gw__FixedRank *theirs, const char *newcomer,
                               const Gw__FixedRank *ours, const char *first, gw_error *error) {
    if (theirs->world != ours->world)
        return gw_fail(error, GW_INVALID, "the world has %u ranks for %s but %u for %s",
                       theirs->world, newcomer, ours->world, first);
    if (theirs->codec != ours->codec)
        return gw_fail(error, GW_INVALID, "the codec is %s on %s but %s on %s",
                       gw_codec_names[theirs->codec], newcomer, gw_codec_names[ours->codec], first);
    if (gw_rank_coding(theirs).kept != gw_rank_coding(ours).kept)
        return gw_fail(error, GW_INVALID, "the ratio keeps %u of %d values on %s but %u on %s",
                       gw_rank_coding(theirs).kept, GW_BLOCK_VALUES, newcomer,
                       gw_rank_coding(ours).kept, first);
    if (theirs->seed != ours->seed)
        return gw_fail(error, GW_INVALID, "the seed is %" PRIu64 " on %s but %" PRIu64 " on %s",
                       theirs->seed, newcomer, ours->seed, first);
    return GW_OK;
}

gw_status gw_job_compare_join(const gw_job *job, const Gw__Join *theirs, const char *who,
                              gw_error *error) {
    const Gw__Join *ours = job->reference;
    const char *first = job->referee;
    if (job->fixed)
        GW_TRY(compare_ranks(theirs->fixed, who, ours->fixed, first, error));
    GW_TRY(gw_manifest_compare(manifest_of(theirs), who, manifest_of(ours), first, error));
    /* Without model.from, only a trainer that does not recover has weights when it joins. */
    bool has_origin = job->settings && job->settings->model.from.text[0];
    if (has_origin && theirs->weights_digest != ours->weights_digest)
        return gw_fail(error, GW_INVALID, "%s and %s read different weights from model.from", who,
                       first);
    if (theirs->data_digest != ours->data_digest || theirs->steps != ours->steps ||
        (theirs->tokens_digest && ours->tokens_digest &&
         theirs->tokens_digest != ours->tokens_digest))
        return gw_fail(error, GW_INVALID, "%s and %s read different data from the job's paths", who,
                       first);
    return GW_OK;
}

static gw_status check_join(gw_job *job, const gw_node *node, const Gw__Join *join,
                            gw_error *error) {
    if (job->reference) {
        GW_TRY(gw_job_compare_join(job, join, node->label, error));
        /* The first Join may have had no such digest, or the files may have been touched since. */
        if (join->tokens_digest) {
            job->reference->tokens_digest = join->tokens_digest;
            job->reference->data_stamps = join->data_stamps;
        }
        return GW_OK;
    }
    if (gw_manifest_check(manifest_of(join), error) != GW_OK)
        return gw_fail_within(error, "%s", node->label);
    Gw__Join kept = *join;
    kept.position = NULL;
    job->reference = gw_wire_copy(&kept.base, error);
    gw_format(job->referee, sizeof job->referee, "%s", node->label);
    job->saves = !job->fixed && join->steps > 0;
    job->steps = job->saves ? join->steps : job->steps;
    return job->reference ? GW_OK : GW_EXHAUSTED;
}

static void note_return(gw_job *job, const gw_node *node) {
    gw_absentee *awaited = gw_job_find_absentee(job, node->process_id);
    if (!awaited)
        return;
    *awaited = job->absentees[--job->absentee_count];
    gw_chronicle *chronicle = &job->chronicle;
    for (Gw__Event **event = chronicle->events; event < chronicle->events + chronicle->count;
         event++)
        if (!(*event)->is_over && (*event)->detect_seconds == 0 &&
            (*event)->kind == GW__EVENT_KIND__EVENT_KIND_COORDINATOR_RESTARTED)
            (*event)->detect_seconds = (double)node->away_ms / 1e3;
}

/* A Join may overtake the Release of an earlier turn at this job, so each one starts afresh. */
void gw_job_joined(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at) {
    gw_upset upset = {GW__EVENT_KIND__EVENT_KIND_WORKER_FAILED};
    gw_member *member = &node->member;
    if (member->has_joined && !node->recovers)
        return;
    if (check_join(job, node, join, &upset.cause) != GW_OK) {
        /* If there is nobody else, the files have changed, and the job would wait for ever. */
        bool has_others =
            job->member_count > 1 || job->absentee_count > 0 || gw_job_is_mourning(job, at);
        if (job->is_program ? job->reference != NULL
                            : job->has_stepped && !job->fixed && has_others) {
            gw_job_notice(job, at, "a worker was turned away: %s", upset.cause.message);
            gw_job_evict(job, node, &upset, at);
        } else {
            gw_job_end(job, &upset.cause, at);
        }
        return;
    }
    if (member->slot_count > 0)
        gw_job_end_plan(job, at);
    gw_job_forget_saver(job, node);
    *member = (gw_member){.has_joined = true, .rank = member->rank, .moved_ms = at.now_ms};
    if (node->recovers && join->position) {
        gw_job_take_position(job, node, join->position);
    } else if (job->fixed || !node->recovers) {
        member->has_replica = member->is_inspected = true;
        member->step = job->fixed ? 0 : join->step;
        member->restored_round = job->survey_round;
    }
    note_return(job, node);
    gw_job_acquit(job, node);
    if (!gw_job_has_plan(job))
        job->moved_ms = at.now_ms;
}
