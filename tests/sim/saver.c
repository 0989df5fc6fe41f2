/* A trainer's checkpoints, on their way to the coordinator beside its steps. */
#include <string.h>

#include "tests/sim/oracle.h"
#include "tests/sim/trainer.h"

void sim_saver_copy(sim_trainer *trainer) {
    const sim_worker *worker = &trainer->worker;
    memcpy(trainer->saver.copy, worker->replica, sim_replica_bytes(&worker->job->model));
    trainer->saver.step = worker->step;
    trainer->saver.has_copy = true;
}

static void report_unsaved(sim_trainer *trainer) {
    Gw__Notice notice = GW__NOTICE__INIT;
    notice.job_id = trainer->worker.job->id;
    notice.text = "a checkpoint was not saved";
    notice.unsaved_step = trainer->saver.step;
    sim_oracle_save_failed(&trainer->worker);
    sim_trainer_send(trainer, GW_FROM_NODE(NOTICE, notice, &notice));
}

static void upload(void *context) {
    sim_trainer *trainer = context;
    sim_worker *worker = &trainer->worker;
    sim_saver *saver = &trainer->saver;
    bool is_wanted =
        saver->is_ordered ? !sim_exchange_is_obstructed(worker) : sim_trainer_is_engaged(trainer);
    gw_status status = is_wanted ? sim_coordinator_upload(&worker->node.process, worker->job,
                                                          saver->step, saver->copy, &saver->upload)
                                 : GW_OK;
    if (status == GW_UNREACHABLE && sim.now_ms < saver->give_up_ms) {
        int64_t most_ms = saver->upload.is_moving ? scenario.storage_ms : SIM_POLL_MS;
        worker->progress += saver->upload.is_moving && saver->is_ordered;
        sim_after(sim_between(0, most_ms), &worker->node.process, &saver->timer, upload, trainer);
        return;
    }
    if (status != GW_OK)
        report_unsaved(trainer);
    saver->is_busy = false;
    sim_thread_wake(worker);
}

void sim_saver_send(sim_trainer *trainer, bool is_ordered) {
    sim_saver *saver = &trainer->saver;
    saver->has_copy = false;
    saver->is_busy = true;
    saver->is_ordered = is_ordered;
    saver->upload = (sim_upload){0};
    saver->give_up_ms = sim.now_ms + sim_trainer_patience_ms(trainer);
    sim_after(sim_latency_ms(), &trainer->worker.node.process, &saver->timer, upload, trainer);
}
