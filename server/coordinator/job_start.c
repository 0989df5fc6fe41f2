/* How a job gets its workers, and then its plan. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/manifest/planner.h"
#include "common/settings/setting_list.h"
#include "server/coordinator/job_state.h"

uint32_t gw_job_workers_wanted(gw_job *job, uint32_t workers, uint32_t servers, gw_moment at) {
    if (job->phase != GW_PHASE_QUEUED)
        return 0;
    uint64_t needed = job->settings->workers.min;
    if (workers >= needed && servers > 0) {
        uint64_t most = job->slots ? job->slots : GW_MIN(job->settings->train.batch, GW_SLOT_LIMIT);
        return (uint32_t)GW_MIN(workers, most);
    }
    char missing[128] = "";
    if (workers < needed)
        gw_append(missing, sizeof missing, "idle workers (%u of %" PRIu64 ")%s", workers, needed,
                  servers ? "" : " and ");
    if (servers == 0)
        gw_append(missing, sizeof missing, "a server");
    gw_job_wait_for(job, missing, at);
    return 0;
}

static void seat(gw_job *job, uint32_t member, gw_node *node) {
    job->members[member].node = node;
    node->job = job;
    node->member = member;
    gw_job_note_device(job, node->device);
}

void gw_job_assign(gw_job *job, gw_node *const *workers, uint32_t count, gw_moment at) {
    gw_error error;
    char slots[16];
    job->slots = job->slots ? job->slots : count;
    gw_format(slots, sizeof slots, "%u", job->slots);
    if (gw_settings_set(job->settings, "train.slots", slots, "the job", "/", &error) ||
        gw_job_make_room(job, count, &error)) {
        gw_job_end(job, &error, at);
        return;
    }
    for (uint32_t i = 0; i < count; i++)
        seat(job, i, workers[i]);
    gw_job_enter(job, GW_PHASE_JOINING, at);

    gw_setting_list settings;
    gw_setting_list_init(&settings, job->settings);
    Gw__Assignment assignment = GW__ASSIGNMENT__INIT;
    assignment.job_id = job->id;
    assignment.settings = settings.items;
    assignment.n_settings = settings.count;
    assignment.output = job->output;
    assignment.checkpoints = job->history->checkpoints;
    assignment.n_checkpoints = job->history->n_checkpoints;
    assignment.inputs = job->request->inputs;
    assignment.n_inputs = job->request->n_inputs;
    gw_job_tell_members(
        job, gw_effects_pack(at.effects, GW_TO_NODE(ASSIGNMENT, assignment, &assignment)), at);
    if (job->device_count > 1)
        gw_effects_log(at.effects, GW_LOG_WARN,
                       "job=%s mixes kinds of device (%s and %s): its replicas will agree, but its "
                       "digest depends on who computes which slot",
                       job->name, job->devices[0], job->devices[1]);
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
    if (theirs->seed != ours->seed)
        return gw_fail(error, GW_INVALID, "the seed is %" PRIu64 " on %s but %" PRIu64 " on %s",
                       theirs->seed, newcomer, ours->seed, first);
    return GW_OK;
}

static gw_status compare_joins(const gw_job *job, const Gw__Join *theirs, const char *newcomer,
                               gw_error *error) {
    const Gw__Join *ours = job->first_join;
    const char *first = gw_member_label(job, job->first_joiner);
    if (job->fixed)
        GW_TRY(compare_ranks(theirs->fixed, newcomer, ours->fixed, first, error));
    GW_TRY(gw_manifest_compare(manifest_of(theirs), newcomer, manifest_of(ours), first, error));
    if (theirs->step != ours->step)
        return gw_fail(error, GW_FAILED, "%s restored step %" PRIu64 ", but %s step %" PRIu64,
                       newcomer, theirs->step, first, ours->step);
    if (theirs->weights_digest != ours->weights_digest)
        return gw_fail(error, GW_INVALID, "%s and %s read different weights from model.from",
                       newcomer, first);
    if (theirs->data_digest != ours->data_digest)
        return gw_fail(error, GW_INVALID, "%s and %s read different data from the job's paths",
                       newcomer, first);
    return GW_OK;
}

static gw_status take_join(gw_job *job, uint32_t member, const Gw__Join *join, gw_error *error) {
    if (job->first_join)
        return compare_joins(job, join, gw_member_label(job, member), error);
    if (gw_manifest_check(manifest_of(join), error) != GW_OK)
        return gw_fail_within(error, "%s", gw_member_label(job, member));
    job->first_join = gw_wire_copy(&join->base, error);
    job->first_joiner = member;
    job->saves = !job->fixed && join->steps > join->step;
    if (job->saves)
        gw_job_resume(job, join->step, join->steps);
    return job->first_join ? GW_OK : GW_EXHAUSTED;
}

void gw_job_joined(gw_job *job, uint32_t member, const Gw__Join *join, gw_moment at) {
    if (job->phase != GW_PHASE_JOINING || job->members[member].joined)
        return;
    gw_error error;
    job->members[member].joined = true;
    job->joined_count++;
    gw_job_moved(job, at);
    if (take_join(job, member, join, &error) != GW_OK)
        gw_job_end(job, &error, at);
}

gw_status gw_job_admit_rank(gw_job *job, gw_node *node, const Gw__Join *join, gw_moment at,
                            gw_error *error) {
    const Gw__FixedRank *asked = join->fixed;
    if (!job->fixed || job->phase != GW_PHASE_JOINING)
        return gw_fail(error, GW_INVALID, "a job named %s is already running", job->name);
    if (asked->world != job->slots) {
        compare_joins(job, join, node->label, error);
        if (asked->rank < job->slots)
            job->members[asked->rank].joined = true; /* it has heard the verdict */
        gw_job_end(job, error, at);
        return GW_INVALID;
    }
    if (job->members[asked->rank].node)
        return gw_fail(error, GW_INVALID, "rank %u of job %s is taken, by %s", asked->rank,
                       job->name, gw_member_label(job, asked->rank));
    seat(job, asked->rank, node);
    gw_job_joined(job, asked->rank, join, at);
    return GW_OK;
}

