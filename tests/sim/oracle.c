#include "tests/sim/oracle.h"

#include <math.h>
#include <string.h>

#include "tests/sim/faults.h"

typedef struct past_commit {
    uint64_t step, chain;
    struct past_commit *next;
} past_commit;

typedef struct sim_ledger {
    /* The latest plan. */
    uint64_t job_id, generation, next_step; /* the last is 0 once its coordinator has crashed */
    sim_worker **slot_workers;
    size_t acceptances_missing;

    uint64_t committed_step; /* that the job stands at */
    past_commit *commits;
    bool *is_computed; /* [step][slot] */
    uint64_t last_event;
    uint64_t told_step; /* whose metrics this coordinator has heard */
    uint32_t deaths, ranks_done;

    bool was_corrupted, may_tie, has_failed_to_save, may_lose_rank;
} sim_ledger;

uint64_t sim_sightings[SIM_SIGHTING_COUNT];

static uint64_t last_generation;

void sim_oracle_begin(void) {
    last_generation = 0;
    SIM_EACH_JOB (job) {
        job->ledger = sim_new(1, sizeof(sim_ledger));
        job->ledger->slot_workers = sim_new(job->model.slots, sizeof(void *));
        job->ledger->is_computed = sim_new(job->model.steps + 1, job->model.slots);
    }
}

uint64_t sim_oracle_committed_step(const sim_job *job) {
    return job->ledger->committed_step;
}

bool sim_oracle_is_in_force(const sim_worker *worker) {
    return worker->tenure.generation == worker->job->ledger->generation;
}

void sim_oracle_coordinator_started(void) {
    SIM_EACH_JOB (job)
        job->ledger->next_step = job->ledger->told_step = 0;
}

static bool is_near(double value, double expected) {
    return fabs(value - expected) <= 1e-9;
}

/* ---- No committed step is lost while a sound replica lives and can be reached in time. ---- */

/* One that was left out of a commit, or was let go, has forfeited its say. It may be dead. */
static sim_worker *holder_in(sim_process *process, const sim_job *job) {
    sim_worker *worker = sim_as_worker(process);
    return worker && worker->job == job && worker->tenure.has_replica && !worker->is_corrupt &&
                   !worker->is_forfeit
               ? worker
               : NULL;
}

static void check_nothing_is_lost(const sim_job *job, uint64_t from_step) {
    SIM_EACH_PROCESS (process) {
        const sim_worker *holder = holder_in(process, job);
        SIM_REQUIRE(!holder || holder->tenure.step <= from_step || process->is_dead ||
                        sim_was_out_of_reach(process) || job->ledger->may_tie,
                    "committed steps are lost: the job goes on from step %" PRIu64
                    ", and %s holds step %" PRIu64,
                    from_step, process->name, holder->tenure.step);
    }
}

static void go_on_from(sim_job *job, uint64_t step) {
    SIM_REQUIRE(step == job->ledger->committed_step || sim_faults_so_far() || job->deadly_step,
                "the job goes on from step %" PRIu64 ", and not its last, without a fault", step);
    check_nothing_is_lost(job, step);
    SIM_EACH_PROCESS (process) {
        sim_worker *holder = holder_in(process, job);
        if (holder && holder->tenure.step > step)
            holder->is_forfeit = true;
    }
    job->ledger->committed_step = step;
}

void sim_oracle_output_begun(sim_job *job, uint64_t step) {
    SIM_REQUIRE(step == sim_disk_newest_checkpoint(job),
                "the job goes back to step %" PRIu64 ", and not to its newest checkpoint", step);
    go_on_from(job, step);
}

static void check_release(sim_process *to, const sim_job *job) {
    sim_worker *holder = holder_in(to, job);
    if (!holder)
        return;
    holder->is_forfeit = true;
    bool has_heir = false;
    SIM_EACH_PROCESS (process)
        has_heir |= holder_in(process, job) != NULL;
    SIM_REQUIRE(has_heir || holder->tenure.step <= sim_disk_newest_checkpoint(job) ||
                    sim_disk_has_ended(job) || job->ledger->has_failed_to_save ||
                    job->ledger->may_tie || to->is_dead || sim_was_out_of_reach(to),
                "committed steps are lost: %s is let go with the last replica, unsaved", to->name);
}

/* One that is inspected has its say again, as after a Release that was lost in a crash. */
static void check_order(sim_process *to, const Gw__Order *order) {
    const sim_job *job = sim_job_with_id(order->job_id);
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_RESTORE)
        check_nothing_is_lost(job, sim_disk_newest_checkpoint(job));
    if (order->kind == GW__ORDER_KIND__ORDER_KIND_INSPECT &&
        sim_as_worker(to)->verdict.status == GW_OK)
        sim_as_worker(to)->is_forfeit = false;
}

/* ---- Plans. ---- */

