/* Whatever a config leaves out has transformers' default. */
#include "worker/huggingface/model_config.h"

#include <string.h>
#include <strings.h>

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
                           "swish"}};

static const char *const gpt2_dropouts[] = {"attn_pdrop", "embd_pdrop", "resid_pdrop"};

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

/* Of two names for one thing, transformers obeys the alias. */
static const char *either(json_t *json, const char *key, const char *alias) {
    return gw_json_given(json, alias) ? alias : key;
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
                       "model_type is %.80s, and only gpt2, llama and mixtral are implemented",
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
    for (size_t i = 0; i < GW_COUNT(gpt2_dropouts); i++) {
        json_t *rate = json_object_get(json, gpt2_dropouts[i]);
        config->has_dropout |= !rate || json_number_value(rate) > 0;
    }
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

static gw_status check_rope_section(json_t *json, const char *name, gw_error *error) {
    json_t *section = gw_json_given(json, name), *value;
    if (section && !json_is_object(section))
        return gw_fail(error, GW_INVALID, "%s must be an object", name);
    const char *type = text_or(section, "rope_type", text_or(section, "type", "default")), *key;
    if (strcmp(type, "default") != 0)
        return gw_fail(error, GW_INVALID,
                       "%s is of type %.80s, and only unscaled rotary positions are implemented",
                       name, type);
    json_object_foreach(section, key, value) {
        if (strcmp(key, "rope_type") != 0 && strcmp(key, "type") != 0 &&
            strcmp(key, "rope_theta") != 0 && strcmp(key, "partial_rotary_factor") != 0)
            return gw_fail(error, GW_INVALID, "%s.%.80s is not implemented", name, key);
    }
    return require_number(section, "partial_rotary_factor", 1, error);
}

/* Transformers 5 keeps in rope_parameters what earlier ones had in rope_theta and rope_scaling. */
static gw_status read_rope(json_t *json, double fallback, double *theta, gw_error *error) {
    GW_TRY(check_rope_section(json, "rope_scaling", error));
    GW_TRY(check_rope_section(json, "rope_parameters", error));
    GW_TRY(require_number(json, "partial_rotary_factor", 1, error));
    GW_TRY(require_switch(json, "rope_interleaved", false, error));
    json_t *section = json_object_get(json, "rope_scaling");
    if (json_object_size(section) == 0)
        section = json_object_get(json, "rope_parameters");
    json_t *value = json_object_get(section, "rope_theta");
    value = value ? value : json_object_get(json, "rope_theta");
    *theta = value ? json_number_value(value) : fallback;
    if (!(*theta >= 1 && *theta <= 1e12))
        return gw_fail(error, GW_INVALID, "rope_theta must be a number from 1 to 1e12");
    return GW_OK;
}

static gw_status read_heads(json_t *json, gw_model_shape *shape, gw_error *error) {
    GW_TRY(read_size(json, "num_attention_heads", 32, 1024, &shape->heads, error));
    bool has_eight =
        shape->family == GW_FAMILY_MIXTRAL && !json_object_get(json, "num_key_value_heads");
    GW_TRY(read_size(json, "num_key_value_heads", has_eight ? 8 : shape->heads, 1024,
                     &shape->kv_heads, error));
    return read_size(json, "head_dim", shape->width / shape->heads, 65536, &shape->head_width,
                     error);
}

/* Mixtral is a Llama with experts, and with other defaults. */
static gw_status read_llama(json_t *json, gw_model_config *config, gw_error *error) {
    gw_model_shape *shape = &config->shape;
    bool mixtral = shape->family == GW_FAMILY_MIXTRAL;
    GW_TRY(require_switch(json, "attention_bias", false, error));
    GW_TRY(require_switch(json, "mlp_bias", false, error));
    GW_TRY(read_rope(json, mixtral ? 1e6 : 1e4, &shape->rope_theta, error));
    config->has_dropout = json_number_value(json_object_get(json, "attention_dropout")) > 0;
    json_t *tied = json_object_get(json, "tie_word_embeddings");
    if (tied && !json_is_boolean(tied))
        return gw_fail(error, GW_INVALID, "tie_word_embeddings must be true or false");
    shape->has_own_head = !json_is_true(tied);
    if (gw_json_given(json, "sliding_window"))
        GW_TRY(read_size(json, "sliding_window", 0, UINT32_MAX, &config->sliding_window, error));

    GW_TRY(read_size(json, "num_hidden_layers", 32, 1024, &shape->layers, error));
    GW_TRY(read_size(json, "hidden_size", 4096, 65536, &shape->width, error));
    GW_TRY(read_heads(json, shape, error));
    GW_TRY(read_size(json, "intermediate_size", mixtral ? 14336 : 11008, 1 << 18,
                     &shape->hidden_width, error));
    GW_TRY(read_size(json, "vocab_size", 32000, 1 << 22, &shape->vocab, error));
    GW_TRY(read_size(json, "max_position_embeddings", mixtral ? 131072 : 2048, 1 << 24,
                     &shape->positions, error));
    GW_TRY(
        read_epsilon(json, "rms_norm_eps", mixtral ? 1e-5F : 1e-6F, &shape->norm_epsilon, error));
    if (!mixtral)
        return GW_OK;
    GW_TRY(require_number(json, "router_jitter_noise", 0, error));
    GW_TRY(read_size(json, either(json, "num_local_experts", "num_experts"), 8, 256,
                     &shape->experts, error));
    return read_size(json, "num_experts_per_tok", 2, shape->experts, &shape->experts_per_token,
                     error);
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
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:f, s:f, s:f, s:f}", "n_layer", shape->layers,
                     "n_head", shape->heads, "n_embd", shape->width, "n_inner", shape->hidden_width,
                     "n_positions", shape->positions, "layer_norm_epsilon",
                     as_typed(shape->norm_epsilon), gpt2_dropouts[0], 0.0, gpt2_dropouts[1], 0.0,
                     gpt2_dropouts[2], 0.0);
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
        failed |= json_object_update_new(
            json, json_pack("{s:i, s:i, s:n}", "num_local_experts", shape->experts,
                            "num_experts_per_tok", shape->experts_per_token, "sliding_window"));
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
    json_dumpf(json, file, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(15));
    json_decref(json);
    fputc('\n', file);
    return built ? GW_OK
                 : gw_fail(error, GW_EXHAUSTED, "out of memory: could not write the config");
}