/* Without this it would found the job anew, and wait for ranks that have already given up. */
const gw_error *gw_job_verdict_for_latecomer(gw_job *job, const Gw__FixedRank *rank, gw_moment at) {
    if (!job->fixed || job->verdict.status != GW_INVALID || !job->members ||
        rank->world != job->slots || job->members[rank->rank].joined ||
        at.now_ms - job->moved_ms > job->timeout_ms)
        return NULL;
    job->members[rank->rank].joined = true;
    return &job->verdict;
}

bool gw_job_needs_plan(const gw_job *job) {
    return job->phase == GW_PHASE_JOINING && job->joined_count == job->member_count;
}

/* What a Plan points to while it is being put together. */
typedef struct draft {
    uint64_t *tensor_values, *slot_workers;
    Gw__PlannedServer servers[GW_SERVER_LIMIT], *server_list[GW_SERVER_LIMIT];
    double weights[GW_SERVER_LIMIT];
    gw_cuts cuts;
} draft;

static gw_status fill_draft(const gw_job *job, draft *parts, gw_error *error) {
    gw_manifest manifest = manifest_of(job->first_join);
    GW_TRY(GW_NEW(parts->tensor_values, manifest.count, error));
    GW_TRY(GW_NEW(parts->slot_workers, job->slots, error));
    for (size_t i = 0; i < manifest.count; i++)
        parts->tensor_values[i] = gw_tensor_values(manifest.tensors[i]);
    for (uint32_t slot = 0; slot < job->slots; slot++)
        parts->slot_workers[slot] = job->members[slot % job->member_count].node->process_id;
    for (uint32_t i = 0; i < job->server_count; i++) {
        gw_node *node = job->servers[i].node;
        Gw__PlannedServer *server = parts->server_list[i] = &parts->servers[i];
        gw__planned_server__init(server);
        server->process_id = node->process_id;
        server->name = node->name;
        server->address = node->address;
        parts->weights[i] = node->weight;
    }
    gw_plan_request request = {.codec = job->codec,
                               .tensor_count = manifest.count,
                               .tensor_values = parts->tensor_values,
                               .server_count = job->server_count,
                               .server_weights = parts->weights,
                               .slots = job->slots,
                               .bucket_bytes = job->bucket_bytes};
    return gw_cuts_plan(&request, &parts->cuts, error);
}

