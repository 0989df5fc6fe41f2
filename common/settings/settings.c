#include "common/settings/settings.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "common/base/numbers.h"
#include "common/base/quantity.h"
#include "common/settings/keys.h"

static gw_status parse_quantity(const gw_key *key, const char *text, void *out, gw_error *error) {
    gw_quantity kind = key->kind == GW_KEY_INTEGER    ? GW_QUANTITY_COUNT
                       : key->kind == GW_KEY_BYTES    ? GW_QUANTITY_BYTES
                       : key->kind == GW_KEY_DURATION ? GW_QUANTITY_DURATION
                                                      : GW_QUANTITY_NUMBER;
    return gw_quantity_parse(kind, (gw_bounds){key->least, key->most, key->below_most}, text, out,
                             error);
}

static gw_status parse_choice(const gw_key *key, const char *text, uint64_t *out, gw_error *error) {
    static const char *const spellings[][2] = {
        {"yes", "true"}, {"on", "true"}, {"no", "false"}, {"off", "false"}};
    for (size_t i = 0; strcmp(key->choices[0], "false") == 0 && i < GW_COUNT(spellings); i++)
        text = strcasecmp(text, spellings[i][0]) == 0 ? spellings[i][1] : text;
    char all[128] = "";
    for (*out = 0; key->choices[*out]; ++*out) {
        if (strcasecmp(text, key->choices[*out]) == 0)
            return GW_OK;
        gw_append(all, sizeof all, "%s%s", *out ? ", " : "", key->choices[*out]);
    }
    return gw_fail(error, GW_INVALID, "'%s' is not one of: %s", text, all);
}

static gw_status parse(const gw_key *key, const char *text, const char *directory, void *out,
                       gw_error *error) {
    gw_validation *validation = out;
    if (!text[0])
        return gw_fail(error, GW_INVALID, "it has no value");
    switch (key->kind) {
    case GW_KEY_NAME:
        gw_format(out, GW_NAME_BYTES, "%s", text);
        return gw_name_check(text, error);
    case GW_KEY_PATH:
        return gw_path_absolute(out, directory, text, error);
    case GW_KEY_CHOICE:
        return parse_choice(key, text, out, error);
    case GW_KEY_VALIDATION: /* "10%" and "0,1" are meant as numbers, and refused as such */
        *validation = (gw_validation){0};
        if (text[strspn(text, "0123456789.,+-eE% ")] == '\0')
            return parse_quantity(key, text, &validation->fraction, error);
        return gw_path_absolute(&validation->path, directory, text, error);
    default:
        return parse_quantity(key, text, out, error);
    }
}

void gw_settings_init(gw_settings *settings) {
    memset(settings, 0, sizeof *settings);
    gw_error error;
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++)
        GW_ASSERT(!key->fallback ||
                  parse(key, key->fallback, ".", (char *)settings + key->offset, &error) == GW_OK);
}

gw_status gw_settings_set(gw_settings *settings, const char *name, const char *value,
                          const char *origin, const char *directory, gw_error *error) {
    const gw_key *key = gw_key_find(name);
    if (!key) {
        gw_key_unknown(name, error);
        return gw_fail_within(error, "%s", origin);
    }
    if (parse(key, value, directory, (char *)settings + key->offset, error) != GW_OK)
        return gw_fail_within(error, "%s: %s", origin, name);
    char *written = settings->model.from_as_written;
    if (key->offset == offsetof(gw_settings, model.from))
        gw_format(written, sizeof settings->model.from_as_written, "%s",
                  strlen(value) < sizeof settings->model.from_as_written ? value : "");
    size_t room = sizeof settings->origins[0], length = strlen(origin);
    gw_format(settings->origins[key - gw_keys], room, "%s",
              origin + (length < room ? 0 : length - room + 1)); /* the line is at its end */
    return GW_OK;
}

void gw_settings_drop_count(gw_settings *settings, const char *name) {
    const gw_key *key = gw_key_find(name);
    GW_ASSERT(key && key->kind == GW_KEY_INTEGER && !key->fallback);
    memset((char *)settings + key->offset, 0, sizeof(uint64_t));
    settings->origins[key - gw_keys][0] = '\0';
}

const char *gw_settings_origin(const gw_settings *settings, const char *name) {
    const gw_key *key = gw_key_find(name);
    GW_ASSERT(key);
    const char *origin = settings->origins[key - gw_keys];
    return origin[0] ? origin : NULL;
}

/* A job that sets only checkpoint.every, to 0, asks for no checkpoint but the last. */
uint64_t gw_settings_checkpoint_interval_ms(const gw_settings *settings) {
    bool applies =
        settings->checkpoint.every || gw_settings_origin(settings, "checkpoint.interval");
    return applies ? settings->checkpoint.interval_ms : 0;
}

gw_status gw_settings_prefix_origin(const gw_settings *settings, const char *key, gw_error *error) {
    const char *origin = gw_settings_origin(settings, key);
    return gw_fail_within(error, "%s%s%s", origin ? origin : "", origin ? ": " : "", key);
}

