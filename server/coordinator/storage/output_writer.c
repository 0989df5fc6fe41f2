#include "server/coordinator/storage/output_writer.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/rpc/message.h"
#include "server/coordinator/storage/metrics_file.h"
#include "server/coordinator/storage/output.h"
#include "server/coordinator/storage/undone_metrics.h"

typedef struct job_metrics {
    uint64_t job_id;
    gw_metrics_file file;
    bool has_failed; /* only the first failure is reported */
    struct job_metrics *next;
} job_metrics;

struct gw_output_writer {
    gw_loop *loop;
    gw_artifact_store *artifacts;
    gw_lane *lane;
    gw_output_writer_report report;
    void *context;
    job_metrics *open_files;
    gw_undone_metrics *undone;
    gw_path trash;
    gw_task empty_trash;
};

typedef struct slow_task {
    gw_output_writer *writer;
    gw_output_task kind;
    uint64_t job_id, step, keep;
    gw_path output;
    gw_history history;
    gw_error outcome;
    gw_task task;
} slow_task;

static void empty_trash(void *context) {
    const char *trash = ((gw_output_writer *)context)->trash.text;
    DIR *directory = opendir(trash);
    for (const struct dirent *found; directory && (found = readdir(directory));) {
        gw_path path;
        gw_error unused;
        if (found->d_name[0] != '.' && gw_path_join(&path, trash, found->d_name, &unused) == GW_OK)
            gw_directory_remove(path.text);
    }
    if (directory)
        closedir(directory);
}

gw_status gw_output_writer_discard(gw_output_writer *writer, const char *output, gw_error *error) {
    char name[32];
    gw_path place;
    gw_format(name, sizeof name, "%016" PRIx64, gw_random_id());
    GW_TRY(gw_path_join(&place, writer->trash.text, name, error));
    if (!gw_path_exists(output))
        return GW_OK;
    GW_TRY(gw_directory_create(writer->trash.text, error));
    if (rename(output, place.text) != 0)
        return gw_fail_on_path(error, "remove", output);
    gw_lane_post(writer->lane, &writer->empty_trash);
    return GW_OK;
}

gw_status gw_output_writer_create(gw_loop *loop, gw_artifact_store *artifacts,
                                  const char *jobs_directory, gw_output_writer_report report,
                                  void *context, gw_output_writer **writer, gw_error *error) {
    GW_TRY(GW_NEW(*writer, 1, error));
    **writer = (gw_output_writer){loop, artifacts, .report = report, .context = context};
    (*writer)->empty_trash = (gw_task){empty_trash, *writer};
    GW_TRY(gw_path_join(&(*writer)->trash, jobs_directory, ".deleted", error));
    GW_TRY(gw_lane_create("gw-output", &(*writer)->lane, error));
    gw_lane_post((*writer)->lane, &(*writer)->empty_trash); /* what a crash has left */
    return GW_OK;
}

static void close_metrics(job_metrics **link) {
    job_metrics *closed = *link;
    *link = closed->next;
    gw_metrics_file_close(&closed->file);
    free(closed);
}

void gw_output_writer_stop(gw_output_writer *writer) {
    if (!writer)
        return;
    gw_lane_destroy(writer->lane);
    writer->report = NULL;
}

void gw_output_writer_destroy(gw_output_writer *writer) {
    while (writer && writer->open_files)
        close_metrics(&writer->open_files);
    if (writer)
        gw_undone_metrics_free(&writer->undone);
    free(writer);
}

static void report_back(void *context) {
    slow_task *done = context;
    if (done->writer->report)
        done->writer->report(done->writer->context, done->job_id, done->kind, &done->history,
                             &done->outcome);
    gw_history_free(&done->history);
    free(done);
}

static void move_aside(slow_task *asked) {
    gw_short_text name;
    if (gw_output_move_aside(asked->output.text, &name, &asked->outcome) == GW_OK)
        gw_error_set(&asked->outcome, GW_OK, "the earlier run is kept in %s/, within the output",
                     name.text);
}

