#include "server/coordinator/storage/undone_metrics.h"

#include "common/base/memory.h"

/* About 15 MiB, and up to 8 KiB for each line that has logged values. Beyond it the earliest lines
 * are left out, which are the first to be run again. */
#define LINE_LIMIT 65536

struct gw_undone_metrics {
    uint64_t job_id, kept_step;
    gw_metrics_line *lines; /* the latest step first; all are later than the file's last line */
    size_t count, capacity;
    gw_undone_metrics *next;
};

static void remove_entry(gw_undone_metrics **link) {
    gw_undone_metrics *removed = *link;
    *link = removed->next;
    while (removed->count > 0)
        gw_values_clear(&removed->lines[--removed->count].values);
    free(removed->lines);
    free(removed);
}

static bool keep_line(void *context, const gw_metrics_line *line) {
    gw_undone_metrics *undone = context;
    gw_error unused;
    if (line->metrics.step <= undone->kept_step || undone->count == LINE_LIMIT ||
        gw_reserve(&undone->lines, &undone->capacity, undone->count + 1, sizeof *line, &unused))
        return false;
    gw_metrics_line *kept = &undone->lines[undone->count++];
    *kept = (gw_metrics_line){line->metrics, line->validation};
    gw_values_merge(&kept->values, line->values.items, line->values.count);
    return true;
}

static void put_back_before(gw_undone_metrics *undone, uint64_t step, gw_metrics_file *file) {
    while (undone->count > 0 && undone->lines[undone->count - 1].metrics.step <= step) {
        gw_metrics_line *line = &undone->lines[--undone->count];
        gw_error unused;
        if (line->metrics.step < step)
            gw_metrics_file_add(file, line, &unused);
        gw_values_clear(&line->values);
    }
}

/* A job that begins with no file open takes back the lines of an earlier run, which are not its
 * own. */
void gw_undone_metrics_prepare(gw_undone_metrics **list, gw_output_task task,
                               const Gw__JobStatus *job, gw_metrics_file *file) {
    gw_undone_metrics **link = list;
    gw_error unused;
    while (*link && (*link)->job_id != job->job_id)
        link = &(*link)->next;
    if (task == GW_OUTPUT_BEGIN && file && (*link || GW_NEW(*link, 1, &unused) == GW_OK)) {
        (*link)->job_id = job->job_id;
        (*link)->kept_step = job->step;
        gw_metrics_file_read_back(job->output, keep_line, *link);
    }
    if (task == GW_OUTPUT_RECORD && file && *link)
        put_back_before(*link, job->metrics->step, file);
    if (task == GW_OUTPUT_END && file && *link)
        put_back_before(*link, job->step + 1, file);
    if (*link && ((*link)->count == 0 || task == GW_OUTPUT_END))
        remove_entry(link);
}

void gw_undone_metrics_free(gw_undone_metrics **list) {
    while (*list)
        remove_entry(list);
}