#define REFUSE(key, ...)                                                                           \
    (gw_error_set(error, GW_INVALID, __VA_ARGS__), gw_settings_prefix_origin(settings, key, error))

static gw_status require(const gw_settings *settings, const char *key, gw_error *error) {
    if (gw_settings_origin(settings, key))
        return GW_OK;
    return gw_fail(error, GW_INVALID, "the job needs %s (%s)", key, gw_key_find(key)->help);
}

enum { /* a bit for each of model.family's choices */
    GPT2 = 1,
    MIXTRAL = 4,
    MISTRAL = 8,
    ANY = 63,
    ROTARY = ANY - GPT2
};

static gw_status check_model_keys(const gw_settings *settings, gw_error *error) {
    static const struct {
        const char *name;
        unsigned families;
        bool is_required;
    } keys[] = {{"model.layers", ANY, true},  {"model.heads", ANY, true},
                {"model.width", ANY, true},   {"model.vocab", ANY},
                {"model.hidden_width", ANY},  {"model.kv_heads", ROTARY},
                {"model.head_width", ROTARY}, {"model.window", MISTRAL | MIXTRAL},
                {"model.tied", ROTARY},       {"model.rope_theta", ROTARY},
                {"model.experts", MIXTRAL},   {"model.experts_per_token", MIXTRAL}};
    const char *const *families = gw_key_find("model.family")->choices;
    bool loaded = settings->model.from.text[0];
    for (size_t i = 0; i < GW_COUNT(keys); i++) {
        bool given = gw_settings_origin(settings, keys[i].name);
        if (loaded && given)
            return REFUSE(keys[i].name, "model.from decides this; give one or the other");
        if (given && !(keys[i].families >> settings->model.family & 1))
            return REFUSE(keys[i].name, "model.family is %s, which has no such thing; %s has",
                          families[settings->model.family],
                          families[ffs((int)keys[i].families) - 1]);
        if (!loaded && keys[i].is_required)
            GW_TRY(require(settings, keys[i].name, error));
    }
    return GW_OK;
}

static gw_status check_model(const gw_settings *settings, gw_error *error) {
    GW_TRY(check_model_keys(settings, error));
    if (settings->model.from.text[0])
        return GW_OK;
    uint64_t heads = settings->model.heads, width = settings->model.width;
    uint64_t kv_heads = settings->model.kv_heads, chosen = settings->model.experts_per_token;
    if (width % heads != 0)
        return REFUSE("model.heads", "%" PRIu64 " heads do not divide the width of %" PRIu64, heads,
                      width);
    uint64_t head_width = settings->model.head_width ? settings->model.head_width : width / heads;
    if (1U << settings->model.family != GPT2 && head_width % 2 != 0)
        return REFUSE(settings->model.head_width ? "model.head_width" : "model.heads",
                      "rotary positions need heads of an even width, and these have %" PRIu64,
                      head_width);
    if (kv_heads && heads % kv_heads != 0)
        return REFUSE("model.kv_heads", "%" PRIu64 " do not divide the %" PRIu64 " heads", kv_heads,
                      heads);
    if (chosen > settings->model.experts)
        return REFUSE("model.experts_per_token", "%" PRIu64 " is more than model.experts, %" PRIu64,
                      chosen, settings->model.experts);
    return require(settings, "model.context", error);
}

gw_status gw_settings_check(const gw_settings *settings, gw_error *error) {
    static const char *const required[] = {"name", "data.path", "train.batch"};
    GW_TRY(check_model(settings, error));
    for (size_t i = 0; i < GW_COUNT(required); i++)
        GW_TRY(require(settings, required[i], error));
    if (settings->train.steps && settings->train.epochs)
        return REFUSE("train.epochs", "give this or train.steps, not both");
    if (!settings->train.epochs)
        GW_TRY(require(settings, "train.steps", error));
    if (settings->train.slots > settings->train.batch)
        return REFUSE("train.slots", "%" PRIu64 " slots cannot share a batch of %" PRIu64,
                      settings->train.slots, settings->train.batch);
    const char *lr_origin = gw_settings_origin(settings, "optimizer.lr");
    if (settings->optimizer.min_lr > settings->optimizer.lr)
        return REFUSE("optimizer.min_lr", "%g is above optimizer.lr, %g (%s)",
                      settings->optimizer.min_lr, settings->optimizer.lr,
                      lr_origin ? lr_origin : "the default");
    return GW_OK;
}

gw_status gw_settings_complete(gw_settings *settings, gw_error *error) {
    if (settings->model.from.text[0] && !gw_settings_origin(settings, "optimizer.lr"))
        GW_TRY(gw_settings_set(settings, "optimizer.lr", GW_FINE_TUNING_RATE,
                               "the default with model.from", ".", error));
    if (settings->optimizer.kind == GW_OPTIMIZER_MUON && gw_settings_have_rounds(settings) &&
        !gw_settings_origin(settings, "outer.momentum"))
        GW_TRY(gw_settings_set(settings, "outer.momentum", GW_MUON_OUTER_MOMENTUM,
                               "the default with Muon", ".", error));
    return gw_settings_check(settings, error);
}