static Gw__Plan plan_from_draft(gw_job *job, draft *parts) {
    Gw__Plan plan = GW__PLAN__INIT;
    plan.job_id = job->id;
    plan.job_name = job->name;
    plan.generation = job->generation;
    plan.step = job->step + 1;
    plan.chain = job->chain;
    plan.slot_workers = parts->slot_workers;
    plan.n_slot_workers = job->slots;
    plan.servers = parts->server_list;
    plan.n_servers = job->server_count;
    plan.codec = (Gw__Codec)job->codec;
    plan.seed = job->seed;
    plan.in_flight = job->in_flight;
    plan.tensor_values = parts->tensor_values;
    plan.n_tensor_values = parts->cuts.tensor_count;
    plan.chunk_values = parts->cuts.chunk_values;
    plan.chunk_servers = parts->cuts.chunk_servers;
    plan.n_chunk_values = plan.n_chunk_servers = parts->cuts.chunk_count;
    plan.bucket_chunks = parts->cuts.bucket_chunks;
    plan.n_bucket_chunks = parts->cuts.bucket_count;
    return plan;
}

static gw_status make_plan(gw_job *job, gw_node *const *servers, uint32_t count, gw_error *error) {
    GW_TRY(GW_NEW(job->servers, count, error));
    job->server_count = count;
    for (uint32_t i = 0; i < count; i++)
        job->servers[i].node = servers[i];
    draft *parts;
    GW_TRY(GW_NEW(parts, 1, error));
    if (fill_draft(job, parts, error) == GW_OK) {
        Gw__Plan plan = plan_from_draft(job, parts);
        job->plan = gw_wire_copy(&plan.base, error);
    }
    gw_cuts_free(&parts->cuts);
    free(parts->tensor_values);
    free(parts->slot_workers);
    free(parts);
    return job->plan ? GW_OK : gw_error_status(error);
}

void gw_job_plan(gw_job *job, gw_node *const *servers, uint32_t count, uint64_t generation,
                 gw_moment at) {
    gw_error error;
    job->generation = generation;
    if (make_plan(job, servers, GW_MIN(count, GW_SERVER_LIMIT), &error) != GW_OK) {
        gw_job_end(job, &error, at);
        return;
    }
    gw_job_ask_output(job, GW_OUTPUT_BEGIN, at);
    gw_job_enter(job, GW_PHASE_PLANNING, at);
    gw_effects_log(at.effects, GW_LOG_INFO,
                   "job=%s plan=%" PRIu64 " slots=%u workers=%u servers=%u buckets=%zu chunks=%zu",
                   job->name, generation, job->slots, job->member_count, job->server_count,
                   job->plan->n_bucket_chunks, job->plan->n_chunk_values);
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, job->plan));
    for (uint32_t i = 0; i < job->server_count; i++)
        gw_effects_send(at.effects, job->servers[i].node->peer, packed);
}

void gw_job_plan_accepted(gw_job *job, gw_job_server *server, const Gw__PlanAccepted *accepted,
                          gw_moment at) {
    if (accepted->generation != job->generation || server->accepted)
        return;
    server->accepted = true;
    if (++job->accepted_count < job->server_count)
        return;
    gw_job_tell_members(job, gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, job->plan)), at);
    gw_wire_free(job->plan);
    job->plan = NULL;
    gw_job_enter(job, GW_PHASE_STEPPING, at);
}
