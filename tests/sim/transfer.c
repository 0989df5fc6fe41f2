#include "tests/sim/transfer.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "tests/sim/causes.h"
#include "tests/sim/coordinator.h"
#include "tests/sim/fake.h"
#include "tests/sim/faults.h"
#include "tests/sim/notice.h"
#include "tests/sim/oracle.h"
#include "tests/sim/thread.h"

enum {
    LOOK_MS = 100 /* between two calls of a watcher, and between two attempts */
};

struct gw_hub {
    uint64_t progress;
    gw_listener listener;
    gw_node_options node;
    gw_method methods[2];
};

struct gw_transfer {
    gw_hub *hub;
    sim_process *owner;
    gw_artifact_spec spec;
    sim_files files; /* none until it is whole */
    gw_transfer *next;
    bool is_held_back;
};

static gw_transfer *transfers;

void sim_transfers_begin(void) {
    transfers = NULL;
}

FAKE(gw_hub_create);
gw_status fake_gw_hub_create(gw_loop *loop, const gw_node_options *node, gw_hub **hub,
                             gw_error *error) {
    GW_TRY(GW_NEW(*hub, 1, error));
    (*hub)->listener.loop = loop;
    (*hub)->node = *node;
    return GW_OK;
}

FAKE(gw_hub_serve_exchange);
void fake_gw_hub_serve_exchange(gw_hub *hub, void (*called)(void *context, gw_stream *stream),
                                void *context) {
    hub->methods[0] = (gw_method){GW_METHOD_EXCHANGE, called};
    hub->listener.context = context;
}

FAKE(gw_hub_listen);
gw_status fake_gw_hub_listen(gw_hub *hub, gw_endpoint *endpoint, gw_error *error) {
    gw_route route;
    GW_TRY(gw_address_toward(&hub->node.coordinator, &route, error));
    endpoint->advertise = route.from;
    hub->listener.methods = hub->methods;
    sim.running->listener = &hub->listener;
    return GW_OK;
}

FAKE(gw_hub_listener);
gw_listener *fake_gw_hub_listener(const gw_hub *hub) {
    return (gw_listener *)&hub->listener;
}

FAKE(gw_hub_progress);
uint64_t fake_gw_hub_progress(const gw_hub *hub) {
    return hub->progress;
}

FAKE(gw_hub_stop);
void fake_gw_hub_stop(gw_hub *hub) {
    sim.running->listener = NULL;
    for (const gw_transfer *each = transfers; each; each = each->next)
        SIM_REQUIRE(each->hub != hub, "%s stops with a transfer open", sim.running->name);
}

FAKE(gw_hub_destroy);
void fake_gw_hub_destroy(gw_hub *hub) {
    free(hub);
}

FAKE(gw_transfer_begin);
gw_status fake_gw_transfer_begin(gw_hub *hub, const gw_artifact_spec *spec, gw_transfer **transfer,
                                 gw_error *error) {
    GW_TRY(GW_NEW(*transfer, 1, error));
    **transfer = (gw_transfer){hub, sim.running, *spec, {spec->files, spec->file_count}, transfers};
    transfers = *transfer;
    return GW_OK;
}

FAKE(gw_transfer_end);
void fake_gw_transfer_end(gw_transfer *transfer) {
    if (!transfer)
        return;
    gw_transfer **link = &transfers;
    while (*link != transfer)
        link = &(*link)->next;
    *link = transfer->next;
    free(transfer);
}

FAKE(gw_transfer_limit);
void fake_gw_transfer_limit(gw_transfer *transfer, uint64_t bytes) {
    transfer->is_held_back = bytes == 0;
}

FAKE(gw_transfer_file);
gw_piece fake_gw_transfer_file(const gw_transfer *transfer, const char *path) {
    return sim_files_find(transfer->files, path);
}

/* One call of gw_transfer_await. */
typedef struct waiter {
    gw_transfer *transfer;
    gw_watcher watcher;
    gw_error *error;
    bool is_called_off; /* by the watcher */
} waiter;

static gw_status pass_time(waiter *wait, int64_t duration_ms, bool is_moving) {
    for (int64_t end_ms = sim.now_ms + duration_ms; sim.now_ms < end_ms;) {
        gw_artifact_status status = {is_moving ? GW_ARTIFACT_MOVING : GW_ARTIFACT_WAITING};
        wait->is_called_off =
            wait->watcher.look && wait->watcher.look(wait->watcher.context, &status, wait->error);
        if (wait->is_called_off)
            return gw_error_status(wait->error);
        sim_sleep(GW_CLAMP(end_ms - sim.now_ms, 0, LOOK_MS));
        wait->transfer->hub->progress += is_moving && !wait->transfer->is_held_back;
    }
    return GW_OK;
}

/* ---- Each attempt gives GW_UNREACHABLE if it may be repeated. ---- */

static gw_status try_upload(waiter *wait) {
    const gw_transfer *transfer = wait->transfer;
    sim_job *job = sim_job_with_id(transfer->spec.job_id);
    sim_upload upload;
    GW_TRY(pass_time(wait, sim_latency_ms(), false));
    GW_TRY(sim_coordinator_begin_upload(job, transfer->spec.name, &upload, wait->error));
    GW_TRY(
        pass_time(wait, sim_between(0, scenario.storage_ms) + sim_notice_upload_delay_ms(), true));
    return sim_coordinator_end_upload(job, transfer->spec.name, transfer->files, &upload,
                                      wait->error);
}