static bool is_known_to_drain(const sim_process *node) {
    const sim_end *stream = ((const sim_node *)node)->drained_stream;
    return stream && !stream->far->is_closed;
}

static void note_plan(sim_job *job, const Gw__Plan *plan) {
    sim_ledger *ledger = job->ledger;
    const Gw__JobRecord *record = job->shelf->record;
    SIM_REQUIRE(plan->generation > last_generation,
                "generation %" PRIu64 " follows %" PRIu64 ", and does not rise", plan->generation,
                last_generation);
    SIM_REQUIRE(record && record->generation == plan->generation,
                "plan %" PRIu64 " is sent before it is on disk", plan->generation);
    SIM_REQUIRE(plan->n_slot_workers == job->model.slots, "a plan has other slots than its job");
    last_generation = ledger->generation = plan->generation;
    ledger->job_id = plan->job_id;
    ledger->next_step = plan->step;
    ledger->acceptances_missing = plan->n_servers;
    for (size_t slot = 0; slot < plan->n_slot_workers; slot++)
        ledger->slot_workers[slot] = sim_as_worker(sim.processes[plan->slot_workers[slot] - 1]);
    go_on_from(job, plan->step - 1);
}

void sim_oracle_plan_accepted(const sim_process *server, const Gw__Plan *plan) {
    sim_ledger *ledger = sim_job_named(plan->job_name)->ledger;
    ledger->acceptances_missing -= plan->generation == ledger->generation;
}

static void check_plan(const sim_process *to, const Gw__Plan *plan) {
    sim_job *job = sim_job_named(plan->job_name);
    if (plan->generation != job->ledger->generation || job->ledger->next_step == 0)
        note_plan(job, plan);
    SIM_REQUIRE(to->role != SIM_SERVER || !is_known_to_drain(to), "%s drains, and is given a plan",
                to->name);
    SIM_REQUIRE(to->role == SIM_SERVER || job->ledger->acceptances_missing == 0,
                "%s is given plan %" PRIu64 " before every server has accepted it", to->name,
                plan->generation);
}

/* ---- Commits. ---- */

void sim_oracle_reported(sim_worker *worker, const Gw__Report *report) {
    worker->reported_generation = report->generation;
    worker->reported_step = report->step;
    worker->has_right_mean =
        sim_model_is_mean(&worker->job->model, worker->gradients[0], report->step);
}

static void check_reporter(const sim_job *job, const sim_worker *worker, const Gw__Commit *commit) {
    const char *name = worker->node.process.name;
    SIM_REQUIRE(worker->reported_generation == commit->generation &&
                    worker->reported_step == commit->step,
                "step %" PRIu64 " is committed before %s holds the results of plan %" PRIu64,
                commit->step, name, commit->generation);
    SIM_REQUIRE(commit->ends_plan || !is_known_to_drain(&worker->node.process),
                "%s drains, and is kept for another step", name);
    SIM_REQUIRE(worker->has_right_mean,
                "step %" PRIu64 " is committed, and %s holds another mean than that of every slot",
                commit->step, name);
    SIM_REQUIRE(!job->id || commit->step == 1 || worker->applied_step != commit->step - 1 ||
                    sim_disk_last_line(job) >= worker->applied_step,
                "step %" PRIu64 " has no metrics, although %s applied it and lives",
                worker->applied_step, name);
}

static void note_commit(sim_job *job, const Gw__Commit *commit) {
    sim_ledger *ledger = job->ledger;
    SIM_EACH_PROCESS (process)
        if (holder_in(process, job))
            sim_as_worker(process)->is_forfeit = true;
    for (uint32_t slot = 0; slot < job->model.slots; slot++) {
        check_reporter(job, ledger->slot_workers[slot], commit);
        ledger->slot_workers[slot]->is_forfeit = false;
    }
    SIM_REQUIRE(is_near(commit->loss, sim_model_loss(&job->model, commit->step - 1, commit->step)),
                "the loss of step %" PRIu64 " is not that of every slot, once", commit->step);
    past_commit *added = sim_new(1, sizeof *added);
    *added = (past_commit){commit->step, commit->chain, ledger->commits};
    ledger->commits = added;
    ledger->committed_step = ledger->next_step++;
    ledger->may_tie &= sim_is_anyone_corrupt();
}

/* One that is not the plan's next must repeat an earlier one. */
static void check_commit(sim_job *job, const Gw__Commit *commit) {
    sim_ledger *ledger = job->ledger;
    if (commit->generation == ledger->generation && commit->step == ledger->next_step)
        note_commit(job, commit);
    const past_commit *past = ledger->commits;
    while (past && (past->step != commit->step || past->chain != commit->chain))
        past = past->next;
    SIM_REQUIRE(past, "step %" PRIu64 " is committed out of turn", commit->step);
    sim_sightings[SIM_SAW_LATE_COMMIT] += ledger->next_step == 0;
}

