#include "worker/trainer/pretrained.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "common/base/text.h"

#define CONFIG_LIMIT_BYTES (4 * GW_MIB)

static gw_status read_size(json_t *config, const char *key, uint32_t fallback, uint32_t most,
                           uint32_t *out, gw_error *error) {
    json_t *value = json_object_get(config, key);
    double number = !value || json_is_null(value) ? fallback : json_number_value(value);
    if (!(number >= 1 && number <= most) || number != (uint32_t)number)
        return gw_fail(error, GW_INVALID, "%s must be a whole number from 1 to %u", key, most);
    *out = (uint32_t)number;
    return GW_OK;
}

/* What is absent has transformers' default. */
static gw_status read_shape(json_t *config, gw_model_shape *shape, gw_error *error) {
    GW_TRY(read_size(config, "n_layer", 12, 1024, &shape->layers, error));
    GW_TRY(read_size(config, "n_head", 12, 1024, &shape->heads, error));
    GW_TRY(read_size(config, "n_embd", 768, 65536, &shape->width, error));
    GW_TRY(read_size(config, "n_inner", 4 * shape->width, 1 << 18, &shape->hidden_width, error));
    GW_TRY(read_size(config, "vocab_size", 50257, 1 << 22, &shape->vocab, error));
    GW_TRY(read_size(config, "n_positions", 1024, 1 << 20, &shape->positions, error));
    json_t *epsilon = json_object_get(config, "layer_norm_epsilon");
    shape->norm_epsilon = epsilon ? (float)json_number_value(epsilon) : 1e-5F;
    if (!(shape->norm_epsilon > 0 && shape->norm_epsilon <= 1))
        return gw_fail(error, GW_INVALID, "layer_norm_epsilon must be above 0, and at most 1");
    return gw_model_shape_check(shape, error);
}

static const char *text_or(json_t *config, const char *key, const char *fallback) {
    json_t *value = json_object_get(config, key);
    return !value ? fallback : json_is_string(value) ? json_string_value(value) : "?";
}

static gw_status check_options(json_t *config, gw_error *error) {
    static const struct {
        const char *key;
        bool value;
    } switches[] = {{"scale_attn_weights", true},
                    {"scale_attn_by_inverse_layer_idx", false},
                    {"add_cross_attention", false},
                    {"tie_word_embeddings", true}};
    const char *type = text_or(config, "model_type", "missing");
    const char *activation = text_or(config, "activation_function", "gelu_new");
    if (strcmp(type, "gpt2") != 0)
        return gw_fail(error, GW_INVALID, "model_type is %s, and only gpt2 is implemented", type);
    if (strcmp(activation, "gelu_new") != 0 && strcmp(activation, "gelu_pytorch_tanh") != 0)
        return gw_fail(error, GW_INVALID,
                       "activation_function is %s, and only gelu_new is implemented", activation);
    for (size_t i = 0; i < GW_COUNT(switches); i++) {
        json_t *value = json_object_get(config, switches[i].key);
        if (value && (!json_is_boolean(value) || json_is_true(value) != switches[i].value))
            return gw_fail(error, GW_INVALID, "%s is implemented only as %s", switches[i].key,
                           switches[i].value ? "true" : "false");
    }
    return GW_OK;
}

static const char *const dropouts[] = {"attn_pdrop", "embd_pdrop", "resid_pdrop"};

