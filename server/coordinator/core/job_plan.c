/* A plan's life: it is made, stored, accepted by the servers, given to the workers, and ended. */
#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/manifest/planner.h"
#include "server/coordinator/core/job_state.h"

/* What a Plan points to while it is being put together. */
typedef struct draft {
    uint64_t *tensor_values, *slot_workers;
    protobuf_c_boolean *is_exact; /* NULL if no tensor is */
    Gw__PlannedServer servers[GW_SERVER_LIMIT], *server_list[GW_SERVER_LIMIT];
    double weights[GW_SERVER_LIMIT];
    gw_cuts cuts;
} draft;

/* Each server stands once for each connection, and those have its share in equal parts. */
static size_t list_servers(gw_job *job, draft *parts) {
    uint32_t count = gw_job_plan_connections(job) * job->server_count;
    gw_job_share_out(job, parts->weights);
    for (uint32_t i = 0; i < count; i++) {
        gw_node *node = job->servers[i % job->server_count].node;
        Gw__PlannedServer *server = parts->server_list[i] = &parts->servers[i];
        gw__planned_server__init(server);
        server->process_id = node->process_id;
        server->name = node->name;
        server->address = node->address;
        server->pulses = node->recovers;
        server->paces = node->paces;
        server->connection = i / job->server_count;
        parts->weights[i] = parts->weights[i % job->server_count];
    }
    return count;
}

static gw_status fill_draft(gw_job *job, draft *parts, gw_error *error) {
    gw_manifest manifest = {job->reference->manifest, job->reference->n_manifest};
    GW_TRY(GW_NEW(parts->tensor_values, manifest.count, error));
    GW_TRY(GW_NEW(parts->slot_workers, job->slots, error));
    for (size_t i = 0; i < manifest.count; i++) {
        parts->tensor_values[i] = gw_tensor_values(manifest.tensors[i]);
        if (!parts->is_exact && gw_tensor_is_exact(manifest.tensors[i]))
            GW_TRY(GW_NEW(parts->is_exact, manifest.count, error));
        if (parts->is_exact)
            parts->is_exact[i] = gw_tensor_is_exact(manifest.tensors[i]);
    }
    for (uint32_t slot = 0; slot < job->slots; slot++)
        parts->slot_workers[slot] = job->slot_members[slot]->process_id;
    size_t server_count = list_servers(job, parts);
    gw_plan_request request = {.coding = job->coding,
                               .tensor_count = manifest.count,
                               .tensor_values = parts->tensor_values,
                               .server_count = server_count,
                               .server_weights = parts->weights,
                               .slots = job->slots,
                               .bucket_bytes = job->bucket_bytes,
                               .is_exact = parts->is_exact,
                               .chunk_bytes = job->flow.chunk_bytes};
    GW_TRY(gw_cuts_plan(&request, &parts->cuts, error));
    return gw_job_note_cuts(job, &parts->cuts, error);
}

static Gw__Plan plan_from_draft(gw_job *job, draft *parts) {
    Gw__Plan plan = GW__PLAN__INIT;
    plan.job_id = job->terms.id;
    plan.job_name = job->name;
    plan.generation = job->generation;
    plan.step = job->step + 1;
    plan.chain = job->chain;
    plan.slot_workers = parts->slot_workers;
    plan.n_slot_workers = job->slots;
    plan.servers = parts->server_list;
    plan.n_servers = parts->cuts.server_count;
    plan.codec = (Gw__Codec)job->coding.codec;
    plan.kept = job->coding.kept;
    plan.seed = job->seed;
    plan.in_flight = job->in_flight;
    plan.tensor_values = parts->tensor_values;
    plan.n_tensor_values = parts->cuts.tensor_count;
    plan.tensor_is_exact = parts->is_exact;
    plan.n_tensor_is_exact = parts->is_exact ? parts->cuts.tensor_count : 0;
    plan.chunk_values = parts->cuts.chunk_values;
    plan.chunk_servers = parts->cuts.chunk_servers;
    plan.n_chunk_values = plan.n_chunk_servers = parts->cuts.chunk_count;
    plan.bucket_chunks = parts->cuts.bucket_chunks;
    plan.n_bucket_chunks = parts->cuts.bucket_count;
    return plan;
}

static bool is_among(uint64_t id, const uint64_t *ids, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (ids[i] == id)
            return true;
    return false;
}

static gw_status take_servers(gw_job *job, gw_node *const *servers, uint32_t count, gw_moment at,
                              gw_error *error) {
    uint64_t *ids;
    gw_job_drop_servers(job, at); /* a brittle job has kept them */
    GW_TRY(GW_NEW(job->servers, count, error));
    GW_TRY(GW_NEW(ids, count, error));
    for (uint32_t i = 0; i < count; i++) {
        job->servers[i].node = servers[i];
        servers[i]->tenancies++;
        ids[i] = servers[i]->process_id;
        if (!is_among(ids[i], job->server_ids, job->server_id_count))
            gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_SERVER_JOINED, at, "%s joined",
                              servers[i]->label);
    }
    free(job->server_ids);
    job->server_ids = ids;
    job->server_count = job->server_id_count = count;
    job->accepted_count = 0;
    return GW_OK;
}

