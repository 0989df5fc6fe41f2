#include "worker/runtime/local_saver.h"

#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/quantity.h"
#include "worker/runtime/local_inventory.h"

enum {
    PROGRAM_GRACE_MS = 30000, /* the default of Kubernetes, and of Slurm */
    WATCH_MS = 250,
    SILENT_UPLOAD_MS = 2000, /* a save that ends sooner is not worth a warning */
    WRITE_WAIT_MS = 60000
};

struct gw_local_saver {
    gw_worker_node *node;
    gw_local_saver_options options;
    gw_local_inventory *inventory; /* NULL if it is off */
    gw_task write, report;

    /* These belong to the loop's thread. */
    gw_session_listener listener;
    gw_timer watch;
    gw_membership *membership; /* or NULL */
    bool is_registered, has_warned;
    int64_t own_order_ms; /* from when on it does not wait for an absent coordinator */
    int64_t warning_ms;

    /* The duties' thread sets these two while nothing is being written. */
    gw_snapshot *snapshot;
    const gw_checkpoint *identity;
    atomic_bool is_cancelled;

    gw_monitor monitor; /* guards the rest */
    char job[GW_NAME_BYTES];
    uint64_t job_id, unsaved_step; /* the step is 0 unless steps depend on this worker */
    gw_local_checkpoint local;     /* the last that it began to write; or of step 0 */
    bool is_writing;               /* until the coordinator has been told */
    gw_error outcome;
};

/* ---- Writing. ---- */

static void report(void *context) {
    gw_local_saver *saver = context;
    gw_monitor_enter(&saver->monitor);
    gw_local_checkpoint local = saver->local;
    gw_error outcome = saver->outcome;
    gw_monitor_leave(&saver->monitor);
    if (!saver->is_cancelled)
        gw_local_inventory_report(saver->inventory, &local, local.is_whole ? NULL : &outcome);
    gw_monitor_enter(&saver->monitor);
    saver->is_writing = false;
    gw_monitor_notify(&saver->monitor);
    gw_monitor_leave(&saver->monitor);
}

static void end_write(gw_local_saver *saver, const gw_error *outcome) {
    gw_monitor_enter(&saver->monitor);
    saver->local.is_whole = outcome->status == GW_OK;
    saver->outcome = *outcome;
    gw_monitor_leave(&saver->monitor);
    gw_loop_post(saver->node->loop, &saver->report);
}

static void write_snapshot(void *context) {
    gw_local_saver *saver = context;
    const gw_snapshot *snapshot = saver->snapshot;
    gw_local_checkpoint local = saver->local; /* which only this task changes meanwhile */
    gw_error outcome = {GW_OK};
    outcome.status = snapshot->check ? snapshot->check(snapshot->context, &outcome) : GW_OK;
    if (outcome.status == GW_OK)
        outcome.status =
            gw_local_store_write(&saver->options.cache, &local, saver->identity, snapshot->files,
                                 snapshot->count, &saver->is_cancelled, &outcome);
    end_write(saver, &outcome);
}

static void await_write(gw_local_saver *saver, int64_t deadline_ms) {
    gw_monitor_enter(&saver->monitor);
    while (saver->is_writing && gw_monitor_wait(&saver->monitor, deadline_ms)) {
    }
    gw_monitor_leave(&saver->monitor);
}

void gw_local_saver_wait(gw_local_saver *saver) {
    await_write(saver, gw_now_ms() + WRITE_WAIT_MS);
}

/* The membership's replica. Its step is 0 if it has none. */
static gw_local_checkpoint describe_replica(gw_membership *membership) {
    gw_monitor_enter(&membership->exchange.monitor);
    Gw__Position position = gw_worker_state_position(&membership->state);
    gw_monitor_leave(&membership->exchange.monitor);
    return (gw_local_checkpoint){position.job_id, position.has_replica ? position.step : 0,
                                 position.chain, position.generation,
                                 gw_session_process_id(membership->session)};
}

static bool has_begun(gw_local_saver *saver, const gw_local_checkpoint *replica) {
    gw_monitor_enter(&saver->monitor);
    bool has = saver->local.job_id == replica->job_id && saver->local.step == replica->step &&
               saver->local.chain == replica->chain;
    gw_monitor_leave(&saver->monitor);
    return has;
}

/* The membership is set while the duties' thread has one, so that thread may read it too. */
void gw_local_saver_start(gw_local_saver *saver, const gw_state_transfer *transfer, uint64_t step,
                          gw_snapshot *snapshot, const gw_error *why_not) {
    gw_local_checkpoint local = describe_replica(saver->membership);
    if (!saver->inventory || step == 0 || local.step != step || has_begun(saver, &local))
        return;
    await_write(saver, GW_NEVER);
    gw_snapshot_assign(&saver->snapshot, snapshot);
    saver->identity = transfer->identity;
    for (size_t i = 0; snapshot && i < snapshot->count; i++)
        local.bytes += snapshot->files[i].content.size;
    gw_monitor_enter(&saver->monitor);
    saver->local = local;
    saver->is_writing = true;
    saver->is_cancelled = false;
    gw_monitor_leave(&saver->monitor);
    if (snapshot)
        gw_local_inventory_post(saver->inventory, &saver->write);
    else
        end_write(saver, why_not);
}

