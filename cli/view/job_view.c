#include "cli/view/job_view.h"

#include <inttypes.h>
#include <math.h>

#include "cli/view/event_view.h"
#include "cli/view/words.h"
#include "common/base/clock.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define SUMMARY_EVENTS 5

const char *gw_job_state_name(Gw__JobState state) {
    static const char *const names[] = {"unknown",   "queued", "running",  "paused",
                                        "succeeded", "failed", "cancelled"};
    return names[(size_t)state < GW_COUNT(names) ? state : 0];
}

static void add_text(json_t *object, const char *key, const char *text) {
    if (text[0])
        json_object_set_new(object, key, gw_json_text(text));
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

/* Says what limits the job's speed. */
static void add_pace(json_t *object, const Gw__JobStatus *status) {
    const Gw__Metrics *m = status->metrics;
    if (status->local_steps)
        json_object_set_new(object, "local_steps", json_integer((json_int_t)status->local_steps));
    if (m && m->bytes_raw)
        json_object_set_new(object, "times",
                            json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "seconds_per_step",
                                      gw_json_number(m->seconds_per_step), "data_seconds",
                                      gw_json_number(m->data_seconds), "compute_seconds",
                                      gw_json_number(m->compute_seconds), "exchange_seconds",
                                      gw_json_number(m->exchange_seconds), "optimizer_seconds",
                                      gw_json_number(m->optimizer_seconds), "checkpoint_seconds",
                                      gw_json_number(m->checkpoint_seconds), "network_seconds",
                                      gw_json_number(status->network_seconds)));
    if (status->slowest_worker[0])
        json_object_set_new(object, "slowest",
                            json_pack("{s:o, s:o}", "worker", gw_json_text(status->slowest_worker),
                                      "compute_seconds", gw_json_number(status->slowest_seconds)));
    add_text(object, "hint", status->hint);
}

static void add_values(json_t *object, const Gw__JobStatus *status) {
    if (status->n_values == 0)
        return;
    json_t *values = json_object();
    for (size_t i = 0; i < status->n_values; i++)
        json_object_set_new(values, status->values[i]->name,
                            gw_json_number(status->values[i]->value));
    json_object_set_new(object, "values", values);
}

static json_t *moment_json(double time_s) {
    return time_s > 0 ? gw_json_number(time_s) : json_null();
}

json_t *gw_job_progress_json(const Gw__JobStatus *status) {
    json_t *object = json_pack(
        "{s:o, s:s, s:I, s:I, s:n, s:o, s:n, s:i, s:i, s:i, s:o}", "name",
        gw_json_text(status->name), "state", gw_job_state_name(status->state), "step",
        (json_int_t)status->step, "steps", (json_int_t)status->steps, "loss", "val_loss",
        gw_json_number(status->validation ? status->validation->loss : NAN), "tokens_per_second",
        "slots", status->slots, "workers", status->workers, "servers", status->servers, "devices",
        gw_json_texts(status->devices, status->n_devices));
    json_object_update_new(object, json_pack("{s:I, s:I, s:o}", "resumed_step",
                                             (json_int_t)status->resumed_step, "checkpoint_step",
                                             (json_int_t)status->checkpoint_step, "notices",
                                             gw_json_texts(status->notices, status->n_notices)));
    json_object_set_new(object, "slow_workers",
                        gw_json_texts(status->slow_workers, status->n_slow_workers));
    json_object_set_new(object, "slow_links",
                        gw_json_texts(status->slow_links, status->n_slow_links));
    if (status->metrics)
        add_metrics(object, status->metrics);
    add_pace(object, status);
    add_values(object, status);
    if (status->is_stopped)
        json_object_set_new(object, "stopped", json_true());
    add_text(object, "waiting_for", status->waiting_for);
    add_text(object, "error", status->fault ? status->fault->message : "");
    add_text(object, "digest", status->digest);
    return object;
}

