#include "server/coordinator/storage/clerk.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/rpc/message.h"
#include "server/coordinator/storage/journal.h"
#include "server/coordinator/storage/output.h"

typedef struct open_journal {
    uint64_t job_id;
    gw_journal journal;
    bool has_failed; /* which is said once */
    struct open_journal *next;
} open_journal;

struct gw_clerk {
    gw_loop *loop;
    gw_depot *depot;
    gw_lane *lane;
    gw_clerk_report report;
    void *context;
    open_journal *journals;
    gw_path trash;
    gw_task empty_trash;
};

typedef struct errand {
    gw_clerk *clerk;
    gw_output_task kind;
    uint64_t job_id, step, keep;
    gw_path output;
    gw_history history;
    gw_error outcome;
    gw_task task;
} errand;

static void empty_trash(void *context) {
    const char *trash = ((gw_clerk *)context)->trash.text;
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

gw_status gw_clerk_discard(gw_clerk *clerk, const char *output, gw_error *error) {
    char name[32];
    gw_path place;
    gw_format(name, sizeof name, "%016" PRIx64, gw_random_id());
    GW_TRY(gw_path_join(&place, clerk->trash.text, name, error));
    if (!gw_path_exists(output))
        return GW_OK;
    GW_TRY(gw_directory_create(clerk->trash.text, error));
    if (rename(output, place.text) != 0)
        return gw_fail_on_path(error, "remove", output);
    gw_lane_post(clerk->lane, &clerk->empty_trash);
    return GW_OK;
}

gw_status gw_clerk_create(gw_loop *loop, gw_depot *depot, const char *jobs_directory,
                          gw_clerk_report report, void *context, gw_clerk **clerk,
                          gw_error *error) {
    GW_TRY(GW_NEW(*clerk, 1, error));
    **clerk = (gw_clerk){loop, depot, .report = report, .context = context};
    (*clerk)->empty_trash = (gw_task){empty_trash, *clerk};
    GW_TRY(gw_path_join(&(*clerk)->trash, jobs_directory, ".deleted", error));
    GW_TRY(gw_lane_create("gw-output", &(*clerk)->lane, error));
    gw_lane_post((*clerk)->lane, &(*clerk)->empty_trash); /* what a crash has left */
    return GW_OK;
}

static void close_journal(open_journal **link) {
    open_journal *closed = *link;
    *link = closed->next;
    gw_journal_close(&closed->journal);
    free(closed);
}

void gw_clerk_stop(gw_clerk *clerk) {
    if (!clerk)
        return;
    gw_lane_destroy(clerk->lane);
    clerk->report = NULL;
}

void gw_clerk_destroy(gw_clerk *clerk) {
    while (clerk && clerk->journals)
        close_journal(&clerk->journals);
    free(clerk);
}

static void report_back(void *context) {
    errand *done = context;
    if (done->clerk->report)
        done->clerk->report(done->clerk->context, done->job_id, done->kind, &done->history,
                            &done->outcome);
    gw_history_free(&done->history);
    free(done);
}

static void move_aside(errand *asked) {
    gw_short_text name;
    if (gw_output_move_aside(asked->output.text, &name, &asked->outcome) == GW_OK)
        gw_error_set(&asked->outcome, GW_OK, "the earlier run is kept in %s/, within the output",
                     name.text);
}

static void run_errand(void *context) {
    errand *asked = context;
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
    gw_loop_post(asked->clerk->loop, &asked->task);
}

static gw_status open_journal_of(gw_clerk *clerk, const Gw__JobStatus *job, gw_error *error) {
    gw_path real;
    open_journal *added;
    GW_TRY(GW_NEW(added, 1, error));
    *added = (open_journal){job->job_id, .next = clerk->journals};
    clerk->journals = added;
    const char *output = realpath(job->output, real.text) ? real.text : job->output;
    return gw_journal_open(&added->journal, output, job->step, error);
}

static gw_status begin(gw_clerk *clerk, const Gw__JobStatus *job, gw_error *error) {
    gw_depot_cancel_uploads(clerk->depot, job->job_id);
    GW_TRY(gw_output_begin(job->output, job->step, error));
    return open_journal_of(clerk, job, error);
}

/* Returns whether there is anything left to do or to tell. */
static bool do_at_once(gw_clerk *clerk, gw_output_task kind, const Gw__JobStatus *job,
                       gw_error *outcome) {
    open_journal **link = &clerk->journals;
    while (*link && (*link)->job_id != job->job_id)
        link = &(*link)->next;
    if ((kind == GW_OUTPUT_END || kind == GW_OUTPUT_BEGIN) && *link)
        close_journal(link);
    if (kind == GW_OUTPUT_END)
        gw_depot_cancel_uploads(clerk->depot, job->job_id);
    if (kind == GW_OUTPUT_BEGIN)
        outcome->status = begin(clerk, job, outcome);
    if (kind == GW_OUTPUT_REOPEN)
        outcome->status = open_journal_of(clerk, job, outcome);
    if (kind == GW_OUTPUT_RECORD && *link) {
        bool is_validated = job->validation && job->validation->step == job->metrics->step;
        if (gw_journal_add(&(*link)->journal, job->metrics, is_validated ? job->validation : NULL,
                           outcome) == GW_OK ||
            (*link)->has_failed)
            return false;
        (*link)->has_failed = true;
    }
    if (kind == GW_OUTPUT_PRUNE) /* a fetch must not lose its files; the next one catches up */
        return !gw_depot_is_serving(clerk->depot, job->output);
    return outcome->status != GW_OK || kind == GW_OUTPUT_FINALIZE || kind == GW_OUTPUT_MOVE_ASIDE ||
           kind == GW_OUTPUT_SURVEY;
}

gw_status gw_clerk_do(gw_clerk *clerk, const gw_effect *effect, gw_piece packed, gw_error *error) {
    gw_output_task kind = (gw_output_task)effect->code;
    gw_error outcome = {GW_OK};
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__JobStatus *job =
        gw_unpack(gw_reader_of(&packed), &gw__job_status__descriptor, &arena, NULL, error);
    gw_status status = job ? GW_OK : GW_EXHAUSTED;
    errand *asked;
    if (job && do_at_once(clerk, kind, job, &outcome) &&
        (status = GW_NEW(asked, 1, error)) == GW_OK) {
        *asked = (errand){clerk,
                          kind,
                          job->job_id,
                          kind == GW_OUTPUT_PRUNE ? job->checkpoint_step : job->step,
                          effect->number,
                          .outcome = outcome,
                          .task = {run_errand, asked}};
        snprintf(asked->output.text, sizeof asked->output.text, "%s", job->output);
        gw_lane_post(clerk->lane, &asked->task);
    }
    gw_arena_clear(&arena);
    return status;
}
