#include "cli/view/job_view.h"

#include <inttypes.h>
#include <math.h>

#include "cli/view/event_view.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define SUMMARY_EVENTS 5

static const char *state_name(Gw__JobState state) {
    static const char *const names[] = {"unknown",   "queued", "running",  "paused",
                                        "succeeded", "failed", "cancelled"};
    return names[(size_t)state < GW_COUNT(names) ? state : 0];
}

/* What a peer sent, made safe for a terminal and for JSON. */
typedef struct safe_text {
    char text[4096];
} safe_text;

static safe_text safe(const char *text) {
    safe_text out;
    gw_format(out.text, sizeof out.text, "%s", text);
    return out;
}

static void add_text(json_t *object, const char *key, const char *text) {
    if (text[0])
        json_object_set_new(object, key, json_string(safe(text).text));
}

static void add_metrics(json_t *object, const Gw__Metrics *m) {
    json_object_update_new(object,
                           json_pack("{s:o, s:o, s:o, s:o}", "loss", gw_json_number(m->loss),
                                     "tokens_per_second", gw_json_number(m->tokens_per_second),
                                     "gradient_norm", gw_json_number(m->gradient_norm),
                                     "learning_rate", gw_json_number(m->learning_rate)));
    json_object_update_new(object, json_pack("{s:o, s:o}", "epoch", gw_json_number(m->epoch),
                                             "aux_loss", gw_json_number(m->aux_loss)));
    if (m->bytes_raw == 0) /* the metrics of an earlier run */
        return;
    json_object_set_new(object, "exchange",
                        json_pack("{s:I, s:I, s:o}", "bytes_raw", (json_int_t)m->bytes_raw,
                                  "bytes_sent", (json_int_t)m->bytes_sent, "hidden_share",
                                  gw_json_number(m->hidden_share)));
    json_object_set_new(object, "memory",
                        json_pack("{s:I, s:I, s:I, s:o, s:I}", "reserved",
                                  (json_int_t)m->memory_reserved, "in_use",
                                  (json_int_t)m->memory_in_use, "peak", (json_int_t)m->memory_peak,
                                  "fragmentation", gw_json_number(m->memory_fragmentation),
                                  "driver_allocations", (json_int_t)m->memory_driver_allocations));
}

static json_t *texts_json(char *const *texts, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, json_string(safe(texts[i]).text));
    return array;
}

json_t *gw_job_progress_json(const Gw__JobStatus *status) {
    json_t *object = json_pack(
        "{s:s, s:s, s:I, s:I, s:n, s:o, s:n, s:i, s:i, s:i, s:o}", "name", safe(status->name).text,
        "state", state_name(status->state), "step", (json_int_t)status->step, "steps",
        (json_int_t)status->steps, "loss", "val_loss",
        gw_json_number(status->validation ? status->validation->loss : NAN), "tokens_per_second",
        "slots", status->slots, "workers", status->workers, "servers", status->servers, "devices",
        texts_json(status->devices, status->n_devices));
    json_object_update_new(object, json_pack("{s:I, s:I, s:o}", "resumed_step",
                                             (json_int_t)status->resumed_step, "checkpoint_step",
                                             (json_int_t)status->checkpoint_step, "notices",
                                             texts_json(status->notices, status->n_notices)));
    json_object_set_new(object, "slow_workers",
                        texts_json(status->slow_workers, status->n_slow_workers));
    if (status->metrics)
        add_metrics(object, status->metrics);
    add_text(object, "waiting_for", status->waiting_for);
    add_text(object, "error", status->fault ? status->fault->message : "");
    add_text(object, "digest", status->digest);
    return object;
}

json_t *gw_job_json(const Gw__JobStatus *status) {
    json_t *object = gw_job_progress_json(status), *events = json_array();
    for (size_t i = 0; i < status->n_events; i++)
        json_array_append_new(events, gw_event_json(status->events[i]));
    json_object_set_new(object, "events", events);
    add_text(object, "output", status->output);
    return object;
}

static void print_row(const char *label, const char *format, ...) GW_PRINTF(2);

static void print_row(const char *label, const char *format, ...) {
    safe_text value;
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(value.text, sizeof value.text, format, arguments);
    va_end(arguments);
    if (value.text[0])
        printf("%-12s %s\n", label, value.text);
}

static void print_events(const Gw__JobStatus *status) {
    size_t first = status->n_events - GW_MIN(status->n_events, SUMMARY_EVENTS);
    for (size_t i = first; i < status->n_events; i++) {
        const Gw__Event *event = status->events[i];
        char label[32];
        gw_format(label, sizeof label, "event %" PRIu64, event->number);
        print_row(label, "%s", gw_event_cause(event).text);
        if (event->is_over)
            print_row("", "took %s", gw_event_cost(event).text);
    }
}

void gw_job_print_summary(const Gw__JobStatus *status) {
    const Gw__Metrics *m = status->metrics;
    print_row("job", "%s", status->name);
    print_row("state", "%s", state_name(status->state));
    print_row("step", status->steps ? "%" PRIu64 " of %" PRIu64 : "%" PRIu64, status->step,
              status->steps);
    if (status->resumed_step)
        print_row("resumed",
                  status->resumed_step < status->steps
                      ? "after step %" PRIu64
                      : "no need: it was already finished, at step %" PRIu64,
                  status->resumed_step);
    if (status->checkpoint_step)
        print_row("checkpoint", "%s/step-%" PRIu64, status->output, status->checkpoint_step);
    print_row("waiting for", "%s", status->waiting_for);
    if (m)
        print_row("loss", "%.4f", m->loss);
    if (m && m->aux_loss != 0)
        print_row("aux loss", "%.4f", m->aux_loss);
    if (status->validation)
        print_row("val loss", "%.4f", status->validation->loss);
    if (m && m->bytes_raw) {
        print_row("speed", "%.0f tokens/s", m->tokens_per_second);
        print_row("exchange", "a worker sent %s for %s of gradients, %.0f%% of it behind compute",
                  gw_bytes_text((double)m->bytes_sent).text,
                  gw_bytes_text((double)m->bytes_raw).text, 100 * m->hidden_share);
    }
    if (status->workers)
        print_row("nodes", "slots %u, workers %u, servers %u", status->slots, status->workers,
                  status->servers);
    for (size_t i = 0; i < status->n_devices; i++)
        print_row(i ? "" : "devices", "%s%s", status->devices[i],
                  i ? " (mixed: the digest depends on who computed which slot)" : "");
    for (size_t i = 0; i < status->n_slow_workers; i++)
        print_row("slow", "%s", status->slow_workers[i]);
    print_events(status);
    print_row("digest", "%s", status->digest);
    if (status->digest[0])
        print_row("model", "%s/final", status->output);
    for (size_t i = 0; i < status->n_notices; i++)
        print_row("notice", "%s", status->notices[i]);
    print_row("error", "%s", status->fault ? status->fault->message : "");
}