json_t *gw_job_listed_json(const Gw__JobStatus *status) {
    json_t *object = gw_job_progress_json(status);
    json_object_del(object, "notices");
    json_object_set_new(object, "submitted_time", moment_json(status->submitted_time));
    json_object_set_new(object, "ended_time", moment_json(status->ended_time));
    add_text(object, "output", status->output);
    return object;
}

json_t *gw_job_json(const Gw__JobStatus *status) {
    json_t *object = gw_job_listed_json(status), *events = json_array();
    json_object_set_new(object, "notices", gw_json_texts(status->notices, status->n_notices));
    for (size_t i = 0; i < status->n_events; i++)
        json_array_append_new(events, gw_event_json(status->events[i]));
    json_object_set_new(object, "events", events);
    return object;
}

gw_short_text gw_job_speed(const Gw__JobStatus *status) {
    gw_short_text out;
    if (status->is_program)
        gw_format(out.text, sizeof out.text, "%.3g steps/s", 1 / status->metrics->seconds_per_step);
    else
        gw_format(out.text, sizeof out.text, "%.0f tokens/s", status->metrics->tokens_per_second);
    return out;
}

gw_job_times_text gw_job_times(const Gw__JobStatus *status) {
    gw_job_times_text out = {""};
    const Gw__Metrics *m = status->metrics;
    if (!m || !m->bytes_raw)
        return out;
    const struct {
        const char *name;
        double seconds;
    } parts[] = {{"compute", m->compute_seconds},
                 {"exchange", m->exchange_seconds},
                 {"optimizer", m->optimizer_seconds},
                 {"data", m->data_seconds},
                 {"checkpoint", m->checkpoint_seconds}};
    double total = 0;
    for (size_t i = 0; i < GW_COUNT(parts); i++)
        total += parts[i].seconds;
    if (!(total > 0))
        return out;
    gw_format(out.text, sizeof out.text, "%s", gw_span_text(total).text);
    for (size_t i = 0; i < GW_COUNT(parts); i++)
        if (i < 2 || parts[i].seconds >= total / 200)
            gw_append(out.text, sizeof out.text, "%s %s %.0f%%", i ? "," : ":", parts[i].name,
                      100 * parts[i].seconds / total);
    return out;
}

static void print_pace(const Gw__JobStatus *status) {
    if (status->state != GW__JOB_STATE__JOB_STATE_RUNNING)
        return;
    gw_print_row(status->local_steps ? "last round" : "last step", "%s", gw_job_times(status).text);
    if (status->slowest_worker[0])
        gw_print_row("slowest", "%s, which computed for %s", status->slowest_worker,
                     gw_span_text(status->slowest_seconds).text);
    if (status->network_seconds > 0)
        gw_print_row("network", "%s of a %s, in which every worker only waits",
                     gw_span_text(status->network_seconds).text,
                     status->local_steps ? "round" : "step");
}

static void print_events(const Gw__JobStatus *status) {
    size_t first = status->n_events - GW_MIN(status->n_events, SUMMARY_EVENTS);
    for (size_t i = first; i < status->n_events; i++) {
        const Gw__Event *event = status->events[i];
        char label[32];
        gw_format(label, sizeof label, "event %" PRIu64, event->number);
        gw_print_row(label, "%s", gw_event_cause(event).text);
        if (event->is_over)
            gw_print_row("", "took %s", gw_event_cost(event).text);
    }
}

