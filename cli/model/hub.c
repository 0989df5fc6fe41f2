#include "cli/model/hub.h"

#include <string.h>

#include "cli/model/python.h"
#include "common/base/log.h"
#include "worker/huggingface/model_config.h"

static bool is_hub_name(const char *text) {
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t owner = strspn(text, letters);
    if (owner == 0 || text[0] == '.' || text[owner] != '/')
        return false;
    const char *name = text + owner + 1;
    return name[0] && !name[strspn(name, letters)];
}

static gw_status download(gw_python *python, const char *name, bool with_weights,
                          gw_path *directory, gw_error *error) {
    json_t *result;
    gw_status status = gw_python_call(
        python, json_pack("[s, s, b]", "download", name, with_weights), &result, error);
    if (status == GW_OK)
        status = gw_path_absolute(directory, ".",
                                  json_is_string(result) ? json_string_value(result) : "", error);
    json_decref(result);
    return status;
}

/* The config comes first, so that nobody waits for gigabytes that are then refused. */
static gw_status fetch(gw_python *python, const char *name, gw_path *directory, gw_error *error) {
    if (!gw_python_is_available())
        return gw_fail(error, GW_INVALID,
                       "there is no directory %s. To take it as a model's name on the Hugging Face "
                       "hub, use the gradwire command of the Python package",
                       directory->text);
    gw_log(GW_LOG_INFO, "there is no directory %s, so it is taken from the Hugging Face hub", name);
    GW_TRY(download(python, name, false, directory, error));
    gw_model_config config;
    gw_status status = gw_model_config_read(directory->text, &config, error);
    gw_model_config_free(&config);
    return status == GW_OK ? download(python, name, true, directory, error) : status;
}

gw_status gw_hub_resolve(gw_settings *settings, gw_error *error) {
    const char *name = settings->model.from_as_written;
    gw_path owner;
    gw_path_parent(&owner, settings->model.from.text);
    if (!is_hub_name(name) || gw_path_exists(owner.text))
        return GW_OK;
    gw_python python = {0};
    gw_status status = fetch(&python, name, &settings->model.from, error);
    gw_python_stop(&python);
    return status == GW_OK ? GW_OK : gw_settings_prefix_origin(settings, "model.from", error);
}