void sim_oracle_sending(sim_process *to, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_PLAN)
        check_plan(to, message->plan);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_COMMIT) {
        SIM_EACH_JOB (job)
            if (job->ledger->job_id == message->commit->job_id)
                check_commit(job, message->commit);
    }
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_RELEASE &&
        sim_job_with_id(message->release->job_id))
        check_release(to, sim_job_with_id(message->release->job_id));
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_ORDER)
        check_order(to, message->order);
}

/* ---- Replicas. ---- */

static void check_replica(const sim_worker *worker, uint64_t step) {
    SIM_REQUIRE(worker->step == step,
                "%s has applied %" PRIu64 " steps, and stands at step %" PRIu64,
                worker->node.process.name, worker->step, step);
    SIM_REQUIRE(worker->is_corrupt ||
                    sim_model_is_replica(&worker->job->model, worker->replica, step),
                "%s has other bits after step %" PRIu64 " than the undisturbed run",
                worker->node.process.name, step);
}

void sim_oracle_applied(sim_worker *worker) {
    check_replica(worker, worker->tenure.participant.step.number);
}

void sim_oracle_answered(const sim_worker *worker, const Gw__Position *answer) {
    if (answer->has_replica)
        check_replica(worker, answer->step);
}

void sim_oracle_slot_begun(const sim_worker *worker, uint64_t step, uint32_t slot) {
    const sim_job *job = worker->job;
    check_replica(worker, step - 1);
    SIM_REQUIRE(step <= job->model.steps, "a step after the last is begun");
    bool *is_computed = &job->ledger->is_computed[step * job->model.slots + slot];
    SIM_REQUIRE(!*is_computed || sim_faults_so_far() || job->ledger->deaths,
                "slot %u of step %" PRIu64 " is computed again, without a fault", slot, step);
    *is_computed = true;
}

void sim_oracle_complained(const sim_worker *worker, const gw_error *why) {
    sim_fail("%s cannot follow the coordinator: %s", worker->node.process.name, why->message);
}

void sim_oracle_corrupted(sim_worker *worker, uint32_t witnesses) {
    worker->is_corrupt = worker->job->ledger->was_corrupted = true;
    worker->job->ledger->may_tie |= witnesses == 1;
}

/* ---- The job's output. ---- */

void sim_oracle_heard(const sim_end *from, const Gw__NodeMessage *message) {
    if (message->kind_case == GW__NODE_MESSAGE__KIND_DRAIN)
        ((sim_node *)from->owner)->drained_stream = from;
    if (message->kind_case != GW__NODE_MESSAGE__KIND_PROGRESS)
        return;
    sim_ledger *ledger = sim_job_with_id(message->progress->job_id)->ledger;
    if (message->progress->metrics->step == ledger->committed_step)
        ledger->told_step = ledger->committed_step;
}

/* A replica is compared only in the next step, so a corrupt one can spoil a validation. A job that
 * fails writes its last line without waiting for one. */
void sim_oracle_recording(const sim_job *job, uint64_t step, const sim_line *line) {
    SIM_REQUIRE(step > sim_disk_last_line(job) && step <= job->model.steps,
                "the metrics of step %" PRIu64 " are recorded twice, or out of order", step);
    SIM_REQUIRE(is_near(line->loss, sim_model_loss(&job->model, step - 1, step)),
                "the recorded loss of step %" PRIu64 " is wrong", step);
    SIM_REQUIRE(line->has_validation == sim_job_validates(job, step) || job->deadly_step,
                "the validation after step %" PRIu64 " is missing", step);
    SIM_REQUIRE(!line->has_validation || job->ledger->was_corrupted ||
                    is_near(line->validation_loss, sim_model_loss(&job->model, step, step)),
                "the validation after step %" PRIu64 " is wrong", step);
}

void sim_oracle_save_failed(const sim_worker *worker) {
    SIM_REQUIRE(sim_faults_so_far() || worker->job->deadly_step ||
                    sim_disk_newest_checkpoint(worker->job) > 0,
                "a checkpoint is refused, without a fault");
    worker->job->ledger->has_failed_to_save = true;
}

/* ---- Nothing expires without a fault. ---- */

void sim_oracle_session_closed(const sim_end *end, const char *why) {
    const sim_process *node = end->far->owner;
    SIM_REQUIRE(!strstr(why, "silent") || end->is_severed || node->is_dead ||
                    sim_was_out_of_reach(node),
                "the lease of %s expires without a fault", node->name);
}

/* It cannot say goodbye in a session that it does not know it has. */
static bool has_server_left_unwelcomed(void) {
    SIM_EACH_PROCESS (process)
        if (process->role == SIM_SERVER && process->is_dead && ((sim_node *)process)->heard_ms == 0)
            return true;
    return false;
}

