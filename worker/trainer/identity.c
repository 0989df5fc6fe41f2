#include "worker/trainer/identity.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/keys.h"

static int describe_dropout(json_t *object, const gw_model_shape *shape) {
    const gw_dropout_rates *r = &shape->dropout;
    if (shape->family == GW_FAMILY_GPT2 &&
        (r->embedding != r->attention || r->residual != r->attention))
        return gw_identity_put(object, "dropout", "%.7g, %.7g and %.7g", r->attention, r->embedding,
                               r->residual);
    return r->attention != 0 ? gw_identity_put(object, "dropout", "%.7g", r->attention) : 0;
}

static int describe_model(json_t *object, const gw_inputs *inputs) {
    const gw_model_shape *shape = &inputs->parameters.shape;
    const gw_rope_scaling *scaling = &shape->rope_scaling;
    uint32_t window = shape->window < inputs->context ? shape->window : 0;
    const struct {
        const char *key;
        double value;
    } sizes[] = {{"layers", shape->layers},
                 {"heads", shape->heads},
                 {"width", shape->width},
                 {"hidden_width", shape->hidden_width},
                 {"vocab", shape->vocab},
                 {"context", inputs->context},
                 {"positions", shape->positions},
                 {"norm_epsilon", shape->norm_epsilon},
                 {"kv_heads", shape->kv_heads},
                 {"head_width", shape->head_width},
                 {"experts", shape->experts},
                 {"experts_per_token", shape->experts_per_token},
                 {"rope_theta", shape->rope_theta},
                 {"rope_factor", scaling->factor},
                 {"rope_low_turns", scaling->low_turns},
                 {"rope_high_turns", scaling->high_turns},
                 {"rope_original_positions", scaling->original_positions},
                 {"window", window},
                 {"full_layers", window ? shape->full_layers : 0}};
    int failed = gw_identity_put(object, "family", "%s",
                                 gw_key_find("model.family")->choices[shape->family]);
    for (size_t i = 0; i < GW_COUNT(sizes); i++)
        failed |=
            sizes[i].value != 0 ? gw_identity_put(object, sizes[i].key, "%.7g", sizes[i].value) : 0;
    if (shape->family != GW_FAMILY_GPT2)
        failed |= shape->pad.exists ? gw_identity_put(object, "pad_token", "%u", shape->pad.token)
                                    : gw_identity_put(object, "pad_token", "none");
    return failed | describe_dropout(object, shape) |
           gw_identity_put(object, "tied", "%s", shape->has_own_head ? "false" : "true");
}

gw_status gw_identity_describe(gw_checkpoint *identity, const Gw__Assignment *assignment,
                               const gw_settings *settings, const gw_inputs *inputs,
                               gw_data_digest data, uint64_t origin_digest, gw_error *error) {
    GW_TRY(
        gw_identity_begin(identity, assignment->settings, assignment->n_settings, settings, error));
    gw_hasher hasher = gw_hasher_begin();
    for (uint32_t i = 0; i < inputs->parameters.tensor_count; i++) {
        const gw_parameter *tensor = &inputs->parameters.tensors[i];
        gw_hasher_add(&hasher, tensor->name, strlen(tensor->name) + 1);
        gw_hasher_add(&hasher, tensor->shape, tensor->dimensions * sizeof(uint64_t));
    }
    gw_sha256 shape;
    GW_TRY(gw_hasher_end(&hasher, &shape, error));
    if (describe_model(identity->model, inputs) ||
        gw_identity_put(identity->digests, "shape", "%s", gw_sha256_format(&shape).text) ||
        gw_identity_put(identity->digests, "origin", "%016" PRIx64, origin_digest) ||
        gw_identity_put(identity->digests, "data", "%016" PRIx64, inputs->data_digest) ||
        gw_identity_put(identity->digests, "tokens", "%016" PRIx64, data.tokens) ||
        (data.stamps && gw_identity_put(identity->digests, "stamps", "%016" PRIx64, data.stamps)))
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return GW_OK;
}

static uint64_t digest_in(const gw_checkpoint *checkpoint, const char *key) {
    const char *text = json_string_value(json_object_get(checkpoint->digests, key));
    return text ? strtoull(text, NULL, 16) : 0;
}

gw_data_digest gw_identity_data_digest(const Gw__Checkpoint *checkpoint) {
    gw_data_digest digest = {0};
    gw_checkpoint parsed;
    gw_error error;
    gw_piece text = {(const uint8_t *)checkpoint->metadata, strlen(checkpoint->metadata)};
    if (gw_checkpoint_parse(&parsed, text, &error) == GW_OK)
        digest = (gw_data_digest){digest_in(&parsed, "tokens"), digest_in(&parsed, "stamps")};
    gw_checkpoint_free(&parsed);
    return digest;
}
