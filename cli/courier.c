#include "cli/courier.h"

#include <inttypes.h>

#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"

enum {
    NOTICE_MS = 1000, /* a shorter wait is not worth a word */
    LINE_EVERY_MS = 5000
};

gw_status gw_courier_open(gw_courier *courier, gw_invocation *invocation, gw_error *error) {
    *courier = (gw_courier){invocation};
    sigemptyset(&courier->stops);
    sigaddset(&courier->stops, SIGINT);
    sigaddset(&courier->stops, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &courier->stops, &courier->earlier_mask);
    GW_TRY(gw_loop_create(&courier->loop, error));
    GW_TRY(gw_hub_create(courier->loop, &invocation->node, &courier->hub, error));
    if (invocation->command->reach >= GW_REACH_SERVES)
        GW_TRY(gw_hub_listen(courier->hub, &invocation->endpoint, error));
    return gw_loop_start(courier->loop, error);
}

void gw_courier_drop(gw_courier *courier) {
    gw_transfer_end(courier->transfer);
    courier->transfer = NULL;
}

/* From here on a second Ctrl-C kills the process, should the disk keep it waiting. */
void gw_courier_close(gw_courier *courier) {
    pthread_sigmask(SIG_SETMASK, &courier->earlier_mask, NULL);
    gw_courier_drop(courier);
    gw_loop_stop(courier->loop);
    gw_hub_stop(courier->hub);
    gw_loop_destroy(courier->loop);
    gw_hub_destroy(courier->hub);
}

static double seconds_taken(const gw_courier *courier) {
    return courier->began_ms ? (double)GW_MAX(gw_now_ms() - courier->began_ms, 1) / 1e3 : 0;
}

/* A source's bar is that of its first copy, after which the receivers complete each other. */
static uint64_t describe(const gw_courier *courier, const gw_artifact_status *status, char *out,
                         size_t size) {
    const gw_artifact_spec *spec = courier->spec;
    bool is_hashing =
        spec->is_source && status->bytes_sent == 0 && status->phase < GW_ARTIFACT_WHOLE;
    uint64_t moved = spec->is_source ? status->bytes_sent : status->bytes_fetched;
    uint64_t done = spec->is_source && !is_hashing ? moved : status->bytes_held;
    double rate = (double)moved / seconds_taken(courier);
    gw_format(out, size, "%.20s  %s of %s%s", courier->title, gw_bytes_text((double)done).text,
              gw_bytes_text((double)status->bytes).text,
              is_hashing        ? " hashed"
              : spec->is_source ? " sent"
                                : "");
    if (spec->receivers)
        gw_append(out, size, "  %u of %u have it", status->served, spec->receivers);
    else if (moved > 0)
        gw_append(
            out, size, "  %s/s  ETA %s", gw_bytes_text(rate).text,
            gw_duration_text((double)(status->bytes - GW_MIN(done, status->bytes)) / rate).text);
    return done;
}

static gw_status check_signals(void *context, const gw_artifact_status *status, gw_error *error) {
    gw_courier *courier = context;
    if (sigtimedwait(&courier->stops, NULL, &(struct timespec){0}) <= 0)
        return GW_OK;
    bool can_resume = courier->spec->is_uploaded || !courier->spec->is_source;
    return gw_fail(error, GW_FAILED, "interrupted%s",
                   can_resume ? "; the same command goes on from here" : "");
}

static gw_status show(void *context, const gw_artifact_status *status, gw_error *error) {
    gw_courier *courier = context;
    int64_t now_ms = gw_now_ms();
    if (status->phase == GW_ARTIFACT_WAITING) {
        if (!courier->said_waiting && !courier->spec->is_source &&
            now_ms - courier->said_ms > NOTICE_MS) {
            gw_log(GW_LOG_INFO, "waiting for a source of %s", courier->title);
            courier->said_waiting = true;
        }
        return check_signals(context, status, error);
    }
    if (!courier->began_ms)
        courier->began_ms = courier->said_ms = now_ms;
    char text[160];
    uint64_t done = describe(courier, status, text, sizeof text);
    gw_bar_draw(&courier->bar, done, status->bytes, text, status->phase >= GW_ARTIFACT_WHOLE);
    if (!courier->bar.is_shown && now_ms - courier->said_ms >= LINE_EVERY_MS) {
        gw_log(GW_LOG_INFO, "%s", text);
        courier->said_ms = now_ms;
    }
    return check_signals(context, status, error);
}

gw_status gw_courier_carry(gw_courier *courier, const char *title, const gw_artifact_spec *spec,
                           gw_artifact_phase goal, gw_error *error) {

    courier->spec = spec;
    courier->title = title;
    courier->began_ms = 0;
    courier->said_ms = gw_now_ms();
    GW_TRY(gw_transfer_begin(courier->hub, spec, &courier->transfer, error));
    gw_status status = gw_transfer_await(courier->transfer, goal, (gw_watcher){show, courier},
                                         &courier->status, error);
    gw_bar_end(&courier->bar);
    return status == GW_OK ? GW_OK : gw_fail_within(error, "%s", title);
}

void gw_courier_linger(gw_courier *courier) {
    gw_error ignored; /* its own copy is safe */
    gw_transfer_await(courier->transfer, GW_ARTIFACT_DONE, (gw_watcher){check_signals, courier},
                      &courier->status, &ignored);
}

void gw_courier_print(const gw_courier *courier) {
    const gw_artifact_status *status = &courier->status;
    const gw_artifact_spec *spec = courier->spec;
    gw_path directory;
    gw_format(directory.text, sizeof directory.text, "%s", spec->directory);
    if (courier->invocation->json) {
        json_t *result = json_pack("{s:s, s:s, s:s, s:I, s:I, s:I, s:I}", "name", courier->title,
                                   "directory", directory.text, "id", status->id.text, "files",
                                   (json_int_t)status->files, "bytes", (json_int_t)status->bytes,
                                   "bytes_received", (json_int_t)status->bytes_fetched,
                                   "bytes_sent", (json_int_t)status->bytes_sent);
        if (spec->receivers)
            json_object_set_new(result, "receivers", json_integer(status->served));
        gw_print_json(result);
        return;
    }
    printf("%s: %" PRIu64 " file%s, %s, ", courier->title, status->files,
           status->files == 1 ? "" : "s", gw_bytes_text((double)status->bytes).text);
    if (spec->receivers)
        printf("at %u receiver%s; %s left this source\n", status->served,
               status->served == 1 ? "" : "s", gw_bytes_text((double)status->bytes_sent).text);
    else
        printf("in %s\n", directory.text);
}
