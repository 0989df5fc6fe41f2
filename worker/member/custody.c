#include "worker/member/custody.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/numbers.h"

gw_patience gw_job_patience(const gw_settings *settings) {
    gw_patience patience = GW_PATIENCE_INIT;
    patience.still_ms = settings->exchange.timeout_ms;
    patience.least_bytes_per_second = settings->exchange.least_rate;
    return patience;
}

void gw_custody_stop_sharing(gw_custody *custody) {
    gw_transfer_end(custody->shared);
    custody->shared = NULL;
}

static gw_status share(gw_custody *custody, gw_artifact_spec spec, gw_error *error) {
    gw_custody_stop_sharing(custody);
    gw_format(custody->shared_name, sizeof custody->shared_name, "%s", spec.name);
    spec.name = custody->shared_name;
    spec.is_shared = true;
    return gw_transfer_begin(custody->engagement->station->hub, &spec, &custody->shared, error);
}

gw_status gw_custody_pull(gw_custody *custody, gw_artifact_spec spec, gw_error *error) {
    spec.patience = gw_job_patience(custody->settings);
    GW_TRY(share(custody, spec, error));
    return gw_transfer_await(custody->shared, GW_ARTIFACT_WHOLE, custody->duty, NULL, error);
}

gw_status gw_custody_offer(gw_custody *custody, const char *name, const gw_memory_file *files,
                           size_t count, gw_error *error) {
    return share(custody,
                 (gw_artifact_spec){name, .is_source = true, .files = files, .file_count = count},
                 error);
}

static gw_status describe(gw_checkpoint checkpoint, const gw_memory_file *files, size_t count,
                          char **text, gw_error *error) {
    gw_sha256_text digests[GW_CHECKPOINT_FILE_LIMIT];
    for (size_t i = 0; i < count; i++) {
        GW_TRY(gw_sha256_text_of(files[i].content, &digests[i], error));
        checkpoint.files[checkpoint.file_count++] =
            (gw_checkpoint_file){files[i].path, digests[i].text, files[i].content.size};
    }
    *text = gw_checkpoint_format(&checkpoint, error);
    return *text ? GW_OK : GW_EXHAUSTED;
}

gw_status gw_custody_upload(const gw_custody *custody, uint64_t step, const gw_memory_file *files,
                            size_t count, gw_watcher watcher, gw_error *error) {
    GW_ASSERT(count <= GW_CHECKPOINT_FILE_LIMIT);
    gw_checkpoint checkpoint = *custody->identity;
    checkpoint.step = step;
    char *metadata;
    GW_TRY(describe(checkpoint, files, count, &metadata, error));
    gw_memory_file all[GW_CHECKPOINT_FILE_LIMIT + 1];
    memcpy(all, files, count * sizeof *files);
    all[count] = (gw_memory_file){GW_CHECKPOINT_FILE, {(uint8_t *)metadata, strlen(metadata)}};
    gw_short_text name = gw_checkpoint_name(step);
    gw_artifact_spec spec = {name.text,
                             .is_source = true,
                             .files = all,
                             .file_count = count + 1,
                             .is_uploaded = true,
                             .job_id = custody->engagement->assignment->job_id,
                             .patience = gw_job_patience(custody->settings)};
    gw_status status = gw_transfer_run(custody->engagement->station->hub, &spec, GW_ARTIFACT_DONE,
                                       watcher, NULL, error);
    free(metadata);
    return status;
}

void gw_custody_report_unsaved(const gw_custody *custody, uint64_t step, const gw_error *why) {
    gw_engagement_notice(custody->engagement, step, "step-%" PRIu64 " was not saved: %s", step,
                         why->message);
}
