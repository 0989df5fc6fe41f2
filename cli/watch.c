/* `gradwire watch`: a live view of a job on a terminal, and its log's lines anywhere else. */
#include <unistd.h>

#include "cli/client/client.h"
#include "cli/client/log_reader.h"
#include "cli/client/status_list.h"
#include "cli/view/dashboard.h"
#include "cli/view/log_view.h"
#include "cli/view/node_view.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

enum {
    REFRESH_MS = 500, /* nodes must be polled, and a job's stream has every step */
    STALE_MS = 3000,
    LAST_FRAME_ROWS = 30
};

typedef struct watcher {
    gw_channel *channel;
    gw_log_reader log;
    Gw__JobStatus **job;
    gw_status_list nodes;
    gw_dashboard dashboard;
    gw_terminal terminal;
    int64_t heard_ms;
    bool has_left;
} watcher;

/* The last column stays empty, since terminals differ in when they wrap. */
static gw_frame new_frame(FILE *out, gw_extent extent) {
    return (gw_frame){out,
                      {GW_MAX(extent.columns - 1, 0), extent.rows},
                      gw_terminal_has_unicode(),
                      .has_colour = gw_terminal_has_colour()};
}

static void draw_dashboard(watcher *self, gw_frame *frame) {
    gw_dashboard *dashboard = &self->dashboard;
    dashboard->job = *self->job;
    dashboard->nodes = gw_node_table(self->nodes.items, self->nodes.count, false);
    dashboard->is_stale = self->channel->is_down || gw_now_ms() - self->heard_ms > STALE_MS;
    gw_dashboard_draw(dashboard, frame);
}

static gw_status draw(watcher *self, gw_error *error) {
    gw_extent extent = gw_terminal_size(STDOUT_FILENO);
    char *text = NULL;
    size_t bytes;
    gw_frame frame = new_frame(open_memstream(&text, &bytes), extent);
    if (!frame.out)
        return gw_fail(error, GW_EXHAUSTED, "there is no memory to draw the job");
    bool has_footer = extent.rows >= 10;
    frame.extent.rows -= has_footer;
    draw_dashboard(self, &frame);
    while (frame.row < frame.extent.rows)
        gw_frame_end_line(&frame);
    frame.row = frame.extent.rows;
    frame.extent.rows += has_footer;
    gw_frame_put(&frame, GW_INK_FAINT, "q leaves; the job goes on");
    if (fclose(frame.out) == 0 && text)
        gw_terminal_show(&self->terminal, text, extent);
    else
        free(text);
    return GW_OK;
}

static gw_status serve_user(watcher *self, int64_t wait_ms, gw_error *error) {
    GW_TRY(draw(self, error));
    self->has_left |= !gw_terminal_wait(&self->terminal, wait_ms);
    return self->has_left ? gw_fail(error, GW_FAILED, "the user has left") : GW_OK;
}

static gw_status serve_user_meanwhile(void *context, gw_error *error) {
    return serve_user(context, 0, error);
}

/* The status comes first, so that the log of a job that has ended is whole. */
static gw_status refresh(watcher *self, gw_error *error) {
    GW_TRY(gw_client_get(self->channel, self->log.job, self->job, error));
    self->heard_ms = gw_now_ms();
    GW_TRY(gw_log_reader_catch_up(&self->log, self->channel, error));
    gw_dashboard_take_status(&self->dashboard, *self->job);
    GW_TRY(gw_list_nodes(self->channel, self->log.job, &self->nodes, error));
    self->heard_ms = gw_now_ms();
    return GW_OK;
}

static gw_status stay_current(watcher *self, gw_error *error) {
    for (;;) {
        GW_TRY(refresh(self, error));
        if (gw_job_state_is_final((*self->job)->state))
            return GW_OK;
        for (int64_t left_ms; (left_ms = self->heard_ms + REFRESH_MS - gw_now_ms()) > 0;)
            GW_TRY(serve_user(self, left_ms, error));
    }
}

/* The view of a job that has ended stays among the terminal's ordinary lines. */
static gw_status show_live(watcher *self, gw_error *error) {
    GW_TRY(gw_terminal_take(&self->terminal, error));
    self->heard_ms = gw_now_ms();
    self->channel->check = (gw_call_check){serve_user_meanwhile, self};
    self->channel->is_quiet = true;
    gw_status status = stay_current(self, error);
    self->channel->check = (gw_call_check){0};
    gw_terminal_give_back(&self->terminal);
    if (self->has_left)
        return GW_OK;
    GW_TRY(status);
    gw_frame frame = new_frame(stdout, gw_terminal_size(STDOUT_FILENO));
    frame.extent.rows = GW_CLAMP(frame.extent.rows - 3, 5, LAST_FRAME_ROWS);
    draw_dashboard(self, &frame);
    fflush(stdout);
    return gw_client_check_result(*self->job, error);
}

static gw_status watch_live(gw_channel *channel, const char *name, Gw__JobStatus **job,
                            gw_error *error) {
    watcher *self;
    GW_TRY(gw_client_get(channel, name, job, error));
    GW_TRY(GW_NEW(self, 1, error));
    self->channel = channel;
    self->job = job;
    self->log = (gw_log_reader){name, gw_dashboard_take_line, .context = &self->dashboard};
    gw_status status = show_live(self, error);
    gw_status_list_clear(&self->nodes);
    free(self);
    return status;
}

static gw_status watch_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                           Gw__JobStatus **job, gw_error *error) {
    if (!invocation->json && gw_terminal_size(STDOUT_FILENO).columns)
        return watch_live(channel, name, job, error);
    gw_log_reader log = {name,
                         .take = invocation->json ? gw_log_line_print_json : gw_log_line_print};
    GW_TRY(gw_log_reader_follow(&log, channel, job, error));
    GW_TRY(gw_client_get(channel, name, job, error));
    return gw_client_conclude(invocation, *job, error);
}

const gw_command gw_watch_command = {"watch",
                                     "Show a job live: its progress, loss curve, nodes and events",
                                     GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = watch_job};
