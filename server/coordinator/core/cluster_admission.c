/* Which job a worker that registers belongs to, and whether it has to wait for another coordinator.
 */
#include <inttypes.h>

#include "common/identity/description.h"
#include "server/coordinator/core/cluster_state.h"

static gw_program_count count_programs(const gw_cluster *cluster, const gw_job *job) {
    gw_program_count count = {0};
    for (size_t i = 0; i < cluster->registry.count; i++) {
        const gw_node *node = cluster->registry.nodes[i];
        *(node->is_draining ? &count.draining : &count.staying) += node->own_job == job;
    }
    return count;
}

static gw_status read_program(const Gw__Register *asked, gw_program_request *program,
                              gw_error *error) {
    *program = (gw_program_request){.description = asked->description, asked->on_change};
    GW_TRY(gw_settings_from_program(&program->settings, asked->settings, asked->n_settings, error));
    return gw_description_check(asked->description, error);
}

/* A new job gets `id`, unless that is 0. */
static gw_status find_or_create_job(gw_cluster *cluster, gw_node *node,
                                    const gw_program_request *program, uint64_t id, gw_moment at,
                                    gw_error *error) {
    const char *name = program->settings.name;
    gw_job *job = gw_cluster_job_named(cluster, name);
    bool is_new = true;
    if (job)
        GW_TRY(
            gw_job_receive_program(job, program, count_programs(cluster, job), at, &is_new, error));
    if (is_new) {
        gw_path output;
        GW_TRY(gw_cluster_check_name_is_free(cluster, name, false, error));
        GW_TRY(gw_path_join(&output, cluster->jobs_directory.text, name, error));
        GW_TRY(gw_job_create_for_program(gw_cluster_terms(cluster, id), program, output.text, at,
                                         &job, error));
        GW_TRY(gw_cluster_add_job(cluster, job, error));
        gw_job_submitted(job, at);
    }
    node->own_job = job;
    return GW_OK;
}

/* It must not take the name from workers that hold a replica, and start that job anew. */
static gw_status admit_new_program(gw_cluster *cluster, gw_node *node, const Gw__Register *asked,
                                   gw_moment at, gw_error *error) {
    gw_program_request program;
    GW_TRY(read_program(asked, &program, error));
    const char *name = program.settings.name;
    const gw_foreign_job *foreign = gw_foreign_jobs_find_held(&cluster->foreign, name, at.now_ms);
    if (foreign && !gw_cluster_job_named(cluster, name))
        return gw_foreign_jobs_explain(&cluster->foreign, foreign, error);
    return find_or_create_job(cluster, node, &program, 0, at, error);
}

/* A program brings all that its job needs. So after the wait it founds the job again under the same
 * id, and the job goes on from its replica. One without a replica lets those with one go first. If
 * another job has the name, the program joins that one as a newcomer, and does so at once if it has
 * nothing to lose. A program that is welcomed without a job fails. */
static gw_status admit_foreign_program(gw_cluster *cluster, gw_node *node,
                                       const Gw__Register *asked, gw_moment at, gw_error *error) {
    gw_program_request program;
    if (read_program(asked, &program, error) != GW_OK)
        return GW_OK;
    const char *name = program.settings.name;
    const gw_foreign_job *foreign = gw_foreign_jobs_note(
        &cluster->foreign, asked->enlisted_job_id, name, asked->held ? asked->held->step : 0, at);
    bool must_wait = asked->held ? at.now_ms < foreign->until_ms
                                 : at.now_ms < foreign->until_ms + cluster->lease_ms &&
                                       !gw_cluster_job_named(cluster, name);
    if (must_wait)
        return gw_foreign_jobs_explain(&cluster->foreign, foreign, error);
    gw_status status = find_or_create_job(cluster, node, &program, foreign->id, at, error);
    if (status == GW_OK || status == GW_FAILED)
        return status;
    gw_effects_log(at.effects, GW_LOG_WARN, "%s has no job here: %s", node->label, error->message);
    return GW_OK;
}

static bool is_foreign(const gw_cluster *cluster, uint64_t job_id) {
    return !gw_cluster_job_with_id(cluster, job_id) &&
           !gw_foreign_jobs_was_removed(&cluster->foreign, job_id);
}

/* A trainer's replica costs nothing while no job needs the trainer, so it waits on until one does.
 */
static gw_status hold_back(gw_cluster *cluster, const gw_node *node, const Gw__HeldReplica *held,
                           gw_moment at, gw_error *error) {
    const gw_foreign_job *foreign =
        gw_foreign_jobs_note(&cluster->foreign, held->job_id, held->job_name, held->step, at);
    gw_foreign_jobs_explain(&cluster->foreign, foreign, error);
    bool is_needed = node->role != GW__ROLE__ROLE_TRAINER;
    for (size_t i = 0; i < cluster->job_count && node->role == GW__ROLE__ROLE_TRAINER; i++)
        is_needed |= gw_job_notice_if_short_of(cluster->jobs[i], node, error->message, at);
    return is_needed && at.now_ms >= foreign->until_ms ? GW_OK : GW_FAILED;
}

gw_status gw_cluster_admit_worker(gw_cluster *cluster, gw_node *node, const Gw__Register *asked,
                                  gw_moment at, gw_error *error) {
    bool is_program = node->role == GW__ROLE__ROLE_ELASTIC;
    if (is_program && !asked->enlisted_job_id)
        return admit_new_program(cluster, node, asked, at, error);
    if (is_program && is_foreign(cluster, asked->enlisted_job_id))
        return admit_foreign_program(cluster, node, asked, at, error);
    const Gw__HeldReplica *held = asked->held;
    const gw_job *claimed = held ? gw_cluster_job_with_id(cluster, held->job_id) : NULL;
    if (held && (claimed ? !gw_job_recognizes(claimed, held) : is_foreign(cluster, held->job_id)))
        GW_TRY(hold_back(cluster, node, held, at, error));
    gw_job *job = is_program ? gw_cluster_job_with_id(cluster, asked->enlisted_job_id) : NULL;
    node->own_job = job && gw_job_is_program(job) ? job : NULL;
    return GW_OK;
}

void gw_cluster_take_back(gw_cluster *cluster, gw_node *node, const Gw__Register *asked,
                          gw_moment at) {
    if (node->role == GW__ROLE__ROLE_LIBRARY)
        return;
    for (size_t i = 0; node->away_ms >= cluster->lease_ms / 2 && i < cluster->job_count; i++)
        gw_job_note_outage(cluster->jobs[i], node);
    if (!asked->job_id)
        return;
    const Gw__HeldReplica *held = asked->held;
    gw_job *job = gw_cluster_job_with_id(cluster, asked->job_id);
    if (job && node->own_job == (gw_job_is_program(job) ? job : NULL) &&
        (!held || gw_job_recognizes(job, held))) {
        if (held)
            gw_job_expect_replica(job, node, held, at);
        gw_job_take_back(job, node, held != NULL, at);
        return;
    }
    gw_error why = {GW_FAILED, "the job has ended"};
    if (held && (job || is_foreign(cluster, asked->job_id))) {
        gw_error_set(&why, GW_FAILED,
                     "the coordinator that has its job did not come back, so step %" PRIu64
                     " of that job is given up",
                     held->step);
        gw_effects_log(at.effects, GW_LOG_WARN, "%s: %s", node->label, why.message);
    }
    gw_effects_send(at.effects, node->peer,
                    gw_effects_pack_release(at.effects, asked->job_id, &why));
}
