/* Whatever a config leaves out has transformers' default. */
#include "worker/huggingface/model_config.h"

#include <string.h>
#include <strings.h>

#include "common/base/files.h"
#include "common/base/text.h"
#include "worker/huggingface/json_file.h"

#define CONFIG_LIMIT_BYTES (4 * GW_MIB)

static const struct {
    const char *type, *with_head, *without_head;
    const char *activation_key, *activation, *other_spelling;
} families[] = {
    [GW_FAMILY_GPT2] = {"gpt2", "GPT2LMHeadModel", "GPT2Model", "activation_function", "gelu_new",
                        "gelu_pytorch_tanh"},
    [GW_FAMILY_LLAMA] = {"llama", "LlamaForCausalLM", "LlamaModel", "hidden_act", "silu", "swish"},
    [GW_FAMILY_MIXTRAL] = {"mixtral", "MixtralForCausalLM", "MixtralModel", "hidden_act", "silu",
                           "swish"},
    [GW_FAMILY_MISTRAL] = {"mistral", "MistralForCausalLM", "MistralModel", "hidden_act", "silu",
                           "swish"},
    [GW_FAMILY_QWEN2] = {"qwen2", "Qwen2ForCausalLM", "Qwen2Model", "hidden_act", "silu", "swish"},
    [GW_FAMILY_QWEN3] = {"qwen3", "Qwen3ForCausalLM", "Qwen3Model", "hidden_act", "silu", "swish"}};

/* Where the families with rotary positions differ. Heads without a default follow from the others.
 */
static const struct {
    uint32_t hidden_width, vocab, positions;
    float norm_epsilon;
    double rope_theta;
    uint32_t window, kv_heads, head_width;
} defaults[] = {[GW_FAMILY_LLAMA] = {11008, 32000, 2048, 1e-6F, 1e4},
                [GW_FAMILY_MIXTRAL] = {14336, 32000, 131072, 1e-5F, 1e6, 0, 8},
                [GW_FAMILY_MISTRAL] = {14336, 32000, 131072, 1e-6F, 1e4, 4096, 8},
                [GW_FAMILY_QWEN2] = {22016, 151936, 32768, 1e-6F, 1e4, 4096, 32},
                [GW_FAMILY_QWEN3] = {22016, 151936, 32768, 1e-6F, 1e4, 4096, 32, 128}};

static const char *text_or(json_t *json, const char *key, const char *fallback) {
    json_t *value = json_object_get(json, key);
    return !value ? fallback : json_is_string(value) ? json_string_value(value) : "not a word";
}

static gw_status read_size(json_t *json, const char *key, uint32_t fallback, uint32_t most,
                           uint32_t *out, gw_error *error) {
    json_t *value = gw_json_given(json, key);
    double number = value ? json_number_value(value) : fallback;
    if (!(number >= 1 && number <= most) || number != (uint32_t)number)
        return gw_fail(error, GW_INVALID, "%s must be a whole number from 1 to %u", key, most);
    *out = (uint32_t)number;
    return GW_OK;
}

static gw_status read_epsilon(json_t *json, const char *key, float fallback, float *out,
                              gw_error *error) {
    json_t *value = json_object_get(json, key);
    double number = value ? json_number_value(value) : fallback;
    if (!(number > 0 && number <= 1) || (float)number == 0)
        return gw_fail(error, GW_INVALID, "%s must be above 0, and at most 1", key);
    *out = (float)number;
    return GW_OK;
}

static gw_status read_rate(json_t *json, const char *key, double fallback, double *out,
                           gw_error *error) {
    json_t *value = gw_json_given(json, key);
    *out = value ? json_number_value(value) : fallback;
    if ((value && !json_is_number(value)) || !(*out >= 0 && *out < 1))
        return gw_fail(error, GW_INVALID, "%s must be a number from 0 to below 1", key);
    return GW_OK;
}

