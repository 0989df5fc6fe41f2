#include "common/identity/identity.h"

#include <inttypes.h>
#include <string.h>

int gw_identity_put(json_t *object, const char *key, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(text, sizeof text, format, arguments);
    va_end(arguments);
    return json_object_set_new(object, key, json_string(text));
}

/* A model may be passed on, so a path is kept without the directories that it lay in. */
gw_status gw_identity_begin(gw_checkpoint *identity, Gw__Setting *const *given, size_t count,
                            const gw_settings *settings, gw_error *error) {
    *identity =
        (gw_checkpoint){json_pack("[{}, {}, {}]"), .slots = (uint32_t)settings->train.slots};
    identity->settings = json_array_get(identity->document, 0);
    identity->model = json_array_get(identity->document, 1);
    identity->digests = json_array_get(identity->document, 2);
    int failed = 0;
    for (size_t i = 0; i < count; i++) {
        const char *value = given[i]->value, *slash = strrchr(value, '/');
        failed |=
            gw_identity_put(identity->settings, given[i]->key, "%s", slash ? slash + 1 : value);
    }
    if (failed ||
        gw_identity_put(identity->settings, "train.seed", "%" PRIu64, settings->train.seed))
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return GW_OK;
}

gw_status gw_identity_add_description(gw_checkpoint *identity, const Gw__Description *description,
                                      gw_error *error) {
    gw_status status = gw_description_to_json(description, &identity->description, error);
    if (identity->description && json_array_append_new(identity->document, identity->description))
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return status;
}

static const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "not set";
}

static bool differs(const json_t *then, const json_t *now, const char *key) {
    return strcmp(text_in(then, key), text_in(now, key)) != 0;
}

void gw_identity_compare_settings(gw_change *change, const gw_checkpoint *then,
                                  const gw_settings *now) {
    gw_settings stored;
    const char *key;
    json_t *value;
    gw_settings_init(&stored);
    json_object_foreach(then->settings, key, value) {
        gw_error unused; /* a path has lost its directory, and is not compared */
        gw_settings_set(&stored, key, text_in(then->settings, key), "the checkpoint", "/", &unused);
    }
    gw_change_compare_settings(change, &stored, now);
    gw_change_compare_steps(change, then->step, now->train.steps);
}

static void compare_model_key(gw_change *change, const gw_checkpoint *then,
                              const gw_checkpoint *now, const char *key) {
    char name[64];
    gw_format(name, sizeof name, "model.%s", key);
    bool is_of_training = strcmp(key, "dropout") == 0 || strcmp(key, "pad_token") == 0;
    gw_change_compare(change, is_of_training ? GW_CHANGE_TRAINING : GW_CHANGE_MODEL,
                      is_of_training ? NULL : "the model has changed", name,
                      text_in(then->model, key), text_in(now->model, key));
}

/* A description names a program's tensors. Which of them travel is not part of its model. The
 * trainer leaves out the options that a model does not use, so one may also have appeared. It
 * always names the pad token, which only earlier versions' checkpoints lack. */
static void compare_models(gw_change *change, const gw_checkpoint *then, const gw_checkpoint *now) {
    const char *key;
    json_t *value;
    json_object_foreach(then->model, key, value) {
        if (!now->description || strcmp(key, "tensors") != 0)
            compare_model_key(change, then, now, key);
    }
    json_object_foreach(now->model, key, value) {
        if (!now->description && strcmp(key, "pad_token") != 0)
            compare_model_key(change, then, now, key);
    }
    if (differs(then->digests, now->digests, "origin"))
        gw_change_note(change, GW_CHANGE_MODEL,
                       "the model has changed: model.from gave other weights");
}

static gw_status compare_descriptions(gw_change *change, const gw_checkpoint *then,
                                      const gw_checkpoint *now, gw_rerun rerun, gw_error *error) {
    Gw__Description *old = NULL, *new = NULL;
    gw_status status = gw_description_from_json(then->description, &old, error);
    if (status == GW_OK)
        status = gw_description_from_json(now->description, &new, error);
    gw_change_compare_descriptions(change, old, new, &rerun);
    gw_wire_free(old);
    gw_wire_free(new);
    return status;
}

gw_status gw_identity_compare(gw_change *change, const gw_checkpoint *then,
                              const gw_checkpoint *now, const gw_settings *settings, gw_rerun rerun,
                              gw_error *error) {
    compare_models(change, then, now);
    gw_identity_compare_settings(change, then, settings);
    /* Format 1 has a digest of a sample of the tokens only. */
    if (differs(then->digests, now->digests, "data") ||
        (json_object_get(then->digests, "tokens") &&
         differs(then->digests, now->digests, "tokens")))
        gw_change_note(change, GW_CHANGE_TRAINING,
                       "the data has changed: data.path or data.validation gave other tokens");
    return compare_descriptions(change, then, now, rerun, error);
}
