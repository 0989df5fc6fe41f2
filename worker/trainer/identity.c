#include "worker/trainer/identity.h"

#include <inttypes.h>
#include <string.h>

#include "common/settings/keys.h"

static int put(json_t *object, const char *key, const char *format, ...) GW_PRINTF(3);

static int put(json_t *object, const char *key, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(text, sizeof text, format, arguments);
    va_end(arguments);
    return json_object_set_new(object, key, json_string(text));
}

/* A model may be passed on, so a path is kept without the directories that it lay in. */
static int describe_settings(json_t *object, const Gw__Assignment *assignment,
                             const gw_settings *settings) {
    int failed = 0;
    for (size_t i = 0; i < assignment->n_settings; i++) {
        const char *value = assignment->settings[i]->value, *slash = strrchr(value, '/');
        failed |= put(object, assignment->settings[i]->key, "%s", slash ? slash + 1 : value);
    }
    return failed | put(object, "train.seed", "%" PRIu64, settings->train.seed);
}

static int describe_model(json_t *object, const gw_inputs *inputs) {
    const gw_model_shape *shape = &inputs->parameters.shape;
    const struct {
        const char *key;
        double value;
    } sizes[] = {{"layers", shape->layers},        {"heads", shape->heads},
                 {"width", shape->width},          {"hidden_width", shape->hidden_width},
                 {"vocab", shape->vocab},          {"context", inputs->context},
                 {"positions", shape->positions},  {"norm_epsilon", shape->norm_epsilon},
                 {"kv_heads", shape->kv_heads},    {"head_width", shape->head_width},
                 {"experts", shape->experts},      {"experts_per_token", shape->experts_per_token},
                 {"rope_theta", shape->rope_theta}};
    int failed = put(object, "family", "%s", gw_key_find("model.family")->choices[shape->family]);
    for (size_t i = 0; i < GW_COUNT(sizes); i++)
        failed |= sizes[i].value != 0 ? put(object, sizes[i].key, "%.7g", sizes[i].value) : 0;
    return failed | put(object, "tied", "%s", shape->has_own_head ? "false" : "true");
}

gw_status gw_identity_describe(gw_checkpoint *identity, const Gw__Assignment *assignment,
                               const gw_settings *settings, const gw_inputs *inputs,
                               uint64_t origin_digest, gw_error *error) {
    *identity =
        (gw_checkpoint){json_pack("[{}, {}, {}]"), .slots = (uint32_t)settings->train.slots};
    identity->settings = json_array_get(identity->document, 0);
    identity->model = json_array_get(identity->document, 1);
    identity->digests = json_array_get(identity->document, 2);
    gw_hasher hasher = gw_hasher_begin();
    for (uint32_t i = 0; i < inputs->parameters.tensor_count; i++) {
        const gw_parameter *tensor = &inputs->parameters.tensors[i];
        gw_hasher_add(&hasher, tensor->name, strlen(tensor->name) + 1);
        gw_hasher_add(&hasher, tensor->shape, tensor->dimensions * sizeof(uint64_t));
    }
    gw_sha256 shape;
    GW_TRY(gw_hasher_end(&hasher, &shape, error));
    if (describe_settings(identity->settings, assignment, settings) ||
        describe_model(identity->model, inputs) ||
        put(identity->digests, "shape", "%s", gw_sha256_format(&shape).text) ||
        put(identity->digests, "origin", "%016" PRIx64, origin_digest) ||
        put(identity->digests, "data", "%016" PRIx64, inputs->data_digest))
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return GW_OK;
}

static const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "not set";
}

static bool differs(const json_t *now, const json_t *then, const char *key) {
    return strcmp(text_in(now, key), text_in(then, key)) != 0;
}

gw_status gw_identity_check(const gw_checkpoint *now, const gw_checkpoint *then, gw_error *error) {
    static const char *const order[] = {"train.batch", "train.seed"};
    const char *key;
    json_t *value;
    json_object_foreach(then->model, key, value) {
        if (differs(now->model, then->model, key))
            return gw_fail(error, GW_INVALID, "the model has changed: model.%s was %s, and is %s",
                           key, text_in(then->model, key), text_in(now->model, key));
    }
    if (differs(now->digests, then->digests, "origin"))
        return gw_fail(error, GW_INVALID, "the model has changed: model.from gave other weights");
    if (differs(now->digests, then->digests, "data"))
        return gw_fail(error, GW_INVALID,
                       "the data has changed: data.path or data.validation gave other tokens");
    for (size_t i = 0; i < GW_COUNT(order); i++)
        if (differs(now->settings, then->settings, order[i]))
            return gw_fail(error, GW_INVALID,
                           "the order of the data has changed: %s was %s, and is %s", order[i],
                           text_in(then->settings, order[i]), text_in(now->settings, order[i]));
    return GW_OK;
}

void gw_identity_list_changes(const gw_checkpoint *now, const gw_checkpoint *then, char *out,
                              size_t size) {
    static const char *const weighty[] = {"optimizer.",      "exchange.codec",
                                          "train.slots",     "train.micro_batch",
                                          "train.precision", "train.aux_weight"};
    out[0] = '\0';
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++)
        for (size_t i = 0; i < GW_COUNT(weighty); i++)
            if (strncmp(key->name, weighty[i], strlen(weighty[i])) == 0 &&
                differs(now->settings, then->settings, key->name))
                gw_append(out, size, "%s%s", out[0] ? ", " : "", key->name);
}
