#include "worker/huggingface/weight_files.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "worker/huggingface/json_file.h"

#define INDEX_FILE GW_WEIGHTS_FILE ".index.json"
#define INDEX_LIMIT_BYTES (16 * GW_MIB)
#define SHARD_LIMIT 4096
#define HEADERS_LIMIT_BYTES (32 * GW_MIB) /* of all shards together */

typedef struct gw_weight_shard {
    const char *name;
    gw_mapped_file file;
    gw_safetensors contents;
} weight_shard;

static bool is_plain_name(const char *name) {
    return name && name[0] && !strchr(name, '/') && strcmp(name, ".") != 0 &&
           strcmp(name, "..") != 0;
}

static gw_status add_indexed_shards(json_t *index, gw_file_set *files, gw_error *error) {
    json_t *map = json_object_get(index, "weight_map"), *value;
    if (json_object_size(map) == 0)
        return gw_fail(error, GW_INVALID, "it has no weight_map");
    size_t first = files->count;
    const char *tensor;
    json_object_foreach(map, tensor, value) {
        const char *name = json_string_value(value);
        if (!is_plain_name(name))
            return gw_fail(error, GW_INVALID,
                           "tensor %.100s is in '%.100s', which is not the name of a file beside "
                           "the index",
                           tensor, name ? name : "?");
        size_t known = files->count; /* the latest is the likeliest */
        while (known > first && strcmp(files->names[known - 1], name) != 0)
            known--;
        if (known == first && files->count - first == SHARD_LIMIT)
            return gw_fail(error, GW_INVALID, "it names over %d shards", SHARD_LIMIT);
        if (known == first)
            GW_TRY(gw_file_set_add(files, name, error));
    }
    return GW_OK;
}

static gw_status refuse_other_formats(const char *directory, gw_error *error) {
    static const char *const others[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                         "tf_model.h5", "flax_model.msgpack"};
    for (size_t i = 0; i < GW_COUNT(others); i++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, others[i], error));
        if (gw_path_exists(path.text))
            return gw_fail(error, GW_INVALID,
                           "%s: only safetensors weights are implemented; load the model in "
                           "transformers, and write it with save_pretrained",
                           path.text);
    }
    return gw_fail(error, GW_INVALID, "%s has neither " GW_WEIGHTS_FILE " nor " INDEX_FILE,
                   directory);
}

/* The shards become the last of `files`. As in transformers, one file goes before an index. */
static gw_status list_shards(gw_weight_files *weights, gw_file_set *files, size_t *first,
                             gw_error *error) {
    *first = files->count;
    GW_TRY(gw_path_join(&weights->path, files->directory.text, GW_WEIGHTS_FILE, error));
    if (gw_path_exists(weights->path.text))
        return gw_file_set_add(files, GW_WEIGHTS_FILE, error);
    GW_TRY(gw_path_join(&weights->path, files->directory.text, INDEX_FILE, error));
    if (!gw_path_exists(weights->path.text))
        return refuse_other_formats(files->directory.text, error);
    GW_TRY(gw_file_set_add(files, INDEX_FILE, error));
    *first = files->count;
    json_t *index;
    gw_status status = gw_json_read(weights->path.text, INDEX_LIMIT_BYTES, &index, error);
    if (status == GW_OK && add_indexed_shards(index, files, error) != GW_OK)
        status = gw_fail_within(error, "%s", weights->path.text);
    json_decref(index);
    return status;
}

static gw_status open_shard(weight_shard *shard, const char *directory, gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&path, directory, shard->name, error));
    GW_TRY(gw_file_map(&shard->file, path.text, error));
    if (gw_safetensors_parse(&shard->contents, shard->file.bytes, shard->file.size, error) != GW_OK)
        return gw_fail_within(error, "%s", path.text);
    return GW_OK;
}

const char *gw_bare_tensor_name(const char *name) {
    static const char *const prefixes[] = {"module.", "_orig_mod.", "module.", "transformer.",
                                           "model."};
    for (size_t i = 0; i < GW_COUNT(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            name += strlen(prefixes[i]);
    return name;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const gw_filed_tensor *)left)->bare_name,
                  ((const gw_filed_tensor *)right)->bare_name);
}

static gw_status sort_tensors(gw_weight_files *weights, size_t count, gw_error *error) {
    GW_TRY(GW_NEW(weights->tensors, count, error));
    for (size_t i = 0; i < weights->shard_count; i++) {
        const weight_shard *shard = &weights->shards[i];
        for (size_t j = 0; j < shard->contents.count; j++) {
            const gw_stored_tensor *stored = &shard->contents.tensors[j];
            weights->tensors[weights->tensor_count++] =
                (gw_filed_tensor){gw_bare_tensor_name(stored->name), shard->name, stored};
        }
    }
    qsort(weights->tensors, count, sizeof *weights->tensors, by_name);
    for (size_t i = 1; i < count; i++) {
        const gw_filed_tensor *one = &weights->tensors[i - 1], *other = &weights->tensors[i];
        if (by_name(one, other) == 0)
            return gw_fail(error, GW_INVALID, "%s: a tensor is there twice: %s in %s, and %s in %s",
                           weights->path.text, one->stored->name, one->file, other->stored->name,
                           other->file);
    }
    return GW_OK;
}

gw_status gw_weight_files_open(gw_weight_files *weights, gw_file_set *files, gw_error *error) {
    *weights = (gw_weight_files){0};
    size_t first, tensors = 0, header_bytes = 0;
    GW_TRY(list_shards(weights, files, &first, error));
    GW_TRY(GW_NEW(weights->shards, files->count - first, error));
    for (size_t i = first; i < files->count; i++) {
        weight_shard *shard = &weights->shards[weights->shard_count++];
        shard->name = files->names[i];
        GW_TRY(open_shard(shard, files->directory.text, error));
        tensors += shard->contents.count;
        header_bytes += shard->contents.header_bytes;
        if (header_bytes > HEADERS_LIMIT_BYTES)
            return gw_fail(error, GW_INVALID, "%s: the shards' headers come to over 32 MiB",
                           weights->path.text);
    }
    return sort_tensors(weights, tensors, error);
}

void gw_weight_files_close(gw_weight_files *weights) {
    for (size_t i = 0; i < weights->shard_count; i++) {
        gw_safetensors_free(&weights->shards[i].contents);
        gw_file_unmap(&weights->shards[i].file);
    }
    free(weights->shards);
    free(weights->tensors);
    *weights = (gw_weight_files){0};
}

const gw_filed_tensor *gw_weight_files_find(const gw_weight_files *weights, const char *bare_name) {
    gw_filed_tensor key = {.bare_name = bare_name};
    return bsearch(&key, weights->tensors, weights->tensor_count, sizeof key, by_name);
}