static gw_status parse_config(gw_pretrained *model, gw_mapped_file file, gw_error *error) {
    if (file.size == 0 || file.size > CONFIG_LIMIT_BYTES)
        return gw_fail(error, GW_INVALID, "it is empty, or over 4 MiB");
    size_t mark = file.size >= 3 && memcmp(file.bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t fault;
    json_t *config = model->config = json_loadb((const char *)file.bytes + mark, file.size - mark,
                                                JSON_REJECT_DUPLICATES, &fault);
    if (!json_is_object(config))
        return gw_fail(error, GW_INVALID, "line %d: this is not a JSON object: %s",
                       GW_MAX(fault.line, 1), fault.text);
    for (size_t i = 0; i < GW_COUNT(dropouts); i++) {
        json_t *rate = json_object_get(config, dropouts[i]);
        model->has_dropout |= !rate || json_number_value(rate) > 0;
    }
    GW_TRY(check_options(config, error));
    return read_shape(config, &model->shape, error);
}

gw_status gw_pretrained_open(gw_pretrained *model, const char *directory, gw_error *error) {
    *model = (gw_pretrained){0};
    gw_path path;
    gw_mapped_file file;
    GW_TRY(gw_path_join(&path, directory, GW_CONFIG_FILE, error));
    GW_TRY(gw_file_map(&file, path.text, error));
    gw_status status = parse_config(model, file, error);
    gw_file_unmap(&file);
    if (status != GW_OK)
        return gw_fail_within(error, "%s", path.text);

    snprintf(model->files.directory.text, sizeof(gw_path), "%s", directory);
    GW_TRY(gw_file_set_add(&model->files, GW_CONFIG_FILE, error));
    GW_TRY(gw_file_set_add(&model->files, GW_WEIGHTS_FILE, error));
    GW_TRY(gw_path_join(&model->weights_path, directory, GW_WEIGHTS_FILE, error));
    GW_TRY(gw_file_map(&model->file, model->weights_path.text, error));
    if (gw_safetensors_parse(&model->weights, model->file.bytes, model->file.size, error) != GW_OK)
        return gw_fail_within(error, "%s", model->weights_path.text);
    return GW_OK;
}

void gw_pretrained_close(gw_pretrained *model) {
    json_decref(model->config);
    model->config = NULL;
    gw_safetensors_free(&model->weights);
    gw_file_unmap(&model->file);
    gw_file_set_free(&model->files);
}

/* Without what wrappers (DDP, torch.compile, the head's model) put in front. */
static const char *bare_name(const char *name) {
    static const char *const prefixes[] = {"module.", "_orig_mod.", "module.", "transformer."};
    for (size_t i = 0; i < GW_COUNT(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            name += strlen(prefixes[i]);
    return name;
}

static const gw_stored_tensor *find(const gw_pretrained *model, const char *name) {
    for (size_t i = 0; i < model->weights.count; i++)
        if (strcmp(bare_name(model->weights.tensors[i].name), bare_name(name)) == 0)
            return &model->weights.tensors[i];
    return NULL;
}

/* A file holds tied weights once, under either name. */
static const gw_stored_tensor *find_parameter(const gw_pretrained *model, const char *name) {
    const gw_stored_tensor *stored = find(model, name);
    return !stored && strcmp(bare_name(name), "wte.weight") == 0 ? find(model, "lm_head.weight")
                                                                 : stored;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static bool is_expected(const gw_pretrained *model, const gw_parameters *parameters,
                        const gw_stored_tensor *stored) {
    const char *name = bare_name(stored->name);
    if (ends_with(name, ".attn.bias") || ends_with(name, ".attn.masked_bias"))
        return true; /* old copies of the causal mask */
    if (strcmp(name, "lm_head.weight") == 0) {
        const gw_stored_tensor *table = find_parameter(model, "wte.weight");
        return table->size == stored->size && memcmp(table->bytes, stored->bytes, table->size) == 0;
    }
    for (uint32_t i = 0; i < parameters->tensor_count; i++)
        if (strcmp(name, bare_name(parameters->tensors[i].name)) == 0)
            return true;
    return false;
}

static gw_short_text shape_text(const uint64_t *shape, uint32_t dimensions) {
    gw_short_text out = {""};
    for (uint32_t i = 0; i < dimensions; i++)
        gw_append(out.text, sizeof out.text, "%s%" PRIu64, i ? ", " : "", shape[i]);
    return out;
}

gw_status gw_pretrained_check(const gw_pretrained *model, const gw_parameters *parameters,
                              gw_error *error) {
    const char *path = model->weights_path.text;
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        const gw_parameter *wanted = &parameters->tensors[i];
        const gw_stored_tensor *stored = find_parameter(model, wanted->name);
        if (!stored)
            return gw_fail(error, GW_INVALID, "%s lacks the tensor %s", path, wanted->name);
        if (stored->dimensions != wanted->dimensions ||
            memcmp(stored->shape, wanted->shape, wanted->dimensions * sizeof(uint64_t)) != 0)
            return gw_fail(error, GW_INVALID,
                           "%s: tensor %s has shape [%s], but " GW_CONFIG_FILE " implies [%s]",
                           path, stored->name, shape_text(stored->shape, stored->dimensions).text,
                           shape_text(wanted->shape, wanted->dimensions).text);
    }
    for (size_t i = 0; i < model->weights.count; i++)
        if (!is_expected(model, parameters, &model->weights.tensors[i]))
            return gw_fail(error, GW_INVALID,
                           "%s: tensor %s has no place in a GPT-2 of this shape with a tied head",
                           path, model->weights.tensors[i].name);
    return GW_OK;
}

gw_status gw_pretrained_read(const gw_pretrained *model, const gw_parameter *tensor, float *out,
                             gw_error *error) {
    if (gw_stored_tensor_read(find_parameter(model, tensor->name), out, tensor->count, error))
        return gw_fail_within(error, "%s", model->weights_path.text);
    return GW_OK;
}

static json_t *new_config(const gw_model_shape *shape) {
    json_t *config = json_pack(
        "{s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:f, s:s, s:b, s:n, s:n}", "model_type", "gpt2",
        "n_layer", shape->layers, "n_head", shape->heads, "n_embd", shape->width, "n_inner",
        shape->hidden_width, "vocab_size", shape->vocab, "n_positions", shape->positions,
        "layer_norm_epsilon", (double)shape->norm_epsilon, "activation_function", "gelu_new",
        "tie_word_embeddings", true, "bos_token_id", "eos_token_id");
    for (size_t i = 0; i < GW_COUNT(dropouts); i++)
        json_object_set_new(config, dropouts[i], json_real(0));
    return config;
}

gw_status gw_pretrained_write_config(const gw_pretrained *origin, const gw_model_shape *shape,
                                     FILE *file, gw_error *error) {
    json_t *config = origin->config ? json_deep_copy(origin->config) : new_config(shape);
    bool built = !json_object_update_new(config, json_pack("{s:[s], s:s, s:s}", "architectures",
                                                           "GPT2LMHeadModel", "dtype", "float32",
                                                           "torch_dtype", "float32"));
    json_dumpf(config, file, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(7));
    json_decref(config);
    fputc('\n', file);

    return built ? GW_OK
                 : gw_fail(error, GW_EXHAUSTED, "out of memory: could not write the config");
}
