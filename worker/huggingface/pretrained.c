#include "worker/huggingface/pretrained.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/formats/checkpoint.h"
#include "worker/huggingface/json_file.h"

#define GENERATION_FILE "generation_config.json"
#define HEAD_NAME "lm_head.weight"

static gw_status read_config(gw_pretrained *model, const char *directory, gw_error *error) {
    GW_TRY(GW_NEW(model->config, 1, error));
    GW_TRY(gw_model_config_read(directory, model->config, error));
    model->shape = model->config->shape;
    return gw_file_set_add(&model->files, GW_CONFIG_FILE, error);
}

static gw_status add_companion(gw_pretrained *model, const char *name, gw_error *error) {
    gw_path path;
    gw_mapped_file file;
    GW_TRY(gw_path_join(&path, model->files.directory.text, name, error));
    GW_TRY(gw_file_map(&file, path.text, error)); /* a broken link must not wait for a save */
    gw_file_unmap(&file);
    if (model->companions.count + 3 >=
        GW_CHECKPOINT_FILE_LIMIT) /* with the config and the tensors */
        return gw_fail(error, GW_INVALID, "%s: a checkpoint has no room for so many files",
                       path.text);
    GW_TRY(gw_file_set_add(&model->companions, name, error));
    return gw_file_set_add(&model->files, name, error);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static int is_template(const struct dirent *entry) {
    return entry->d_name[0] != '.' && ends_with(entry->d_name, ".jinja");
}

static gw_status find_templates(gw_pretrained *model, const char *directory, gw_error *error) {
    gw_path path;
    struct dirent **entries;
    GW_TRY(gw_path_join(&path, directory, GW_TEMPLATES_DIRECTORY, error));
    int count = scandir(path.text, &entries, is_template, alphasort);
    if (count < 0)
        return errno == ENOENT ? GW_OK : gw_fail_on_path(error, "read", path.text);
    gw_status status = GW_OK;
    for (int i = 0; i < count; i++) {
        gw_format(path.text, sizeof path.text, GW_TEMPLATES_DIRECTORY "/%s", entries[i]->d_name);
        if (status == GW_OK)
            status = add_companion(model, path.text, error);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static gw_status find_companions(gw_pretrained *model, const char *directory, gw_error *error) {
    static const struct {
        const char *name;
        bool is_tokenizer;
    } known[] = {{"tokenizer.json", true},
                 {"tokenizer_config.json", true},
                 {"tokenizer.model", true},
                 {"spiece.model", true},
                 {"tekken.json", true},
                 {"vocab.json", true},
                 {"vocab.txt", true},
                 {"merges.txt", true},
                 {"added_tokens.json", false},
                 {"special_tokens_map.json", false},
                 {"chat_template.jinja", false},
                 {"chat_template.json", false},
                 {GENERATION_FILE, false}};
    for (size_t i = 0; i < GW_COUNT(known); i++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, known[i].name, error));
        if (!gw_path_exists(path.text))
            continue;
        GW_TRY(add_companion(model, known[i].name, error));
        model->has_tokenizer |= known[i].is_tokenizer;
    }
    return find_templates(model, directory, error);
}

gw_status gw_pretrained_open(gw_pretrained *model, const char *directory, gw_error *error) {
    *model = (gw_pretrained){0};
    gw_path adapter;
    GW_TRY(gw_path_join(&adapter, directory, "adapter_config.json", error));
    if (gw_path_exists(adapter.text))
        return gw_fail(error, GW_INVALID,
                       "%s: adapters are not implemented; merge this one into its model",
                       adapter.text);
    snprintf(model->files.directory.text, sizeof(gw_path), "%s", directory);
    model->companions.directory = model->files.directory;
    GW_TRY(read_config(model, directory, error));
    GW_TRY(gw_weight_files_open(&model->weights, &model->files, error));
    return find_companions(model, directory, error);
}

void gw_pretrained_close(gw_pretrained *model) {
    if (model->config)
        gw_model_config_free(model->config);
    free(model->config);
    model->config = NULL;
    gw_weight_files_close(&model->weights);
    gw_file_set_free(&model->files);
    gw_file_set_free(&model->companions);
}

/* A parameter's values, which may be only a part of the tensor that holds them. */
typedef struct source {
    const gw_filed_tensor *holder; /* NULL if there is none */
    gw_stored_tensor values;
} source;

static source find_whole(const gw_pretrained *model, const char *name) {
    const gw_filed_tensor *holder = gw_weight_files_find(&model->weights, name);
    return holder ? (source){holder, *holder->stored} : (source){0};
}

/* Files hold tied weights once, under either name. */
static source find_token_table(const gw_pretrained *model) {
    source table = find_whole(model, model->shape.family == GW_FAMILY_GPT2 ? "wte.weight"
                                                                           : "embed_tokens.weight");
    return table.holder || model->shape.has_own_head ? table : find_whole(model, HEAD_NAME);
}

/* Matrix `index` of [experts, `each` * rows, columns]. Any other shape is left for the check. */
static source cut_matrix(source stack, uint32_t experts, uint32_t each, size_t index) {
    gw_stored_tensor *values = &stack.values;
    size_t count = (size_t)experts * each;
    if (values->dimensions != 3 || values->shape[0] != experts || values->shape[1] % each != 0 ||
        values->size % count != 0)
        return stack;
    values->dimensions = 2;
    values->shape[0] = values->shape[1] / each;
    values->shape[1] = values->shape[2];
    values->size /= count;
    values->bytes += index * values->size;
    return stack;
}

/* In a state dict of transformers 5, a block's experts are stacked in mlp.experts.gate_up_proj
 * (each one's w1 above its w3) and mlp.experts.down_proj (w2). */
static source find_in_state_dict(const gw_pretrained *model, const char *name) {
    static const char block[] = "block_sparse_moe.", experts[] = "experts.";
    const char *start = strstr(name, block);
    if (!start)
        return (source){0};
    const char *part = start + strlen(block);
    char renamed[128], *matrix;
    gw_format(renamed, sizeof renamed, "%.*smlp.%s", (int)(start - name), name, part);
    source whole = find_whole(model, renamed);
    if (whole.holder || strncmp(part, experts, strlen(experts)) != 0)
        return whole;
    size_t expert = strtoul(part + strlen(experts), &matrix, 10);
    bool is_down = strcmp(matrix, ".w2.weight") == 0, is_up = strcmp(matrix, ".w3.weight") == 0;
    gw_format(renamed, sizeof renamed, "%.*smlp.experts.%s", (int)(start - name), name,
              is_down ? "down_proj" : "gate_up_proj");
    uint32_t each = is_down ? 1 : 2;
    return cut_matrix(find_whole(model, renamed), model->shape.experts, each,
                      expert * each + is_up);
}

static source find_parameter(const gw_pretrained *model, const gw_parameter *parameter) {
    const char *name = gw_bare_tensor_name(parameter->name);
    if (strcmp(name, "wte.weight") == 0 || strcmp(name, "embed_tokens.weight") == 0)
        return find_token_table(model);
    source whole = find_whole(model, name);
    return whole.holder ? whole : find_in_state_dict(model, name);
}

static gw_status blame(const gw_pretrained *model, const gw_filed_tensor *holder, gw_error *error) {
    return gw_fail_within(error, "%s/%s", model->files.directory.text, holder->file);
}

static gw_short_text shape_text(const uint64_t *shape, uint32_t dimensions) {
    gw_short_text out = {""};
    for (uint32_t i = 0; i < dimensions; i++)
        gw_append(out.text, sizeof out.text, "%s%" PRIu64, i ? ", " : "", shape[i]);
    return out;
}

static gw_status check_values(const gw_stored_tensor *stored, const gw_parameter *wanted,
                              gw_error *error) {
    if (stored->dimensions != wanted->dimensions ||
        memcmp(stored->shape, wanted->shape, wanted->dimensions * sizeof(uint64_t)) != 0)
        return gw_fail(error, GW_INVALID,
                       "tensor %s has shape [%s], but " GW_CONFIG_FILE " implies [%s]",
                       stored->name, shape_text(stored->shape, stored->dimensions).text,
                       shape_text(wanted->shape, wanted->dimensions).text);
    return gw_stored_tensor_check(stored, wanted->count, error);
}

/* Besides the parameters, files may hold a tied head's copy, and buffers that older versions of
 * transformers saved and all of them compute anew: the causal mask and the rotary frequencies. */
static gw_status check_spare(const gw_pretrained *model, const gw_filed_tensor *spare,
                             gw_error *error) {
    const char *name = spare->bare_name;
    const gw_stored_tensor *stored = spare->stored;
    if (model->shape.family == GW_FAMILY_GPT2
            ? ends_with(name, ".attn.bias") || ends_with(name, ".attn.masked_bias")
            : ends_with(name, "rotary_emb.inv_freq"))
        return GW_OK;
    if (strcmp(name, HEAD_NAME) != 0)
        return gw_fail(error, GW_INVALID,
                       "tensor %s has no place in the model that " GW_CONFIG_FILE " describes",
                       stored->name);
    gw_stored_tensor table = find_token_table(model).values;
    if (table.bytes && table.size == stored->size &&
        memcmp(table.bytes, stored->bytes, table.size) == 0)
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "tensor %s differs from the token table, so it has no place in a model with "
                   "tie_word_embeddings",
                   stored->name);
}

