#include "worker/runtime/local_inventory.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

/* An earlier worker of this machine may still be writing when this one starts. */
#define LOOK_EVERY_MS 2000

/* For each of a few jobs, the highest step that has been noted. The oldest job gives way. */
typedef struct job_steps {
    uint64_t job_ids[GW_LOCAL_CHECKPOINT_LIMIT], steps[GW_LOCAL_CHECKPOINT_LIMIT];
    size_t added;
} job_steps;

struct gw_local_inventory {
    gw_loop *loop;
    gw_session *session;
    const gw_cache *cache;
    gw_lane *lane;
    gw_task look, report;
    gw_session_listener listener;
    int64_t since_look_ms; /* the loop's */

    gw_monitor monitor; /* guards the rest */
    gw_local_list list;
    job_steps discarded; /* until the next look */
};

static size_t place_of(const job_steps *noted, uint64_t job_id) {
    size_t place = 0;
    while (place < GW_COUNT(noted->job_ids) && noted->job_ids[place] != job_id)
        place++;
    return place;
}

static bool covers(const job_steps *noted, const gw_local_checkpoint *local) {
    size_t place = place_of(noted, local->job_id);
    return place < GW_COUNT(noted->job_ids) && local->step <= noted->steps[place];
}

static void note(job_steps *noted, uint64_t job_id, uint64_t step) {
    size_t place = place_of(noted, job_id);
    if (place == GW_COUNT(noted->job_ids)) {
        place = noted->added++ % GW_COUNT(noted->job_ids);
        noted->job_ids[place] = job_id;
        noted->steps[place] = 0;
    }
    noted->steps[place] = GW_MAX(noted->steps[place], step);
}

static void look(void *context) {
    gw_local_inventory *inventory = context;
    gw_monitor_enter(&inventory->monitor);
    job_steps discarded = inventory->discarded;
    inventory->discarded = (job_steps){0};
    gw_monitor_leave(&inventory->monitor);

    gw_local_list list;
    size_t kept = 0;
    gw_local_store_list(inventory->cache, &list);
    for (size_t i = 0; i < list.count; i++) {
        if (covers(&discarded, &list.items[i]))
            gw_local_store_remove(inventory->cache, &list.items[i]);
        else
            list.items[kept++] = list.items[i];
    }
    list.count = kept;

    gw_monitor_enter(&inventory->monitor);
    inventory->list = list;
    gw_monitor_leave(&inventory->monitor);
    if (kept > 0)
        gw_loop_post(inventory->loop, &inventory->report);
}

void gw_local_inventory_report(gw_local_inventory *inventory, const gw_local_checkpoint *local,
                               const gw_error *fault) {
    gw_path path = gw_local_store_path(inventory->cache, local);
    gw_error place; /* as valid UTF-8 */
    gw_error_set(&place, GW_OK, "%s", path.text);
    Gw__Fault why = gw_fault_from_error(fault ? fault : &place);
    Gw__LocalCheckpoint message = GW__LOCAL_CHECKPOINT__INIT;
    message.job_id = local->job_id;
    message.step = local->step;
    message.path = local->is_whole ? place.message : "";
    message.fault = fault ? &why : NULL;
    gw_session_send(inventory->session, GW_FROM_NODE(LOCAL_CHECKPOINT, local_checkpoint, &message));
}

static void report_all(void *context) {
    gw_local_inventory *inventory = context;
    gw_monitor_enter(&inventory->monitor);
    gw_local_list list = inventory->list;
    gw_monitor_leave(&inventory->monitor);
    for (size_t i = 0; i < list.count; i++)
        gw_local_inventory_report(inventory, &list.items[i], NULL);
}

static void look_again(gw_local_inventory *inventory) {
    gw_lane_post(inventory->lane, &inventory->look);
}

void gw_local_inventory_post(gw_local_inventory *inventory, gw_task *task) {
    gw_lane_post(inventory->lane, task);
    look_again(inventory);
}

void gw_local_inventory_discard(gw_local_inventory *inventory, uint64_t job_id, uint64_t step) {
    gw_monitor_enter(&inventory->monitor);
    note(&inventory->discarded, job_id, step);
    gw_monitor_leave(&inventory->monitor);
    look_again(inventory);
}

static void coordinator_said(void *inventory, const Gw__CoordinatorMessage *message) {
    if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_DISCARD)
        gw_local_inventory_discard(inventory, message->discard->job_id, message->discard->step);
}

static void welcomed(void *inventory, const Gw__Welcome *welcome) {
    look_again(inventory);
}

static void ticked(void *context, int64_t elapsed_ms, int64_t lease_ms) {
    gw_local_inventory *inventory = context;
    inventory->since_look_ms += elapsed_ms;
    if (inventory->since_look_ms < LOOK_EVERY_MS)
        return;
    inventory->since_look_ms = 0;
    look_again(inventory);
}

static gw_local_checkpoint *find_latest(gw_local_list *list, uint64_t job_id, uint64_t step) {
    gw_local_checkpoint *latest = NULL;
    for (gw_local_checkpoint *each = list->items; each < list->items + list->count; each++)
        if (each->is_whole && each->job_id == job_id && each->step > (latest ? latest->step : step))
            latest = each;
    return latest;
}

gw_local_files *gw_local_inventory_open_best(gw_local_inventory *inventory, uint64_t job_id,
                                             uint64_t step, gw_local_checkpoint *found) {
    gw_local_list list;
    gw_local_files *files = NULL;
    gw_local_store_list(inventory->cache, &list);
    for (gw_local_checkpoint *best; !files && (best = find_latest(&list, job_id, step));) {
        gw_error error;
        *found = *best;
        best->is_whole = false; /* so that the next best is found */
        gw_status status = gw_local_store_read(inventory->cache, found, &files, &error);
        if (status != GW_OK)
            gw_log(GW_LOG_WARN, "passed over the local checkpoint %s: %s",
                   gw_local_store_path(inventory->cache, found).text, error.message);
        if (status == GW_INVALID)
            gw_local_store_remove(inventory->cache, found);
    }
    return files;
}

gw_status gw_local_inventory_create(gw_loop *loop, gw_session *session, const gw_cache *cache,
                                    gw_local_inventory **out, gw_error *error) {
    gw_local_inventory *inventory;
    GW_TRY(GW_NEW(inventory, 1, error));
    *inventory = (gw_local_inventory){loop,
                                      session,
                                      cache,
                                      .look = {look, inventory},
                                      .report = {report_all, inventory},
                                      .listener = {.received = coordinator_said,
                                                   .welcomed = welcomed,
                                                   .ticked = ticked,
                                                   .context = inventory}};
    if (gw_lane_create("gw-local", &inventory->lane, error) != GW_OK) {
        free(inventory);
        return gw_error_status(error);
    }
    gw_monitor_init(&inventory->monitor);
    gw_session_listen(session, &inventory->listener);
    *out = inventory;
    return GW_OK;
}

static void stop_listening(void *context) {
    gw_local_inventory *inventory = context;
    gw_session_ignore(inventory->session, &inventory->listener);
}

/* The call on the loop comes after whatever the last tasks have posted there. */
void gw_local_inventory_destroy(gw_local_inventory *inventory) {
    if (!inventory)
        return;
    gw_lane_destroy(inventory->lane);
    gw_loop_call(inventory->loop, stop_listening, inventory);
    gw_monitor_destroy(&inventory->monitor);
    free(inventory);
}