void gw_job_print_summary(const Gw__JobStatus *status) {
    const Gw__Metrics *m = status->metrics;
    gw_print_row("job", "%s", status->name);
    gw_print_row("state", "%s%s", gw_job_state_name(status->state),
                 status->is_pausing ? ", and about to pause" : "");
    gw_print_row("step", status->steps ? "%" PRIu64 " of %" PRIu64 : "%" PRIu64, status->step,
                 status->steps);
    if (status->local_steps)
        gw_print_row("local steps", "%" PRIu64 " in a round", status->local_steps);
    if (status->resumed_step)
        gw_print_row("resumed",
                     status->resumed_step < status->steps
                         ? "after step %" PRIu64
                         : "no: the job had already finished, at step %" PRIu64,
                     status->resumed_step);
    if (status->checkpoint_step)
        gw_print_row("checkpoint", "%s/step-%" PRIu64, status->output, status->checkpoint_step);
    if (status->is_stopped)
        gw_print_row("stopped", "by its program, after step %" PRIu64, status->steps);
    gw_print_row("waiting for", "%s", status->waiting_for);
    if (m)
        gw_print_row("loss", "%.4f", m->loss);
    if (m && m->aux_loss != 0)
        gw_print_row("aux loss", "%.4f", m->aux_loss);
    if (status->validation)
        gw_print_row("val loss", "%.4f", status->validation->loss);
    for (size_t i = 0; i < status->n_values; i++)
        gw_print_row(i ? "" : "logged", "%s %.6g, at step %" PRIu64, status->values[i]->name,
                     status->values[i]->value, status->values[i]->step);
    if (m && m->bytes_raw) {
        gw_print_row("speed", "%s", gw_job_speed(status).text);
        gw_print_row("exchange",
                     "a worker sent %s for %s of gradients, %.0f%% of it behind compute",
                     gw_bytes_text((double)m->bytes_sent).text,
                     gw_bytes_text((double)m->bytes_raw).text, 100 * m->hidden_share);
    }
    if (status->workers)
        gw_print_row("nodes", "slots %u, workers %u, servers %u", status->slots, status->workers,
                     status->servers);
    for (size_t i = 0; i < status->n_devices; i++)
        gw_print_row(i ? "" : "devices", "%s%s", status->devices[i],
                     i ? " (mixed: the digest depends on who computed which slot)" : "");
    print_pace(status);
    for (size_t i = 0; i < status->n_slow_workers; i++)
        gw_print_row("slow", "%s", status->slow_workers[i]);
    for (size_t i = 0; i < status->n_slow_links; i++)
        gw_print_row("slow", "%s", status->slow_links[i]);
    gw_print_row("hint", "%s", status->hint);
    print_events(status);
    gw_print_row("digest", "%s", status->digest);
    if (status->digest[0])
        gw_print_row("model", "%s/final", status->output);
    for (size_t i = 0; i < status->n_notices; i++)
        gw_print_row("notice", "%s", status->notices[i]);
    gw_print_row("error", "%s", status->fault ? status->fault->message : "");
}

static void fill_row(gw_row *row, const void *item) {
    const Gw__JobStatus *job = item;
    const Gw__Metrics *m = job->metrics;
    bool is_running = job->state == GW__JOB_STATE__JOB_STATE_RUNNING;
    gw_row_add(row, "%s", job->name);
    gw_row_add(row, "%s", gw_job_state_name(job->state));
    gw_row_add(row, job->steps ? "%" PRIu64 "/%" PRIu64 : "%" PRIu64, job->step, job->steps);
    gw_row_add_number(row, 4, m ? m->loss : NAN);
    gw_row_add_number(row, 0, is_running && m && m->bytes_raw ? m->tokens_per_second : NAN);
    gw_row_add_number(row, 0, is_running ? (double)job->workers : NAN);
    gw_row_add(row, "%s",
               job->submitted_time > 0
                   ? gw_span_text(fmax(gw_wall_time_s() - job->submitted_time, 1)).text
                   : "");
    if (job->waiting_for[0])
        gw_row_add(row, "waiting for %s", job->waiting_for);
    else
        gw_row_add(row, "%s", job->fault ? job->fault->message : "");
}

gw_table gw_job_table(void *const *jobs, size_t count) {
    static const gw_column columns[] = {{"NAME", false}, {"STATE", false},   {"STEP", true},
                                        {"LOSS", true},  {"TOKENS/S", true}, {"WORKERS", true},
                                        {"AGE", true},   {"NOTE", false},    {0}};
    return (gw_table){columns, fill_row, jobs, .count = count};
}