static gw_status match(const gw_pretrained *model, const gw_parameters *parameters, bool *is_used,
                       gw_error *error) {
    const gw_weight_files *weights = &model->weights;
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        const gw_parameter *wanted = &parameters->tensors[i];
        source found = find_parameter(model, wanted);
        if (!found.holder)
            return gw_fail(error, GW_INVALID, "%s lacks the tensor %s", weights->path.text,
                           wanted->name);
        if (check_values(&found.values, wanted, error) != GW_OK)
            return blame(model, found.holder, error);
        is_used[found.holder - weights->tensors] = true;
    }
    for (size_t i = 0; i < weights->tensor_count; i++)
        if (!is_used[i] && check_spare(model, &weights->tensors[i], error) != GW_OK)
            return blame(model, &weights->tensors[i], error);
    return GW_OK;
}

gw_status gw_pretrained_check(const gw_pretrained *model, const gw_parameters *parameters,
                              gw_error *error) {
    bool *is_used;
    GW_TRY(GW_NEW(is_used, model->weights.tensor_count, error));
    gw_status status = match(model, parameters, is_used, error);
    free(is_used);
    return status;
}

gw_status gw_pretrained_read(const gw_pretrained *model, const gw_parameter *tensor, float *out,
                             gw_error *error) {
    source found = find_parameter(model, tensor);
    GW_ASSERT(found.holder); /* as the check found */
    if (gw_stored_tensor_read(&found.values, out, tensor->count, error) != GW_OK)
        return blame(model, found.holder, error);
    return GW_OK;
}