/* Of two names for one thing, transformers obeys the alias. */
static const char *either(json_t *json, const char *key, const char *alias) {
    return gw_json_given(json, alias) ? alias : key;
}

/* One that is absent is off. */
static gw_status read_switch(json_t *json, const char *key, bool *out, gw_error *error) {
    json_t *value = json_object_get(json, key);
    *out = json_is_true(value);
    return value && !json_is_boolean(value)
               ? gw_fail(error, GW_INVALID, "%s must be true or false", key)
               : GW_OK;
}

static gw_status require_switch(json_t *json, const char *key, bool wanted, gw_error *error) {
    json_t *value = json_object_get(json, key);
    if (value && (!json_is_boolean(value) || json_is_true(value) != wanted))
        return gw_fail(error, GW_INVALID, "%s is implemented only as %s", key,
                       wanted ? "true" : "false");
    return GW_OK;
}

static gw_status require_number(json_t *json, const char *key, double wanted, gw_error *error) {
    json_t *value = gw_json_given(json, key);
    if (value && (!json_is_number(value) || json_number_value(value) != wanted))
        return gw_fail(error, GW_INVALID, "%s is implemented only as %g", key, wanted);
    return GW_OK;
}

static gw_status read_family(json_t *json, gw_family *out, gw_error *error) {
    const char *type = text_or(json, "model_type", "missing");
    size_t family = 0;
    while (family < GW_COUNT(families) && strcmp(type, families[family].type) != 0)
        family++;
    if (family == GW_COUNT(families))
        return gw_fail(error, GW_INVALID,
                       "model_type is %.80s, and only gpt2, llama, mistral, mixtral, qwen2 and "
                       "qwen3 are implemented",
                       type);
    *out = (gw_family)family;
    json_t *classes = json_object_get(json, "architectures");
    for (size_t i = 0; i < json_array_size(classes); i++) {
        const char *name = json_string_value(json_array_get(classes, i));
        if (name && strcasecmp(name, families[family].with_head) != 0 &&
            strcasecmp(name, families[family].without_head) != 0)
            return gw_fail(error, GW_INVALID, "architectures has %.80s, and only %s is implemented",
                           name, families[family].with_head);
    }
    return GW_OK;
}

static gw_status check_options(json_t *json, gw_family family, gw_error *error) {
    static const char *const absent[][2] = {
        {"quantization_config", "quantized weights"},
        {"compression_config", "compressed weights"},
        {"quantization", "quantized weights"},
        {"auto_map", "models with code of their own"},
        {"pruned_heads", "pruned heads"},
        {"per_layer_config", "layers that differ"},
        {"transformers_weights", "weights under another file name"}};
    for (size_t i = 0; i < GW_COUNT(absent); i++) {
        json_t *value = gw_json_given(json, absent[i][0]);
        if (value && !(json_is_object(value) && json_object_size(value) == 0))
            return gw_fail(error, GW_INVALID, "it has %s, and %s are not implemented", absent[i][0],
                           absent[i][1]);
    }
    const char *key = families[family].activation_key, *ours = families[family].activation;
    const char *activation = text_or(json, key, ours);
    if (strcmp(activation, ours) != 0 && strcmp(activation, families[family].other_spelling) != 0)
        return gw_fail(error, GW_INVALID, "%s is %.80s, and only %s is implemented", key,
                       activation, ours);
    GW_TRY(require_switch(json, "add_cross_attention", false, error));
    return require_switch(json, "is_causal", true, error);
}