static void run_task(void *context) {
    slow_task *asked = context;
    if (asked->kind == GW_OUTPUT_PRUNE)
        gw_output_prune(asked->output.text, asked->step, asked->keep);
    if (asked->kind == GW_OUTPUT_FINALIZE)
        asked->outcome.status =
            gw_output_finalize(asked->output.text, asked->step, &asked->outcome);
    if (asked->kind == GW_OUTPUT_MOVE_ASIDE)
        move_aside(asked);
    if (asked->kind == GW_OUTPUT_SURVEY &&
        gw_output_read_history(asked->output.text, &asked->history, &asked->outcome) == GW_OK)
        asked->outcome.status = GW_OK;
    asked->task.run = report_back;
    gw_loop_post(asked->writer->loop, &asked->task);
}

static gw_status open_metrics(gw_output_writer *writer, const Gw__JobStatus *job, gw_error *error) {
    gw_path real;
    job_metrics *added;
    GW_TRY(GW_NEW(added, 1, error));
    *added = (job_metrics){job->job_id, .next = writer->open_files};
    writer->open_files = added;
    const char *output = realpath(job->output, real.text) ? real.text : job->output;
    return gw_metrics_file_open(&added->file, output, job->step, error);
}

static gw_status begin(gw_output_writer *writer, const Gw__JobStatus *job, gw_error *error) {
    gw_artifact_store_cancel_uploads(writer->artifacts, job->job_id);
    GW_TRY(gw_output_begin(job->output, job->step, error));
    return open_metrics(writer, job, error);
}

/* Does the quick part of a task. Returns whether a slow part, or a report, is left. */
static bool do_at_once(gw_output_writer *writer, gw_output_task kind, const Gw__JobStatus *job,
                       gw_error *outcome) {
    job_metrics **link = &writer->open_files;
    while (*link && (*link)->job_id != job->job_id)
        link = &(*link)->next;
    gw_undone_metrics_prepare(&writer->undone, kind, job, *link ? &(*link)->file : NULL);
    if ((kind == GW_OUTPUT_END || kind == GW_OUTPUT_BEGIN) && *link)
        close_metrics(link);
    if (kind == GW_OUTPUT_END)
        gw_artifact_store_cancel_uploads(writer->artifacts, job->job_id);
    if (kind == GW_OUTPUT_BEGIN)
        outcome->status = begin(writer, job, outcome);
    if (kind == GW_OUTPUT_REOPEN)
        outcome->status = open_metrics(writer, job, outcome);
    if (kind == GW_OUTPUT_RECORD && *link) {
        bool is_validated = job->validation && job->validation->step == job->metrics->step;
        if (gw_metrics_file_add(&(*link)->file, job->metrics, is_validated ? job->validation : NULL,
                                outcome) == GW_OK ||
            (*link)->has_failed)
            return false;
        (*link)->has_failed = true;
    }
    if (kind == GW_OUTPUT_PRUNE) /* a fetch needs its files; the next pruning catches up */
        return !gw_artifact_store_is_serving(writer->artifacts, job->output);
    return outcome->status != GW_OK || kind == GW_OUTPUT_FINALIZE || kind == GW_OUTPUT_MOVE_ASIDE ||
           kind == GW_OUTPUT_SURVEY;
}

gw_status gw_output_writer_do(gw_output_writer *writer, const gw_effect *effect, gw_piece packed,
                              gw_error *error) {
    gw_output_task kind = (gw_output_task)effect->code;
    gw_error outcome = {GW_OK};
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__JobStatus *job =
        gw_unpack(gw_reader_of(&packed), &gw__job_status__descriptor, &arena, NULL, error);
    gw_status status = job ? GW_OK : GW_EXHAUSTED;
    slow_task *asked;
    if (job && do_at_once(writer, kind, job, &outcome) &&
        (status = GW_NEW(asked, 1, error)) == GW_OK) {
        *asked = (slow_task){writer,
                             kind,
                             job->job_id,
                             kind == GW_OUTPUT_PRUNE ? job->checkpoint_step : job->step,
                             effect->number,
                             .outcome = outcome,
                             .task = {run_task, asked}};
        snprintf(asked->output.text, sizeof asked->output.text, "%s", job->output);
        gw_lane_post(writer->lane, &asked->task);
    }
    gw_arena_clear(&arena);
    return status;
}
