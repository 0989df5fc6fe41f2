/* What a trainer does between two plans. */
#include "worker/trainer/trainer_state.h"

static void begin_reload(gw_trainer *trainer) {
    gw_trainer_stop_sharing(trainer);
    gw_saver_drop_copy(trainer->saver);
    trainer->last.step = 0;
}

static void end_reload(gw_trainer *trainer, uint64_t step) {
    trainer->step = trainer->loaded_step = step;
    trainer->is_pristine = false;
}

static gw_status restore(gw_trainer *trainer, const Gw__Order *order, gw_error *error) {
    uint64_t step = 0, digest;
    bool is_pristine = trainer->is_pristine;
    begin_reload(trainer);
    trainer->is_pristine = false;
    GW_TRY(gw_custody_resume(&trainer->custody, order, &step, error));
    if (step > 0 && gw_trainer_load_pulled(trainer, error) != GW_OK)
        return gw_fail_within(error, "%s", gw_checkpoint_name(step).text);
    if (step == 0 && !is_pristine) {
        gw_replica_clear_moments(&trainer->replica);
        GW_TRY(gw_weights_load(&trainer->replica, &trainer->inputs, trainer->settings->train.seed,
                               &digest, error));
    }
    end_reload(trainer, step);
    return GW_OK;
}

static gw_status fetch(gw_trainer *trainer, const Gw__Order *order, gw_error *error) {
    begin_reload(trainer);
    end_reload(trainer, order->step);
    if (gw_trainer_fetch(trainer, order->artifact, error) != GW_OK)
        return gw_fail_within(error, "the replica could not be fetched");
    return GW_OK;
}

/* The last metrics may have been lost with the leader, or with the coordinator. */
static gw_status carry_out(gw_trainer *trainer, const Gw__Order *order, gw_error *error) {
    switch (order->kind) {
    case GW__ORDER_KIND__ORDER_KIND_INSPECT:
        GW_TRY(gw_device_finish(trainer->device, error));
        gw_trainer_report_step(trainer);
        return GW_OK;
    case GW__ORDER_KIND__ORDER_KIND_RESTORE:
        return restore(trainer, order, error);
    case GW__ORDER_KIND__ORDER_KIND_OFFER:
        gw_trainer_offer(trainer, order->artifact);
        return GW_OK;
    case GW__ORDER_KIND__ORDER_KIND_FETCH:
        return fetch(trainer, order, error);
    case GW__ORDER_KIND__ORDER_KIND_VALIDATE:
        return gw_trainer_validate(trainer, order->slots, order->n_slots, error);
    case GW__ORDER_KIND__ORDER_KIND_SAVE:
        GW_TRY(gw_saver_create(trainer, &trainer->saver, error));
        return gw_saver_save(trainer->saver, trainer->step, error);
    default:
        return gw_fail(error, GW_FAILED, "it does not know the coordinator's order: upgrade it");
    }
}

gw_status gw_trainer_obey(gw_trainer *trainer, const Gw__Order *order, gw_error *error) {
    gw_sha256_text digest;
    gw_feed_free(&trainer->feed);
    GW_TRY(carry_out(trainer, order, error));
    gw_findings findings = {
        trainer->step, .validates = trainer->step > 0 &&
                                    gw_itinerary_validates(&trainer->itinerary, trainer->step)};
    if (trainer->step == trainer->settings->train.steps) {
        GW_TRY(gw_weights_digest(&trainer->replica, &digest, error));
        findings.digest = digest.text;
    } else {
        GW_TRY(gw_replica_fingerprint(&trainer->replica, true, &findings.fingerprint, error));
    }
    gw_exchange_answer(trainer->exchange, &findings);
    return GW_OK;
}