static gw_status read_gpt2(json_t *json, gw_model_config *config, gw_error *error) {
    gw_model_shape *shape = &config->shape;
    GW_TRY(require_switch(json, "scale_attn_weights", true, error));
    GW_TRY(require_switch(json, "scale_attn_by_inverse_layer_idx", false, error));
    GW_TRY(require_switch(json, "tie_word_embeddings", true, error));
    GW_TRY(read_rate(json, "attn_pdrop", 0.1, &shape->dropout.attention, error));
    GW_TRY(read_rate(json, "embd_pdrop", 0.1, &shape->dropout.embedding, error));
    GW_TRY(read_rate(json, "resid_pdrop", 0.1, &shape->dropout.residual, error));
    GW_TRY(read_size(json, either(json, "n_layer", "num_hidden_layers"), 12, 1024, &shape->layers,
                     error));
    GW_TRY(read_size(json, either(json, "n_head", "num_attention_heads"), 12, 1024, &shape->heads,
                     error));
    GW_TRY(
        read_size(json, either(json, "n_embd", "hidden_size"), 768, 65536, &shape->width, error));
    GW_TRY(read_size(json, "n_inner", 4 * shape->width, 1 << 18, &shape->hidden_width, error));
    GW_TRY(read_size(json, "vocab_size", 50257, 1 << 22, &shape->vocab, error));
    GW_TRY(read_size(json, either(json, "n_positions", "max_position_embeddings"), 1024, 1 << 20,
                     &shape->positions, error));
    return read_epsilon(json, "layer_norm_epsilon", 1e-5F, &shape->norm_epsilon, error);
}

static gw_status read_factor(json_t *section, const char *key, double least, double *out,
                             gw_error *error) {
    json_t *value = json_object_get(section, key);
    *out = json_number_value(value);
    if (!json_is_number(value) || !(*out >= least && *out <= 1e6))
        return gw_fail(error, GW_INVALID, "%s must be a number from %g to 1e6", key, least);
    return GW_OK;
}

static gw_status read_llama3_scaling(json_t *json, json_t *section, gw_model_shape *shape,
                                     gw_error *error) {
    static const char original[] = "original_max_position_embeddings";
    gw_rope_scaling *scaling = &shape->rope_scaling;
    GW_TRY(read_factor(section, "low_freq_factor", 1e-6, &scaling->low_turns, error));
    GW_TRY(
        read_factor(section, "high_freq_factor", scaling->low_turns, &scaling->high_turns, error));
    return read_size(gw_json_given(json, original) ? json : section, original, shape->positions,
                     1 << 24, &scaling->original_positions, error);
}

static gw_status read_rope_section(json_t *json, const char *name, gw_model_shape *shape,
                                   gw_error *error) {
    static const char *const keys[] = {"rope_type",        "type",
                                       "rope_theta",       "partial_rotary_factor",
                                       "factor",           "low_freq_factor",
                                       "high_freq_factor", "original_max_position_embeddings"};
    json_t *section = gw_json_given(json, name), *value;
    if (section && !json_is_object(section))
        return gw_fail(error, GW_INVALID, "%s must be an object", name);
    const char *type = text_or(section, "rope_type", text_or(section, "type", "default")), *key;
    bool is_llama3 = strcmp(type, "llama3") == 0, is_linear = strcmp(type, "linear") == 0;
    if (!is_llama3 && !is_linear && strcmp(type, "default") != 0)
        return gw_fail(error, GW_INVALID,
                       "%s is of type %.80s, and only default, linear and llama3 are implemented",
                       name, type);
    size_t allowed = is_llama3 ? GW_COUNT(keys) : is_linear ? 5 : 4; /* the first so many keys */
    json_object_foreach(section, key, value) {
        size_t i = 0;
        while (i < allowed && strcmp(key, keys[i]) != 0)
            i++;
        if (i == allowed)
            return gw_fail(error, GW_INVALID, "%s.%.80s is not implemented", name, key);
    }
    if (((is_llama3 || is_linear) &&
         read_factor(section, "factor", 1e-6, &shape->rope_scaling.factor, error)) ||
        (is_llama3 && read_llama3_scaling(json, section, shape, error)))
        return gw_fail_within(error, "%s", name);
    return require_number(section, "partial_rotary_factor", 1, error);
}

