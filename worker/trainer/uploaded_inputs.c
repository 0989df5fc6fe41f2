/* Brings a job's uploaded inputs into the worker's cache, through the other workers, and keeps its
 * other paths within the worker's roots. */
#include <string.h>

#include "common/base/log.h"
#include "worker/trainer/trainer_state.h"

static gw_status pull(gw_trainer *trainer, const Gw__Input *input, gw_transfer **transfer,
                      gw_error *error) {
    const gw_worker_resources *resources = trainer->resources;
    gw_artifact_spec spec = {input->id,
                             input->id,
                             .cache = &resources->cache,
                             .most_bytes = input->bytes,
                             .is_shared = true,
                             .is_at_coordinator = true,
                             .timeouts = gw_job_transfer_timeouts(trainer->settings)};
    gw_artifact_status status;
    GW_TRY(gw_transfer_begin(trainer->assignment->node->hub, &spec, transfer, error));
    GW_TRY(gw_transfer_await(*transfer, GW_ARTIFACT_WHOLE,
                             gw_assignment_watcher(trainer->assignment), &status, error));
    gw_log(GW_LOG_INFO, "job=%s %s is in the cache: %s, of which %s had to be fetched",
           trainer->settings->name, input->key, gw_bytes_text((double)status.bytes).text,
           gw_bytes_text((double)status.bytes_fetched).text);
    return GW_OK;
}

static gw_status confine(gw_trainer *trainer, const char *key, gw_path *path,
                         const gw_roots **bounds, gw_error *error) {
    const gw_roots *roots = trainer->resources->roots;
    bool is_free = !path->text[0] || gw_roots_have_path(roots, path->text);
    for (size_t i = 0; i < trainer->assignment->message->n_inputs; i++)
        is_free |= strcmp(trainer->assignment->message->inputs[i]->key, key) == 0;
    if (is_free)
        return GW_OK;
    gw_path real;
    if (gw_roots_resolve(roots, path->text, &real, error) != GW_OK)
        return gw_settings_prefix_origin(trainer->settings, key, error);
    *path = real;
    *bounds = roots;
    return GW_OK;
}

gw_status gw_trainer_confine_paths(gw_trainer *trainer, gw_error *error) {
    gw_settings *settings = trainer->settings;
    gw_inputs *inputs = &trainer->inputs;
    GW_TRY(confine(trainer, "model.from", &settings->model.from, &inputs->model_roots, error));
    GW_TRY(confine(trainer, "data.path", &settings->data.path, &inputs->training_roots, error));
    return confine(trainer, "data.validation", &settings->data.validation.path,
                   &inputs->validation_roots, error);
}

/* They stay open to the job's end, which keeps them in the cache and offers them to others. */
gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error) {
    const Gw__Assignment *assignment = trainer->assignment->message;
    for (size_t i = 0; i < assignment->n_inputs; i++) {
        const Gw__Input *input = assignment->inputs[i];
        gw_path path;
        GW_TRY(gw_input_check(input, error));
        bool is_repeated = false;
        for (size_t earlier = 0; earlier < i; earlier++)
            is_repeated |= strcmp(assignment->inputs[earlier]->id, input->id) == 0;
        if (!is_repeated && pull(trainer, input, &trainer->uploaded_inputs[i], error) != GW_OK)
            return gw_fail_within(error, "%s", input->key);
        GW_TRY(gw_cache_path(&trainer->resources->cache, input->id, &path, error));
        GW_TRY(gw_path_join(&path, path.text, input->file, error));
        GW_TRY(gw_settings_set(trainer->settings, input->key, path.text, "the job", "/", error));
    }
    return GW_OK;
}
