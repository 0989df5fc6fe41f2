#include "cli/process/run_output.h"

#include <string.h>
#include <unistd.h>

#include "common/base/numbers.h"
#include "common/base/privacy.h"
#include "common/base/text.h"
#include "server/coordinator/storage/metrics_file.h"

gw_status gw_run_output_prepare(gw_local_options *options, const char *output, gw_error *error) {
    GW_TRY(gw_path_join(&options->log, output, "cluster.log", error));
    GW_TRY(gw_path_join(&options->state, output, ".gradwire-cluster", error));
    gw_directory_remove(options->state.text); /* what a killed run left */
    return GW_OK;
}

gw_status gw_run_output_take_jobs(const gw_local_options *options, const char *output,
                                  gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&path, output, "jobs", error));
    GW_TRY(gw_directory_create_private(path.text, error));
    GW_TRY(gw_directory_create_private(options->state.text, error));
    GW_TRY(gw_path_join(&path, options->state.text, "jobs", error));
    return symlink("../jobs", path.text) == 0 ? GW_OK : gw_fail_on_path(error, "create", path.text);
}

gw_path gw_run_output_of_job(const char *output, const char *job) {
    gw_path path;
    gw_format(path.text, sizeof path.text, "%s/jobs/%s", output, job);
    return path;
}

/* Anything but a link is the user's own, and stays. */
void gw_run_output_show_job(const char *output, const char *job) {
    static const char *const names[] = {"final", GW_METRICS_FILE, GW_EVENTS_DIRECTORY};
    for (size_t i = 0; i < GW_COUNT(names); i++) {
        gw_path link, target, real, present = {""};
        gw_error unused;
        gw_format(target.text, sizeof target.text, "jobs/%s/%s", job, names[i]);
        if (gw_path_join(&link, output, names[i], &unused) ||
            gw_path_join(&real, output, target.text, &unused))
            return;
        bool is_ours = readlink(link.text, present.text, sizeof present.text - 1) > 0 &&
                       strncmp(present.text, "jobs/", strlen("jobs/")) == 0;
        bool exists = gw_path_exists(real.text);
        if (is_ours && (!exists || strcmp(present.text, target.text) != 0))
            unlink(link.text);
        if (exists && symlink(target.text, link.text) != 0)
            continue;
    }
}