/* Transformers 5 keeps in rope_parameters what earlier ones had in rope_theta and rope_scaling. */
static gw_status read_rope(json_t *json, gw_model_shape *shape, gw_error *error) {
    json_t *old = gw_json_given(json, "rope_scaling");
    bool is_old = old && !(json_is_object(old) && json_object_size(old) == 0);
    const char *name = is_old ? "rope_scaling" : "rope_parameters";
    GW_TRY(read_rope_section(json, name, shape, error));
    GW_TRY(require_number(json, "partial_rotary_factor", 1, error));
    GW_TRY(require_switch(json, "rope_interleaved", false, error));
    json_t *value = json_object_get(json_object_get(json, name), "rope_theta");
    value = value ? value : json_object_get(json, "rope_theta");
    shape->rope_theta = value ? json_number_value(value) : defaults[shape->family].rope_theta;
    if (!(shape->rope_theta >= 1 && shape->rope_theta <= 1e12))
        return gw_fail(error, GW_INVALID, "rope_theta must be a number from 1 to 1e12");
    return GW_OK;
}

static gw_status read_heads(json_t *json, gw_model_shape *shape, gw_error *error) {
    uint32_t kv_heads = defaults[shape->family].kv_heads,
             width = defaults[shape->family].head_width;
    GW_TRY(read_size(json, "num_attention_heads", 32, 1024, &shape->heads, error));
    if (kv_heads == 0 || json_is_null(json_object_get(json, "num_key_value_heads")))
        kv_heads = shape->heads;
    GW_TRY(read_size(json, "num_key_value_heads", kv_heads, 1024, &shape->kv_heads, error));
    return read_size(json, "head_dim", width ? width : shape->width / shape->heads, 65536,
                     &shape->head_width, error);
}

/* Qwen's first layers see everything, and its others slide. */
static gw_status read_full_layers(json_t *json, gw_model_shape *shape, gw_error *error) {
    json_t *types = gw_json_given(json, "layer_types");
    if (!types) {
        json_t *count = json_object_get(json, "max_window_layers");
        if (json_is_integer(count) && json_integer_value(count) == 0)
            return GW_OK;
        return read_size(json, "max_window_layers", 28, UINT32_MAX, &shape->full_layers, error);
    }
    if (json_array_size(types) != shape->layers)
        return gw_fail(error, GW_INVALID, "layer_types must list %u layers", shape->layers);
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        if (type && strcmp(type, "full_attention") == 0 && layer == shape->full_layers)
            shape->full_layers++;
        else if (!type || strcmp(type, "sliding_attention") != 0 || !shape->window)
            return gw_fail(error, GW_INVALID,
                           "layer_types is implemented only as layers of full_attention and then, "
                           "with use_sliding_window, of sliding_attention");
    }
    return GW_OK;
}

/* Llama has no window, whatever its config says. */
static gw_status read_window(json_t *json, gw_model_shape *shape, gw_error *error) {
    bool is_qwen = shape->family == GW_FAMILY_QWEN2 || shape->family == GW_FAMILY_QWEN3;
    bool slides = shape->family != GW_FAMILY_LLAMA;
    json_t *window = json_object_get(json, "sliding_window");
    if (is_qwen)
        GW_TRY(read_switch(json, "use_sliding_window", &slides, error));
    else if (slides && gw_json_given(json, "layer_types"))
        return gw_fail(error, GW_INVALID, "layer_types is implemented only for qwen2 and qwen3");
    if (slides && !window)
        shape->window = defaults[shape->family].window;
    else if (slides && !json_is_null(window))
        GW_TRY(read_size(json, "sliding_window", 0, UINT32_MAX, &shape->window, error));
    return is_qwen ? read_full_layers(json, shape, error) : GW_OK;
}

/* As PyTorch's padding_idx, which counts from the end if it is negative. One beyond the vocabulary
 * is in no data. GPT-2 has the key too, but makes no use of it. */