static bool is_planned(Gw__EventKind kind) {
    if (kind == GW__EVENT_KIND__EVENT_KIND_SERVER_LOST)
        return has_server_left_unwelcomed();
    return kind == GW__EVENT_KIND__EVENT_KIND_WORKER_JOINED ||
           kind == GW__EVENT_KIND__EVENT_KIND_WORKER_SLOW ||
           kind == GW__EVENT_KIND__EVENT_KIND_SERVER_JOINED ||
           kind == GW__EVENT_KIND__EVENT_KIND_NODE_DRAINED ||
           kind == GW__EVENT_KIND__EVENT_KIND_SLOTS_DEALT;
}

void sim_oracle_storing(sim_job *job, const Gw__JobRecord *record) {
    const Gw__JobStatus *status = record->status;
    SIM_REQUIRE(!job->id || !sim_disk_has_ended(job), "a job is stored after its end");
    SIM_REQUIRE(job->id || status->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED ||
                    job->ledger->ranks_done == job->model.slots,
                "the job succeeds although only %u of its %u ranks have ended well",
                job->ledger->ranks_done, job->model.slots);
    SIM_REQUIRE(job->id || !status->fault || sim_faults_so_far(),
                "without a fault, the ranks' job fails: %s", status->fault->message);
    sim_sightings[SIM_SAW_PAUSE] += status->state == GW__JOB_STATE__JOB_STATE_PAUSED;
    for (size_t i = 0; i < status->n_events; i++) {
        const Gw__Event *event = status->events[i];
        SIM_REQUIRE(is_planned(event->kind) || sim_faults_so_far() || job->deadly_step,
                    "without a fault, the job has the event: %s", event->cause);
        sim_sightings[event->kind] += event->number > job->ledger->last_event;
        job->ledger->last_event = GW_MAX(job->ledger->last_event, event->number);
    }
}

/* ---- The end. ---- */

void sim_oracle_rank_harmed(const sim_job *job) {
    job->ledger->may_lose_rank = true;
}

/* A rank that has left is lost to the others unless the coordinator could store that. */
void sim_oracle_rank_finished(const sim_worker *rank) {
    const sim_job *job = rank->job;
    sim_ledger *ledger = job->ledger;
    bool is_done = rank->step == job->model.steps;
    bool left_unheard = ledger->ranks_done > 0 && job->shelf->record->status->fault &&
                        strstr(rank->verdict.message, "lost rank");
    SIM_REQUIRE(is_done || ledger->may_lose_rank || left_unheard,
                "%s fails after step %" PRIu64 ", although no rank was lost: %s",
                rank->node.process.name, rank->step, rank->verdict.message);
    SIM_REQUIRE(is_done || strstr(rank->verdict.message, "rank"),
                "%s fails with an error that names no rank: %s", rank->node.process.name,
                rank->verdict.message);
    sim_sightings[SIM_SAW_RANK_LOST] += !is_done && strstr(rank->verdict.message, "lost rank");
    ledger->ranks_done += is_done;
}

void sim_oracle_slot_killed(const sim_worker *worker) {
    SIM_TRACE(&worker->node.process, "is killed by its slot");
    SIM_REQUIRE(++worker->job->ledger->deaths <= worker->job->attempts,
                "a slot kills more workers than workers.attempts");
}

bool sim_oracle_is_over(const sim_job *job) {
    if (job->id)
        return sim_disk_has_ended(job);
    SIM_EACH_PROCESS (process)
        if (process->role == SIM_RANK && !process->is_dead && sim_as_worker(process)->job == job)
            return false;
    return true;
}

void sim_oracle_judge_end(const sim_job *job) {
    if (!job->id)
        return;
    const sim_model *model = &job->model;
    const Gw__JobStatus *status = job->shelf->record->status;
    const char *verdict = status->fault ? status->fault->message : "it succeeded";
    if (job->deadly_step) {
        SIM_REQUIRE(strstr(verdict, "workers.attempts") && job->ledger->deaths == job->attempts,
                    "after %u deaths, a job with a deadly slot ends so: %s", job->ledger->deaths,
                    verdict);
        sim_sightings[SIM_SAW_DEADLY_SLOT]++;
        return;
    }
    SIM_REQUIRE(!status->fault, "the job fails: %s", verdict);
    gw_sha256_text digest = sim_replica_digest(model, sim_model_replica(model, model->steps));
    SIM_REQUIRE(strcmp(status->digest, digest.text) == 0 && job->shelf->final_step == model->steps,
                "the job ends with another result than the undisturbed run");
    SIM_REQUIRE(sim_disk_last_line(job) == model->steps ||
                    (job->ledger->told_step < model->steps && sim_faults_so_far()),
                "the last step has no metrics, although a worker that applied it told of it");
}