static gw_status make_plan(gw_job *job, gw_error *error) {
    draft *parts;
    job->generation = ++*job->terms.generation;
    gw_job_deal_slots(job);
    GW_TRY(GW_NEW(parts, 1, error));
    if (fill_draft(job, parts, error) == GW_OK) {
        Gw__Plan plan = plan_from_draft(job, parts);
        job->plan = gw_wire_copy(&plan.base, error);
    }
    gw_cuts_free(&parts->cuts);
    free(parts->tensor_values);
    free(parts->slot_workers);
    free(parts->is_exact);
    free(parts);
    return job->plan ? GW_OK : gw_error_status(error);
}

void gw_job_plan(gw_job *job, gw_node *const *servers, uint32_t count, gw_moment at) {
    gw_error error;
    if (take_servers(job, servers, count, at, &error) || make_plan(job, &error)) {
        gw_job_end(job, &error, at);
        return;
    }
    gw_job_enter(job, GW_PHASE_PLANNING, at);
    gw_job_store(job, at);
    gw_job_log(job, GW_LOG_INFO, at,
               "plan=%" PRIu64 " slots=%u workers=%u servers=%u buckets=%zu chunks=%zu",
               job->generation, job->slots, job->planned_count, job->server_count,
               job->plan->n_bucket_chunks, job->plan->n_chunk_values);
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, job->plan));
    for (uint32_t i = 0; i < job->server_count; i++)
        gw_effects_send(at.effects, job->servers[i].node->peer, packed);
}

void gw_job_plan_accepted(gw_job *job, gw_job_server *server, const Gw__PlanAccepted *accepted,
                          gw_moment at) {
    if (job->phase != GW_PHASE_PLANNING || accepted->generation != job->generation ||
        server->accepted)
        return;
    server->accepted = true;
    if (++job->accepted_count < job->server_count)
        return;
    gw_effect packed = gw_effects_pack(at.effects, GW_TO_NODE(PLAN, plan, job->plan));
    GW_EACH_MEMBER (job, node) {
        gw_member *member = &node->member;
        if (member->slot_count == 0)
            continue;
        gw_effects_send(at.effects, node->peer, packed);
        member->is_inspected = member->is_waiting = false;
        member->held_generation = 0;
    }
    gw_wire_free(job->plan);
    job->plan = NULL;
    job->transfer_round++;
    job->lack_of_room[0] = '\0';
    job->advice = (gw_advice){0};
    job->is_under_way = true;
    job->chronicle.planned_ms = job->step_began_ms = at.now_ms;
    gw_job_enter(job, GW_PHASE_STEPPING, at);
}

gw_job_server *gw_job_find_server(const gw_job *job, uint64_t process_id) {
    for (uint32_t i = 0; i < job->server_count; i++)
        if (job->servers[i].node->process_id == process_id)
            return &job->servers[i];
    return NULL;
}

void gw_job_drop_servers(gw_job *job, gw_moment at) {
    gw_effect release = gw_effects_pack_release(at.effects, job->terms.id, NULL);
    for (uint32_t i = 0; i < job->server_count; i++) {
        gw_effects_send(at.effects, job->servers[i].node->peer, release);
        job->servers[i].node->tenancies--;
    }
    free(job->servers);
    job->servers = NULL;
    job->server_count = 0;
}

/* The workers learn of it by their next order or plan. One that does not recover would take the end
 * of its streams for a fault, so its servers stay to the job's end. */
void gw_job_end_plan(gw_job *job, gw_moment at) {
    if (!gw_job_has_plan(job))
        return;
    for (uint32_t i = 0; i < job->server_count && !gw_job_is_at_last_step(job); i++)
        if (job->servers[i].node->is_draining)
            gw_job_note_event(job, GW__EVENT_KIND__EVENT_KIND_NODE_DRAINED, at, "%s was drained",
                              job->servers[i].node->label);
    if (!job->is_brittle)
        gw_job_drop_servers(job, at);
    GW_EACH_MEMBER (job, node) {
        node->member.slot_count = node->member.slots_sent = 0;
        node->member.has_reported = false;
    }
    gw_wire_free(job->plan);
    job->plan = NULL;
    job->report_count = 0;
    job->change_wanted_ms = GW_NEVER;
    gw_chronicle_halt(&job->chronicle, at);
    gw_job_enter(job, GW_PHASE_REGROUPING, at);
}

void gw_job_want_new_plan(gw_job *job, gw_moment at) {
    if (!job->is_brittle)
        job->change_wanted_ms = GW_MIN(job->change_wanted_ms, at.now_ms);
}
