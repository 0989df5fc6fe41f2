#include "worker/member/identity.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/numbers.h"
#include "common/settings/keys.h"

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
    static const char *const weighty[] = {"optimizer.",      "exchange.codec",    "exchange.ratio",
                                          "train.slots",     "train.micro_batch", "train.precision",
                                          "train.aux_weight"};
    out[0] = '\0';
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++)
        for (size_t i = 0; i < GW_COUNT(weighty); i++)
            if (strncmp(key->name, weighty[i], strlen(weighty[i])) == 0 &&
                differs(now->settings, then->settings, key->name))
                gw_append(out, size, "%s%s", out[0] ? ", " : "", key->name);
}