/* ---- Whether steps are unsaved. ---- */

bool gw_local_saver_is_urgent(gw_local_saver *saver) {
    gw_monitor_enter(&saver->monitor);
    bool is_urgent = saver->unsaved_step > 0;
    gw_monitor_leave(&saver->monitor);
    return is_urgent;
}

/* With the monitor held. */
static void describe_disk(const gw_local_saver *saver, gw_error *text) {
    const gw_local_checkpoint *local = &saver->local;
    if (local->job_id != saver->job_id || local->step != saver->unsaved_step)
        gw_error_set(text, GW_OK, "it is not on this worker's disk");
    else if (saver->is_writing)
        gw_error_set(text, GW_OK, "it is still being written to this worker's disk");
    else if (!local->is_whole)
        gw_error_set(text, GW_OK, "this worker's disk could not take it: %s",
                     saver->outcome.message);
    else
        gw_error_set(text, GW_OK, "it is kept in %s, for a worker that starts with this disk",
                     gw_local_store_path(&saver->options.cache, local).text);
}

gw_status gw_local_saver_check_saved(gw_local_saver *saver, gw_error *error) {
    gw_error disk;
    if (gw_local_saver_is_urgent(saver))
        gw_local_saver_wait(saver);
    gw_monitor_enter(&saver->monitor);
    uint64_t step = saver->unsaved_step;
    describe_disk(saver, &disk);
    if (step > 0)
        gw_error_set(error, GW_FAILED,
                     "leaving before step %" PRIu64 " of job %s was saved at the coordinator; %s",
                     step, saver->job, disk.message);
    gw_monitor_leave(&saver->monitor);
    return step > 0 ? GW_FAILED : GW_OK;
}

/* The process may be killed at any moment from now on, and then cannot say so. */
static void warn_if_unsaved(gw_local_saver *saver) {
    gw_error disk, text = {GW_OK};
    gw_monitor_enter(&saver->monitor);
    describe_disk(saver, &disk);
    if (saver->unsaved_step > 0 && !saver->is_writing && saver->local.step == saver->unsaved_step)
        gw_error_set(&text, GW_FAILED,
                     "job=%s step %" PRIu64 " is not yet saved at the coordinator; %s", saver->job,
                     saver->unsaved_step, disk.message);
    gw_monitor_leave(&saver->monitor);
    if (text.status == GW_OK || saver->has_warned || gw_now_ms() < saver->warning_ms)
        return;
    saver->has_warned = true;
    gw_log(GW_LOG_WARN, "%s", text.message);
}

static void set_unsaved_step(gw_local_saver *saver, uint64_t step) {
    gw_monitor_enter(&saver->monitor);
    saver->has_warned &= step == saver->unsaved_step;
    saver->unsaved_step = step;
    gw_monitor_leave(&saver->monitor);
}

/* Without a coordinator, nobody knows whether another worker stays. The order is the one that the
 * coordinator would give, so it also calls off a step that can no longer be committed. */
static void save_unordered(gw_local_saver *saver) {
    gw_local_checkpoint replica = describe_replica(saver->membership);
    if (replica.step == 0 || has_begun(saver, &replica))
        return;
    saver->own_order_ms = gw_now_ms() + WRITE_WAIT_MS;
    set_unsaved_step(saver, replica.step);
    Gw__Order order = GW__ORDER__INIT;
    order.job_id = replica.job_id;
    order.saves_locally = true;
    if (saver->inventory)
        gw_membership_take_instruction(saver->membership, GW_TO_NODE(ORDER, order, &order));
}

static void watch(void *context) {
    gw_local_saver *saver = context;
    gw_loop_schedule(saver->node->loop, &saver->watch, WATCH_MS);
    if (!saver->is_registered && saver->membership && gw_now_ms() >= saver->own_order_ms)
        save_unordered(saver);
    warn_if_unsaved(saver);
}

static void note_signal(void *context) {
    gw_local_saver *saver = context;
    saver->own_order_ms =
        GW_MIN(saver->own_order_ms, gw_now_ms() + gw_last_step_wait_ms(saver->options.grace_ms));
    watch(saver);
}

void gw_local_saver_note_signal(gw_local_saver *saver) {
    gw_loop_call(saver->node->loop, note_signal, saver);
}

