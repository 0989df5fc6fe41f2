#include "common/artifact/transfer.h"

#include "common/artifact/lifecycle.h"
#include "common/base/clock.h"
#include "common/base/memory.h"

struct gw_transfer {
    gw_hub *hub;
    gw_loop *loop;
    gw_artifact_spec spec;
    gw_artifact *artifact;
    gw_artifact_status status; /* as last measured */
    uint64_t limit_bytes;

    gw_monitor monitor; /* guards the rest */
    bool has_changed, has_closed;
};

static void raise_flag(gw_transfer *transfer, bool *flag) {
    gw_monitor_enter(&transfer->monitor);
    *flag = true;
    gw_monitor_notify(&transfer->monitor);
    gw_monitor_leave(&transfer->monitor);
}

static void await_flag(gw_transfer *transfer, bool *flag, int64_t deadline_ms) {
    gw_monitor_enter(&transfer->monitor);
    while (!*flag && gw_monitor_wait(&transfer->monitor, deadline_ms)) {
    }
    *flag = false;
    gw_monitor_leave(&transfer->monitor);
}

static void changed(void *context) {
    raise_flag(context, &((gw_transfer *)context)->has_changed);
}

static void closed(void *context) {
    raise_flag(context, &((gw_transfer *)context)->has_closed);
}

static void open_artifact(void *context) {
    gw_transfer *transfer = context;
    gw_artifact_open(transfer->hub, &transfer->spec, &transfer->artifact, &transfer->status.fault);
}

static void measure_artifact(void *context) {
    gw_transfer *transfer = context;
    transfer->status = gw_artifact_measure(transfer->artifact);
}

static void close_artifact(void *artifact) {
    gw_artifact_close(artifact);
}

gw_status gw_transfer_begin(gw_hub *hub, const gw_artifact_spec *spec, gw_transfer **out,
                            gw_error *error) {
    gw_transfer *transfer;
    GW_TRY(GW_NEW(transfer, 1, error));
    *transfer = (gw_transfer){hub, gw_hub_context(hub)->loop, .spec = *spec};
    transfer->spec.changed = changed;
    transfer->spec.closed = closed;
    transfer->spec.context = transfer;
    gw_monitor_init(&transfer->monitor);
    gw_loop_call(transfer->loop, open_artifact, transfer);
    if (transfer->artifact) {
        *out = transfer;
        return GW_OK;
    }
    *error = transfer->status.fault;
    gw_transfer_end(transfer);
    return gw_error_status(error);
}

gw_status gw_transfer_await(gw_transfer *transfer, gw_artifact_phase goal, gw_watcher watcher,
                            gw_artifact_status *status, gw_error *error) {
    for (;;) {
        gw_loop_call(transfer->loop, measure_artifact, transfer);
        if (status)
            *status = transfer->status;
        if (transfer->status.phase == GW_ARTIFACT_FAILED)
            return (*error = transfer->status.fault).status;
        gw_status verdict =
            watcher.look ? watcher.look(watcher.context, &transfer->status, error) : GW_OK;
        if (transfer->status.phase >= goal)
            return GW_OK;
        GW_TRY(verdict);
        await_flag(transfer, &transfer->has_changed, gw_now_ms() + GW_ARTIFACT_TICK_MS);
    }
}

static void limit_artifact(void *context) {
    gw_transfer *transfer = context;
    gw_artifact_limit(transfer->artifact, transfer->limit_bytes);
}

void gw_transfer_limit(gw_transfer *transfer, uint64_t bytes) {
    transfer->limit_bytes = bytes;
    gw_loop_call(transfer->loop, limit_artifact, transfer);
}

gw_piece gw_transfer_file(const gw_transfer *transfer, const char *path) {
    return gw_artifact_file(transfer->artifact, path);
}

void gw_transfer_end(gw_transfer *transfer) {
    if (!transfer)
        return;
    if (transfer->artifact) {
        gw_loop_call(transfer->loop, close_artifact, transfer->artifact);
        await_flag(transfer, &transfer->has_closed, GW_NEVER); /* until the disk tasks have ended */
    }
    gw_monitor_destroy(&transfer->monitor);
    free(transfer);
}

gw_status gw_transfer_run(gw_hub *hub, const gw_artifact_spec *spec, gw_artifact_phase goal,
                          gw_watcher watcher, gw_artifact_status *status, gw_error *error) {
    gw_transfer *transfer = NULL;
    gw_status outcome = gw_transfer_begin(hub, spec, &transfer, error);
    if (transfer)
        outcome = gw_transfer_await(transfer, goal, watcher, status, error);
    gw_transfer_end(transfer);
    return outcome;
}