static gw_status read_pad_token(json_t *json, gw_model_shape *shape, gw_error *error) {
    json_t *value = gw_json_given(json, "pad_token_id");
    if (value && !json_is_integer(value))
        return gw_fail(error, GW_INVALID, "pad_token_id must be a token's id, or null");
    json_int_t id = json_integer_value(value), token = id < 0 ? id + shape->vocab : id;
    if (value && token >= 0 && token < shape->vocab)
        shape->pad = (gw_pad_token){true, (uint32_t)token};
    return GW_OK;
}

static gw_status read_experts(json_t *json, gw_model_shape *shape, gw_error *error) {
    GW_TRY(require_number(json, "router_jitter_noise", 0, error));
    GW_TRY(read_size(json, either(json, "num_local_experts", "num_experts"), 8, 256,
                     &shape->experts, error));
    return read_size(json, "num_experts_per_tok", 2, shape->experts, &shape->experts_per_token,
                     error);
}

/* And every other family with rotary positions. */
static gw_status read_llama(json_t *json, gw_model_config *config, gw_error *error) {
    gw_model_shape *shape = &config->shape;
    gw_family family = shape->family;
    bool is_tied;
    if (family != GW_FAMILY_QWEN2) /* whose biases no key decides */
        GW_TRY(require_switch(json, "attention_bias", false, error));
    GW_TRY(require_switch(json, "mlp_bias", false, error));
    GW_TRY(read_rate(json, "attention_dropout", 0, &shape->dropout.attention, error));
    GW_TRY(read_switch(json, "tie_word_embeddings", &is_tied, error));
    shape->has_own_head = !is_tied;

    GW_TRY(read_size(json, "num_hidden_layers", 32, 1024, &shape->layers, error));
    GW_TRY(read_size(json, "hidden_size", 4096, 65536, &shape->width, error));
    GW_TRY(read_heads(json, shape, error));
    GW_TRY(read_size(json, "intermediate_size", defaults[family].hidden_width, 1 << 18,
                     &shape->hidden_width, error));
    GW_TRY(read_size(json, "vocab_size", defaults[family].vocab, 1 << 22, &shape->vocab, error));
    GW_TRY(read_size(json, "max_position_embeddings", defaults[family].positions, 1 << 24,
                     &shape->positions, error));
    GW_TRY(read_epsilon(json, "rms_norm_eps", defaults[family].norm_epsilon, &shape->norm_epsilon,
                        error));
    GW_TRY(read_rope(json, shape, error));
    GW_TRY(read_window(json, shape, error));
    GW_TRY(read_pad_token(json, shape, error));
    return family == GW_FAMILY_MIXTRAL ? read_experts(json, shape, error) : GW_OK;
}

static gw_status read_model(json_t *json, gw_model_config *config, gw_error *error) {
    GW_TRY(read_family(json, &config->shape.family, error));
    GW_TRY(check_options(json, config->shape.family, error));
    GW_TRY(config->shape.family == GW_FAMILY_GPT2 ? read_gpt2(json, config, error)
                                                  : read_llama(json, config, error));
    return gw_model_shape_check(&config->shape, error);
}

gw_status gw_model_config_parse(gw_piece text, gw_model_config *config, gw_error *error) {
    json_t *json;
    gw_status status = gw_json_parse(text, CONFIG_LIMIT_BYTES, &json, error);
    *config = (gw_model_config){.json = json};
    GW_TRY(status);
    status = read_model(json, config, error);
    if (status == GW_INVALID)
        gw_append(error->message, sizeof error->message,
                  ". To train any model of transformers, use gradwire.transformers.Trainer");
    return status;
}

gw_status gw_model_config_read(const char *directory, gw_model_config *config, gw_error *error) {
    gw_path path;
    gw_mapped_file file;
    *config = (gw_model_config){0};
    GW_TRY(gw_path_join(&path, directory, GW_CONFIG_FILE, error));
    GW_TRY(gw_file_map(&file, path.text, error));
    gw_status status = gw_model_config_parse((gw_piece){file.bytes, file.size}, config, error);
    gw_file_unmap(&file);
    return status == GW_OK ? GW_OK : gw_fail_within(error, "%s", path.text);
}

