#include "cli/view/dashboard.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli/view/job_view.h"
#include "cli/view/node_view.h"
#include "cli/view/words.h"
#include "common/base/clock.h"
#include "common/base/numbers.h"
#include "common/wire/values.h"

enum {
    LEAST_CURVE_ROWS = 5, /* with its title */
    MOST_CURVE_ROWS = 32,
    LABEL_COLUMNS = 8
};

void gw_dashboard_take_line(void *context, const Gw__LogLine *line) {
    gw_dashboard *dashboard = context;
    if (line->step) {
        gw_curve_add(&dashboard->curve, line->step, line->loss);
        return;
    }
    gw_recent_line *kept = &dashboard->recent[dashboard->recent_count++ % GW_RECENT_LINE_LIMIT];
    *kept = (gw_recent_line){line->time, .level = line->level};
    gw_format(kept->text, sizeof kept->text, "%s", line->text);
}

void gw_dashboard_take_status(gw_dashboard *dashboard, const Gw__JobStatus *job) {
    gw_curve *curve = &dashboard->curve;
    const Gw__Metrics *m = job->metrics;
    uint64_t last_step = curve->count ? curve->points[curve->count - 1].last_step : 0;
    if (m && m->step > last_step && m->step <= job->step)
        gw_curve_add(curve, m->step, m->loss);
}

