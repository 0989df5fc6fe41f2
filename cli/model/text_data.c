#include "cli/model/text_data.h"

#include <stdlib.h>

#include "cli/model/python.h"
#include "common/base/numbers.h"
#include "worker/data/shards.h"
#include "worker/data/token_format.h"

static bool is_text(const char *path) {
    gw_mapped_file file;
    gw_token_layout layout;
    gw_error ignored; /* whoever opens the data words its faults */
    if (gw_file_map(&file, path, &ignored) != GW_OK)
        return false;
    gw_token_file_head head = {path, file.bytes, GW_MIN(file.size, GW_TOKEN_HEAD_BYTES), file.size};
    gw_status status = gw_token_layout_find(&head, GW_TOKENS_DETECT, UINT32_MAX, &layout, &ignored);
    gw_file_unmap(&file);
    return status == GW_OK && layout.format == GW_TOKENS_TEXT;
}

/* NULL unless every file is text. */
static json_t *list_texts(const char *data) {
    gw_file_set files = {0};
    gw_error ignored;
    json_t *paths = gw_shards_find(data, NULL, &files, &ignored) == GW_OK ? json_array() : NULL;
    for (size_t i = 0; paths && i < files.count; i++) {
        gw_path path;
        if (gw_path_join(&path, files.directory.text, files.names[i], &ignored) ||
            !is_text(path.text) || json_array_append_new(paths, json_string(path.text))) {
            json_decref(paths);
            paths = NULL;
        }
    }
    gw_file_set_free(&files);
    return paths;
}

static gw_status create_scratch(gw_path *scratch, gw_error *error) {
    const char *parent = getenv("TMPDIR");
    gw_path path;
    GW_TRY(gw_path_absolute(&path, parent && *parent ? parent : "/tmp", "gradwire-XXXXXX", error));
    if (!mkdtemp(path.text))
        return gw_fail_on_path(error, "create the directory", path.text);
    *scratch = path;
    return GW_OK;
}

static gw_status tokenize(gw_settings *settings, json_t *paths, gw_path *scratch, gw_error *error) {
    gw_path *output = &settings->data.path;
    GW_TRY(create_scratch(scratch, error));
    GW_TRY(gw_path_join(output, scratch->text, "tokenized.npy", error));
    gw_python python = {0};
    json_t *count;
    gw_status status = gw_python_call(
        &python,
        json_pack("[s, s, O, s]", "tokenize", settings->model.from.text, paths, output->text),
        &count, error);
    json_decref(count);
    gw_python_stop(&python);
    return status;
}

gw_status gw_text_data_tokenize(gw_settings *settings, gw_path *scratch, gw_error *error) {
    json_t *paths = gw_python_is_available() ? list_texts(settings->data.path.text) : NULL;
    gw_status status = paths ? tokenize(settings, paths, scratch, error) : GW_OK;
    json_decref(paths);
    return status == GW_OK ? GW_OK : gw_settings_prefix_origin(settings, "data.path", error);
}