/* The name is "output/JOB/step-N". */
static gw_status find_checkpoint(const char *name, sim_files *found, gw_error *error) {
    if (!sim_reaches(sim.running, sim_coordinator_process()))
        return GW_UNREACHABLE;
    const char *job_name = name + strlen(GW_OUTPUT_PREFIX), *slash = strrchr(name, '/');
    gw_short_text job;
    gw_format(job.text, sizeof job.text, "%.*s", (int)(slash - job_name), job_name);
    *found = sim_job_named(job.text)->files->checkpoints[gw_checkpoint_step(slash + 1)];
    return found->count ? GW_OK : gw_fail(error, GW_INVALID, "there is no %s", name);
}

static bool can_pull(const gw_transfer *seeker, const gw_transfer *holder) {
    const sim_process *coordinator = sim_coordinator_process();
    if (!sim_as_worker(holder->owner)->is_behind_nat && sim_reaches(seeker->owner, holder->owner))
        return true;
    return seeker->spec.may_be_relayed && holder->spec.may_be_relayed && holder->spec.is_source &&
           sim_reaches(seeker->owner, coordinator) && sim_reaches(holder->owner, coordinator);
}

static gw_status find_source(const gw_transfer *seeker, sim_files *found, gw_error *error) {
    if (seeker->spec.is_at_coordinator)
        return find_checkpoint(seeker->spec.name, found, error);
    for (const gw_transfer *each = transfers; each; each = each->next) {
        if (each->spec.is_shared && each->files.count &&
            strcmp(each->spec.name, seeker->spec.name) == 0 && can_pull(seeker, each)) {
            *found = each->files;
            return GW_OK;
        }
    }
    return GW_UNREACHABLE;
}

static gw_status try_download(waiter *wait) {
    sim_files source;
    if (wait->transfer->spec.is_at_coordinator)
        sim_faults_reading_checkpoint();
    GW_TRY(pass_time(wait, 1 + 2 * sim_latency_ms(), false));
    GW_TRY(find_source(wait->transfer, &source, wait->error));
    int64_t longest_ms = wait->transfer->spec.is_at_coordinator ? 0 : scenario.fetch_ms;
    GW_TRY(pass_time(wait, sim_between(0, 2 * scenario.storage_ms + longest_ms), true));
    GW_TRY(find_source(wait->transfer, &source, wait->error));
    wait->transfer->files = sim_files_copy(source);
    return GW_OK;
}

static gw_status keep_trying(waiter *wait, gw_status (*attempt)(waiter *wait)) {
    int64_t give_up_ms = sim.now_ms + (int64_t)wait->transfer->spec.timeouts.stall_ms;
    while (sim.now_ms < give_up_ms) {
        gw_status status = attempt(wait);
        if (status != GW_UNREACHABLE || wait->is_called_off)
            return status;
        GW_TRY(pass_time(wait, sim_between(1, LOOK_MS), false));
    }
    return gw_fail(wait->error, GW_TIMEOUT, "the other end cannot be reached");
}

FAKE(gw_transfer_await);
gw_status fake_gw_transfer_await(gw_transfer *transfer, gw_artifact_phase goal, gw_watcher watcher,
                                 gw_artifact_status *status, gw_error *error) {
    const gw_artifact_spec *spec = &transfer->spec;
    sim_worker *worker = sim_as_worker(sim.running);
    waiter wait = {transfer, watcher, error};
    int64_t began_ms = sim.now_ms;
    GW_ASSERT(!status && spec->is_source == spec->is_uploaded);
    gw_status outcome = keep_trying(&wait, spec->is_uploaded ? try_upload : try_download);
    /* A full disk is no excuse for letting the last replica go, so the oracle is not told of it. */
    if (outcome == GW_OK || outcome == GW_EXHAUSTED || wait.is_called_off)
        return outcome;
    if (spec->is_uploaded) {
        sim_oracle_save_failed(sim_job_with_id(spec->job_id), gw_checkpoint_step(spec->name),
                               began_ms);
    } else if (outcome == GW_TIMEOUT) {
        SIM_REQUIRE(sim_cause_between(SIM_COSTS_A_WORKER, began_ms, sim.now_ms),
                    "%s cannot get %s, without a fault: %s", sim.running->name, spec->name,
                    error->message);
        sim_worker_fails(worker);
    } else {
        sim_counts[SIM_SAW_PRUNED_CHECKPOINT]++;
    }
    return outcome;
}

FAKE(gw_transfer_run);
gw_status fake_gw_transfer_run(gw_hub *hub, const gw_artifact_spec *spec, gw_artifact_phase goal,
                               gw_watcher watcher, gw_artifact_status *status, gw_error *error) {
    gw_transfer *transfer;
    GW_TRY(fake_gw_transfer_begin(hub, spec, &transfer, error));
    gw_status outcome = fake_gw_transfer_await(transfer, goal, watcher, status, error);
    fake_gw_transfer_end(transfer);
    return outcome;
}