static void take_unsaved(gw_local_saver *saver, const Gw__Unsaved *unsaved) {
    gw_monitor_enter(&saver->monitor);
    bool is_own = unsaved->job_id == saver->job_id;
    bool is_overtaken = saver->local.job_id == unsaved->job_id && saver->local.step > 0 &&
                        saver->local.step <= unsaved->checkpoint_step;
    if (is_overtaken)
        saver->is_cancelled = true;
    gw_monitor_leave(&saver->monitor);
    if (is_overtaken)
        gw_local_inventory_discard(saver->inventory, unsaved->job_id, unsaved->checkpoint_step);
    if (!is_own)
        return;
    set_unsaved_step(saver, unsaved->step);
    saver->warning_ms = gw_now_ms() + SILENT_UPLOAD_MS;
    if (unsaved->step > 0)
        gw_loop_schedule(saver->node->loop, &saver->watch, WATCH_MS);
}

static void coordinator_said(void *saver, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_UNSAVED)
        take_unsaved(saver, message->unsaved);
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_WARNING)
        gw_log(GW_LOG_WARN, "%s", message->warning->text);
}

static void welcomed(void *saver, const Gw__Welcome *welcome) {
    ((gw_local_saver *)saver)->is_registered = true;
}

static void session_lost(void *saver, const gw_error *why) {
    ((gw_local_saver *)saver)->is_registered = false;
}

/* ---- Joining and leaving. ---- */

gw_local_files *gw_local_saver_prepare_join(gw_local_saver *saver,
                                            const gw_state_transfer *transfer, Gw__Join *join,
                                            Gw__Position *position) {
    const Gw__Assignment *assignment = transfer->assignment->message;
    gw_monitor_enter(&saver->monitor);
    gw_format(saver->job, sizeof saver->job, "%s", transfer->settings->name);
    saver->job_id = assignment->job_id;
    gw_monitor_leave(&saver->monitor);
    join->grace_ms = GW_MAX(saver->options.grace_ms, 1);
    join->saves_locally = saver->inventory != NULL;

    gw_local_checkpoint local;
    gw_local_files *files = saver->inventory
                                ? gw_local_inventory_open_best(saver->inventory, assignment->job_id,
                                                               assignment->safe_step, &local)
                                : NULL;
    if (!files)
        return NULL;
    gw__position__init(position);
    position->has_replica = true;
    position->step = local.step;
    position->chain = local.chain;
    position->generation = local.generation;
    join->position = position;
    gw_assignment_notice(transfer->assignment, 0,
                         "a worker has brought step %" PRIu64 " back from its own disk",
                         local.step);
    return files;
}

void gw_local_saver_joined(gw_local_saver *saver, gw_membership *membership) {
    saver->membership = membership;
}

static void forget_membership(void *saver) {
    ((gw_local_saver *)saver)->membership = NULL;
}

void gw_local_saver_leave(gw_local_saver *saver) {
    gw_loop_call(saver->node->loop, forget_membership, saver);
    await_write(saver, GW_NEVER);
    gw_snapshot_assign(&saver->snapshot, NULL);
}

gw_status gw_local_saver_options_of_program(gw_local_saver_options *options, gw_error *error) {
    const char *grace = getenv("GRADWIRE_GRACE");
    *options = (gw_local_saver_options){.grace_ms = PROGRAM_GRACE_MS};
    if (grace && grace[0] &&
        gw_quantity_parse(GW_QUANTITY_DURATION, (gw_bounds){0, 864e5}, grace, &options->grace_ms,
                          error) != GW_OK)
        return gw_fail_within(error, "GRADWIRE_GRACE");
    return gw_cache_default_directory(&options->cache.directory, error);
}

gw_status gw_local_saver_open(gw_worker_node *node, const gw_local_saver_options *options,
                              gw_error *error) {
    GW_TRY(GW_NEW(node->saver, 1, error));
    gw_local_saver *saver = node->saver;
    *saver = (gw_local_saver){node,
                              *options,
                              .write = {write_snapshot, saver},
                              .report = {report, saver},
                              .listener = {.received = coordinator_said,
                                           .welcomed = welcomed,
                                           .lost = session_lost,
                                           .context = saver},
                              .watch = {watch, saver},
                              .own_order_ms = GW_NEVER};
    gw_monitor_init(&saver->monitor);
    gw_session_listen(node->session, &saver->listener);
    if (options->is_off)
        return GW_OK;
    return gw_local_inventory_create(node->loop, node->session, &saver->options.cache,
                                     &saver->inventory, error);
}

static void stop_listening(void *context) {
    gw_local_saver *saver = context;
    gw_session_ignore(saver->node->session, &saver->listener);
    gw_loop_unschedule(saver->node->loop, &saver->watch);
}

void gw_local_saver_close(gw_worker_node *node) {
    gw_local_saver *saver = node->saver;
    if (!saver)
        return;
    gw_loop_call(node->loop, stop_listening, saver);
    gw_local_inventory_destroy(saver->inventory);
    gw_monitor_destroy(&saver->monitor);
    free(saver);
    node->saver = NULL;
}