void gw_model_config_free(gw_model_config *config) {
    json_decref(config->json);
    *config = (gw_model_config){0};
}

/* 1e-5, and not the float's 9.9999997e-6. */
static double as_typed(float value) {
    gw_short_text digits;
    double number = value;
    gw_format(digits.text, sizeof digits.text, "%.7g", number);
    gw_parse_number(digits.text, &number);
    return number;
}

static json_t *describe_gpt2(const gw_model_shape *shape) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:f}", "n_layer", shape->layers, "n_head",
                     shape->heads, "n_embd", shape->width, "n_inner", shape->hidden_width,
                     "n_positions", shape->positions, "layer_norm_epsilon",
                     as_typed(shape->norm_epsilon));
}

static json_t *describe_dropout(const gw_model_shape *shape) {
    const gw_dropout_rates *rates = &shape->dropout;
    if (shape->family != GW_FAMILY_GPT2)
        return json_pack("{s:f}", "attention_dropout", rates->attention);
    return json_pack("{s:f, s:f, s:f}", "attn_pdrop", rates->attention, "embd_pdrop",
                     rates->embedding, "resid_pdrop", rates->residual);
}

/* With the rotary base in both spellings, so that any version of transformers finds it. */
static json_t *describe_llama(const gw_model_shape *shape) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:f, s:f, s:{s:s, s:f}}",
                     "num_hidden_layers", shape->layers, "num_attention_heads", shape->heads,
                     "num_key_value_heads", shape->kv_heads, "head_dim", shape->head_width,
                     "hidden_size", shape->width, "intermediate_size", shape->hidden_width,
                     "max_position_embeddings", shape->positions, "rms_norm_eps",
                     as_typed(shape->norm_epsilon), "rope_theta", shape->rope_theta,
                     "rope_parameters", "rope_type", "default", "rope_theta", shape->rope_theta);
}

/* NULL if memory is out. */
static json_t *describe(const gw_model_shape *shape) {
    gw_family family = shape->family;
    json_t *json = family == GW_FAMILY_GPT2 ? describe_gpt2(shape) : describe_llama(shape);
    int failed = json_object_update_new(
        json, json_pack("{s:s, s:s, s:i, s:b, s:n, s:n}", "model_type", families[family].type,
                        families[family].activation_key, families[family].activation, "vocab_size",
                        shape->vocab, "tie_word_embeddings", !shape->has_own_head, "bos_token_id",
                        "eos_token_id"));
    if (family == GW_FAMILY_MIXTRAL)
        failed |= json_object_update_new(json, json_pack("{s:i, s:i}", "num_local_experts",
                                                         shape->experts, "num_experts_per_tok",
                                                         shape->experts_per_token));
    if (family == GW_FAMILY_MIXTRAL || family == GW_FAMILY_MISTRAL)
        failed |= json_object_set_new(json, "sliding_window",
                                      shape->window ? json_integer(shape->window) : json_null());
    if (failed)
        json_decref(json);
    return failed ? NULL : json;
}

gw_status gw_model_config_write(const gw_model_config *origin, const gw_model_shape *shape,
                                FILE *file, gw_error *error) {
    json_t *json = origin ? json_deep_copy(origin->json) : describe(shape);
    bool built = !json_object_update_new(json, json_pack("{s:[s], s:s, s:s}", "architectures",
                                                         families[shape->family].with_head, "dtype",
                                                         "float32", "torch_dtype", "float32"));
    built &= !json_object_update_new(json, describe_dropout(shape));
    json_dumpf(json, file, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(15));
    json_decref(json);
    fputc('\n', file);
    return built ? GW_OK
                 : gw_fail(error, GW_EXHAUSTED, "out of memory: could not write the config");
}
