/* What a job is waiting for, and when it has waited too long. */
#include <inttypes.h>
#include <string.h>

#include "server/coordinator/job_state.h"

enum {
    NOTICE_MS = 2000,         /* a shorter wait is not worth a word */
    DISK_PATIENCE_MS = 600000 /* reading a model or syncing one shows no progress meanwhile */
};

void gw_job_wait_for(gw_job *job, const char *what, gw_moment at) {
    if (strcmp(job->waiting_for, what) == 0)
        return;
    gw_format(job->waiting_for, sizeof job->waiting_for, "%s", what);
    gw_effects_publish(at.effects, job->name);
    if (!what[0])
        return;
    gw_effects_log(at.effects, GW_LOG_INFO, "job=%s step=%" PRIu64 " waiting for %s", job->name,
                   job->step, what);
    Gw__Waiting waiting = GW__WAITING__INIT;
    waiting.job_id = job->id;
    waiting.reason = job->waiting_for;
    gw_job_tell_members(job, gw_effects_pack(at.effects, GW_TO_NODE(WAITING, waiting, &waiting)),
                        at);
}

void gw_job_moved(gw_job *job, gw_moment at) {
    job->moved_ms = at.now_ms;
    gw_job_wait_for(job, "", at);
}

void gw_job_heard(gw_job *job, uint32_t index, const Gw__Heartbeat *heartbeat, gw_moment at) {
    gw_member *member = &job->members[index];
    if (heartbeat->progress != member->progress)
        gw_job_moved(job, at);
    member->progress = heartbeat->progress;
    if (heartbeat->step == job->step + 1) {
        member->waiting = heartbeat->waiting;
        member->slots_sent = heartbeat->slots_sent;
    }
}

/* A program may do what it likes between steps, for as long as no rank is waiting for it. */
bool gw_job_is_anyone_waiting(const gw_job *job) {
    if (!job->fixed || job->phase != GW_PHASE_STEPPING)
        return true;
    for (uint32_t i = 0; i < job->member_count; i++)
        if (job->members[i].waiting || job->members[i].reported)
            return true;
    return false;
}

static void describe_joining(const gw_job *job, char *out, size_t size) {
    uint32_t late = 0;
    while (late < job->member_count && job->members[late].joined)
        late++;
    if (late == job->member_count)
        gw_format(out, size, "a server that knows the codec %s (0 of 1)",
                  gw_codec_names[job->codec]);
    else if (job->fixed)
        gw_format(out, size, "rank %u (%u of %u ranks have joined)", late, job->joined_count,
                  job->member_count);
    else
        gw_format(out, size, "%s to load the model and the data", gw_member_label(job, late));
}

/* The lowest missing slot is to blame: the later ones only wait for it. */
static void describe_step(const gw_job *job, char *out, size_t size) {
    for (uint32_t slot = 0; slot < job->slots; slot++) {
        const gw_member *member = &job->members[slot % job->member_count];
        if (!member->reported && member->slots_sent <= slot / job->member_count) {
            gw_format(out, size, "slot %u from %s", slot, member->node->label);
            return;
        }
    }
    uint32_t late = 0;
    while (job->members[late].reported)
        late++;
    gw_format(out, size, "%s to receive the servers' results and report",
              gw_member_label(job, late));
}

static void describe(const gw_job *job, char *out, size_t size) {
    uint32_t late = 0;
    if (job->phase == GW_PHASE_JOINING) {
        describe_joining(job, out, size);
    } else if (job->phase == GW_PHASE_STEPPING) {
        describe_step(job, out, size);
    } else if (job->phase == GW_PHASE_PLANNING) {
        while (job->servers[late].accepted)
            late++;
        gw_format(out, size, "%s to accept the plan (%u of %u servers have)",
                  job->servers[late].node->label, job->accepted_count, job->server_count);
    } else if (job->phase == GW_PHASE_COLLECTING) {
        if (job->checkpoint_step == job->steps)
            gw_format(out, size, "the coordinator's disk to take " GW_FINAL_DIRECTORY "/");
        else
            gw_format(out, size, "%s to upload step %" PRIu64, gw_member_label(job, 0),
                      job->sent_step);
    } else {
        while (job->members[late].finished)
            late++;
        gw_format(out, size, "%s to finish", gw_member_label(job, late));
    }
}

void gw_job_tick(gw_job *job, gw_moment at) {
    if (job->phase == GW_PHASE_QUEUED || job->phase == GW_PHASE_ENDED)
        return;
    if (!gw_job_is_anyone_waiting(job))
        gw_job_moved(job, at);
    bool on_disk = !job->fixed && ((job->phase == GW_PHASE_JOINING && !gw_job_needs_plan(job)) ||
                                   job->phase >= GW_PHASE_FINISHING);
    int64_t patience_ms = on_disk ? GW_MAX(job->timeout_ms, DISK_PATIENCE_MS) : job->timeout_ms;
    int64_t still_ms = at.now_ms - job->moved_ms;
    if (still_ms < GW_MIN(NOTICE_MS, patience_ms))
        return;
    char what[sizeof job->waiting_for];
    describe(job, what, sizeof what);
    if (still_ms >= patience_ms && job->coming_verdict.status != GW_OK)
        gw_job_end(job, &job->coming_verdict, at);
    else if (still_ms < patience_ms)
        gw_job_wait_for(job, what, at);
    else
        gw_job_conclude(job, at, GW_TIMEOUT,
                        "no progress for %s after step %" PRIu64 ", waiting for %s",
                        gw_duration_text((double)patience_ms / 1e3).text, job->step, what);
}