static gw_ink state_ink(Gw__JobState state) {
    if (state == GW__JOB_STATE__JOB_STATE_RUNNING || state == GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        return GW_INK_GOOD;
    return state == GW__JOB_STATE__JOB_STATE_FAILED ? GW_INK_BAD : GW_INK_WARNING;
}

/* A figure is shown whole or not at all, since half a number misleads. */
static void put_figure(gw_frame *frame, const char *label, const char *format, ...) GW_PRINTF(3);

static void put_figure(gw_frame *frame, const char *label, const char *format, ...) {
    char value[64];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(value, sizeof value, format, arguments);
    va_end(arguments);
    const char *gap = frame->column ? "   " : "";
    if ((int)(strlen(gap) + strlen(label) + 1 + strlen(value)) > gw_frame_room(frame))
        return;
    gw_frame_put(frame, GW_INK_FAINT, "%s%s ", gap, label);
    gw_frame_put(frame, GW_INK_STRONG, "%s", value);
}

static void draw_title(const Gw__JobStatus *job, gw_frame *frame) {
    const Gw__Metrics *m = job->metrics;
    gw_frame_put(frame, GW_INK_STRONG, "%s  ", job->name);
    gw_frame_put(frame, state_ink(job->state), "%s", gw_job_state_name(job->state));
    if (job->state == GW__JOB_STATE__JOB_STATE_RUNNING && m && m->seconds_per_step > 0 &&
        job->steps > job->step && !job->waiting_for[0])
        put_figure(
            frame, "ETA", "%s",
            gw_span_text(fmax((double)(job->steps - job->step) * m->seconds_per_step, 1)).text);
    if (job->submitted_time > 0 && job->ended_time > 0)
        put_figure(frame, "after", "%s", gw_span_text(job->ended_time - job->submitted_time).text);
    else if (job->submitted_time > 0)
        put_figure(frame, "submitted", "%s ago",
                   gw_span_text(fmax(gw_wall_time_s() - job->submitted_time, 1)).text);
    if (job->checkpoint_step)
        put_figure(frame, "saved", "step %" PRIu64, job->checkpoint_step);
    gw_frame_end_line(frame);
}

static void draw_progress(const Gw__JobStatus *job, gw_frame *frame) {
    double share = job->steps ? fmin((double)job->step / (double)job->steps, 1) : 0;
    char text[80];
    gw_format(text, sizeof text, "step %" PRIu64, job->step);
    if (job->steps)
        gw_append(text, sizeof text, "/%" PRIu64 " %3d%%", job->steps, (int)(100 * share));
    int length = gw_frame_room(frame) - (int)strlen(text) - 1, done = (int)(share * length);
    if (job->steps && length >= 5) {
        gw_frame_repeat(frame, state_ink(job->state), "█", '#', done);
        gw_frame_repeat(frame, GW_INK_FAINT, "░", '.', length - done);
        gw_frame_put(frame, GW_INK_PLAIN, " ");
    }
    gw_frame_put(frame, GW_INK_PLAIN, "%s", text);
    gw_frame_end_line(frame);
}

static void draw_figures(const Gw__JobStatus *job, gw_frame *frame) {
    const Gw__Metrics *m = job->metrics;
    if (!m)
        return;
    put_figure(frame, "loss", "%.4f", m->loss);
    if (job->validation)
        put_figure(frame, "val", "%.4f", job->validation->loss);
    if (m->bytes_raw && job->is_program)
        put_figure(frame, "steps/s", "%.3g", 1 / m->seconds_per_step);
    else if (m->bytes_raw)
        put_figure(frame, "tokens/s", "%.0f", m->tokens_per_second);
    if (!job->is_program) {
        put_figure(frame, "norm", "%.2f", m->gradient_norm);
        put_figure(frame, "lr", "%.2e", m->learning_rate);
        put_figure(frame, "epoch", "%.2f", m->epoch);
    }
    gw_frame_end_line(frame);
}

static void draw_values(const Gw__JobStatus *job, gw_frame *frame) {
    enum {
        LINE_LIMIT = 3,
        NUMBER_COLUMNS = 14 /* with the gaps around the name */
    };
    int lines = 1;
    for (size_t i = 0; i < job->n_values; i++) {
        char name[GW_VALUE_NAME_BYTES];
        gw_format(name, sizeof name, "%s", job->values[i]->name);
        if (frame->column && (int)strlen(name) + NUMBER_COLUMNS > gw_frame_room(frame)) {
            if (lines++ == LINE_LIMIT)
                break;
            gw_frame_end_line(frame);
        }
        put_figure(frame, name, "%.4g", job->values[i]->value);
    }
    if (job->n_values > 0)
        gw_frame_end_line(frame);
}

static void draw_remark(gw_frame *frame, gw_ink ink, const char *label, const char *text) {
    if (!text[0])
        return;
    gw_frame_put(frame, ink == GW_INK_PLAIN ? GW_INK_FAINT : ink, "%-*s", LABEL_COLUMNS, label);
    gw_frame_wrap(frame, ink, text, GW_CLAMP(frame->extent.rows / 10, 1, 3));
}

static void draw_remarks(const gw_dashboard *dashboard, gw_frame *frame) {
    const Gw__JobStatus *job = dashboard->job;
    if (dashboard->is_stale)
        draw_remark(frame, GW_INK_BAD, "stale", "the coordinator does not answer; still trying");
    if (job->fault && job->state == GW__JOB_STATE__JOB_STATE_FAILED)
        draw_remark(frame, GW_INK_BAD, "error", job->fault->message);
    if (job->state == GW__JOB_STATE__JOB_STATE_PAUSED)
        draw_remark(frame, GW_INK_WARNING, "paused", "`gradwire resume` puts it back in the queue");
    if (job->waiting_for[0]) {
        gw_frame_put(frame, GW_INK_WARNING, "waiting for ");
        gw_frame_wrap(frame, GW_INK_WARNING, job->waiting_for, 3);
    }
    if (job->state == GW__JOB_STATE__JOB_STATE_RUNNING)
        draw_remark(frame, GW_INK_PLAIN, job->local_steps ? "a round" : "a step",
                    gw_job_times(job).text);
    draw_remark(frame, GW_INK_WARNING, "hint", job->hint);
    draw_remark(frame, GW_INK_WARNING, "slow", job->n_slow_workers ? job->slow_workers[0] : "");
    draw_remark(frame, GW_INK_WARNING, "slow", job->n_slow_links ? job->slow_links[0] : "");
    draw_remark(frame, GW_INK_PLAIN, "digest", job->digest);
}

static void draw_rule(gw_frame *frame, const char *title) {
    gw_frame_repeat(frame, GW_INK_FAINT, "─", '-', 2);
    gw_frame_put(frame, GW_INK_STRONG, " %s ", title);
    gw_frame_repeat(frame, GW_INK_FAINT, "─", '-', gw_frame_room(frame));
    gw_frame_end_line(frame);
}

static bool stands_out(const Gw__NodeStatus *node) {
    return node->is_slow || node->has_slow_link ||
           node->state != GW__NODE_STATE__NODE_STATE_WORKING || gw_node_is_silent(node);
}

/* If there is no room for all nodes, the unusual ones come first. */
static void draw_nodes(gw_table *nodes, gw_frame *frame, int rows) {
    size_t room = (size_t)rows - 2, unusual = 0;
    char title[64] = "Nodes";
    if (room < nodes->count)
        gw_append(title, sizeof title, ", %zu of %zu", room, nodes->count);
    for (size_t i = 0; i < nodes->count; i++)
        unusual += stands_out(nodes->items[i]);
    size_t usual_room = room - GW_MIN(unusual, room);
    draw_rule(frame, title);
    gw_table_measure(nodes);
    gw_frame_put(frame, GW_INK_FAINT, "%s", gw_table_format(nodes, NULL).text);
    gw_frame_end_line(frame);
    for (size_t i = 0; i < nodes->count && room > 0; i++) {
        bool is_unusual = stands_out(nodes->items[i]);
        if (!is_unusual && usual_room == 0)
            continue;
        usual_room -= !is_unusual;
        room--;
        gw_frame_put(frame, is_unusual ? GW_INK_WARNING : GW_INK_PLAIN, "%s",
                     gw_table_format(nodes, nodes->items[i]).text);
        gw_frame_end_line(frame);
    }
}

static void draw_recent_lines(const gw_dashboard *dashboard, gw_frame *frame, int rows) {
    draw_rule(frame, "Events");
    for (size_t i = dashboard->recent_count - (size_t)(rows - 1); i < dashboard->recent_count;
         i++) {
        const gw_recent_line *kept = &dashboard->recent[i % GW_RECENT_LINE_LIMIT];
        gw_frame_put(frame, GW_INK_FAINT, "%s ", gw_moment_text(kept->time, false).text);
        gw_frame_put(frame,
                     kept->level == GW__LOG_LEVEL__LOG_LEVEL_INFO   ? GW_INK_PLAIN
                     : kept->level == GW__LOG_LEVEL__LOG_LEVEL_WARN ? GW_INK_WARNING
                                                                    : GW_INK_BAD,
                     "%s", kept->text);
        gw_frame_end_line(frame);
    }
}

/* Returns the rows for a part of the screen, or 0 if too few are left to be of use. */
static int allot(size_t items, int overhead, int most) {
    return items > 0 && most > overhead ? (int)GW_MIN(items + (size_t)overhead, (size_t)most) : 0;
}

void gw_dashboard_draw(gw_dashboard *dashboard, gw_frame *frame) {
    draw_title(dashboard->job, frame);
    draw_progress(dashboard->job, frame);
    draw_figures(dashboard->job, frame);
    draw_values(dashboard->job, frame);
    draw_remarks(dashboard, frame);

    int left = frame->extent.rows - frame->row;
    int curve = dashboard->curve.count && left >= LEAST_CURVE_ROWS ? LEAST_CURVE_ROWS : 0;
    curve = curve ? GW_CLAMP(left * 2 / 5, curve, MOST_CURVE_ROWS) : 0;
    size_t recent_count = GW_MIN(dashboard->recent_count, GW_RECENT_LINE_LIMIT);
    int nodes = allot(dashboard->nodes.count, 2, left - curve - allot(recent_count, 1, left / 5));
    int log_rows =
        allot(recent_count, 1, GW_MIN(left - curve - nodes, curve ? GW_MAX(left / 4, 2) : left));
    if (curve) {
        draw_rule(frame, "Loss");
        gw_curve_draw(&dashboard->curve, frame,
                      GW_MIN(left - nodes - log_rows, MOST_CURVE_ROWS) - 1);
    }
    if (nodes)
        draw_nodes(&dashboard->nodes, frame, nodes);
    if (log_rows)
        draw_recent_lines(dashboard, frame, log_rows);
}
