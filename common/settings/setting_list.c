#include "common/settings/setting_list.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/numbers.h"
#include "common/settings/keys.h"

const char *gw_setting_text(const gw_settings *settings, const char *name, gw_short_text *number) {
    const gw_key *key = gw_key_find(name);
    const void *value = (const char *)settings + key->offset;
    const gw_validation *validation = value;
    if (key->kind == GW_KEY_NAME || key->kind == GW_KEY_PATH)
        return value;
    if (key->kind == GW_KEY_CHOICE)
        return key->choices[*(const uint64_t *)value];
    if (key->kind == GW_KEY_VALIDATION && validation->path.text[0])
        return validation->path.text;
    if (key->kind != GW_KEY_NUMBER && key->kind != GW_KEY_VALIDATION) {
        gw_format(number->text, sizeof number->text, "%" PRIu64 "%s", *(const uint64_t *)value,
                  key->kind == GW_KEY_DURATION ? "ms" : "");
        return number->text;
    }
    double read_back;
    gw_format(number->text, sizeof number->text, "%.15g", *(const double *)value);
    if (!gw_parse_number(number->text, &read_back) || read_back != *(const double *)value)
        gw_format(number->text, sizeof number->text, "%.17g", *(const double *)value);
    return number->text;
}

void gw_setting_list_init(gw_setting_list *list, const gw_settings *settings) {
    list->count = 0;
    for (size_t i = 0; i < gw_key_count; i++) {
        const gw_key *key = &gw_keys[i];
        if (!settings->origins[i][0])
            continue;
        Gw__Setting *item = &list->storage[i];
        gw__setting__init(item);
        item->key = (char *)key->name;
        item->value = (char *)gw_setting_text(settings, key->name, &list->numbers[i]);
        list->items[list->count++] = item;
    }
}

gw_status gw_settings_from_list(gw_settings *settings, Gw__Setting *const *items, size_t count,
                                gw_error *error) {
    gw_settings_init(settings);
    for (size_t i = 0; i < count; i++)
        GW_TRY(gw_settings_set(settings, items[i]->key, items[i]->value, "the job", "/", error));
    return gw_settings_check(settings, error);
}

static bool is_for_programs(const char *key) {
    static const char *const prefixes[] = {"name",
                                           "train.steps",
                                           "train.slots",
                                           "train.seed",
                                           "train.log_every",
                                           "train.eval_every",
                                           "train.local_steps",
                                           "outer.",
                                           "exchange.",
                                           "workers.",
                                           "checkpoint."};
    for (size_t i = 0; i < GW_COUNT(prefixes); i++)
        if (strncmp(key, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

gw_status gw_settings_from_program(gw_settings *settings, Gw__Setting *const *items, size_t count,
                                   gw_error *error) {
    static const char origin[] = "the program";
    static const char *const required[] = {"name", "train.steps", "train.slots"};
    gw_settings_init(settings);
    GW_TRY(gw_settings_set(settings, "exchange.codec", "none", origin, "/", error));
    for (size_t i = 0; i < count; i++) {
        GW_TRY(gw_settings_set(settings, items[i]->key, items[i]->value, origin, "/", error));
        if (!is_for_programs(items[i]->key))
            return gw_fail(error, GW_INVALID, "%s is a setting of the built-in trainer alone",
                           items[i]->key);
    }
    for (size_t i = 0; i < GW_COUNT(required); i++)
        if (!gw_settings_origin(settings, required[i]))
            return gw_fail(error, GW_INVALID, "the job needs %s", required[i]);
    return GW_OK;
}

gw_status gw_input_check(const Gw__Input *input, gw_error *error) {
    const gw_key *key = gw_key_find(input->key);
    if (!key || (key->kind != GW_KEY_PATH && key->kind != GW_KEY_VALIDATION))
        return gw_fail(error, GW_INVALID, "'%.80s' is not a path of the job", input->key);
    if (!gw_sha256_is_text(input->id) || strchr(input->file, '/') || strcmp(input->file, "..") == 0)
        return gw_fail(error, GW_INVALID, "the upload for %s has a bad id or file name",
                       input->key);
    return GW_OK;
}