/* As in transformers, the config counts only where there is no file for generation. */
gw_status gw_pretrained_mark_ends(const gw_pretrained *model, bool *is_end, gw_error *error) {
    gw_path path;
    json_t *own = NULL;
    GW_TRY(gw_path_join(&path, model->files.directory.text, GENERATION_FILE, error));
    gw_status status =
        gw_path_exists(path.text) ? gw_json_read(path.text, 4 * GW_MIB, &own, error) : GW_OK;
    json_t *ends = gw_json_given(own ? own : model->config->json, "eos_token_id");
    size_t count = json_is_array(ends) ? json_array_size(ends) : ends != NULL;
    for (size_t i = 0; i < count && status == GW_OK; i++) {
        json_t *end = json_is_array(ends) ? json_array_get(ends, i) : ends;
        if (!json_is_integer(end))
            status = gw_fail(error, GW_INVALID,
                             "%s/%s: eos_token_id must be a token's id, or a list of them",
                             model->files.directory.text, own ? GENERATION_FILE : GW_CONFIG_FILE);
        else if ((uint64_t)json_integer_value(end) < model->shape.vocab)
            is_end[json_integer_value(end)] = true;
    }
    json_decref(own);
    return status;
}

gw_status gw_pretrained_write_config(const gw_pretrained *origin, const gw_model_shape *shape,
                                     FILE *file, gw_error *error) {
    return gw_model_config_write(origin->config, shape, file, error);
}
