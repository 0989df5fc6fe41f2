#include "common/identity/description.h"

#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"

enum {
    TRAIT_LIMIT = 1024,
    TEXT_LIMIT_BYTES = 255,
    SKETCH_LIMIT = 32
};

/* So that its JSON fits in a checkpoint's metadata. */
#define DESCRIPTION_LIMIT_BYTES (128 * GW_KIB)

static const char *const kind_names[] = {[GW__TRAIT_KIND__TRAIT_KIND_SETTING] = "setting",
                                         [GW__TRAIT_KIND__TRAIT_KIND_MODEL] = "model",
                                         [GW__TRAIT_KIND__TRAIT_KIND_START] = "start",
                                         [GW__TRAIT_KIND__TRAIT_KIND_RESULT] = "result"};

static bool is_printable(const char *text) {
    char printed[TEXT_LIMIT_BYTES + 1];
    gw_format(printed, sizeof printed, "%s", text);
    return strcmp(printed, text) == 0;
}

static gw_status check_trait(const Gw__Trait *trait, gw_error *error) {
    if (!trait->name[0] || !is_printable(trait->name) || !is_printable(trait->scope) ||
        !is_printable(trait->value))
        return gw_fail(error, GW_INVALID,
                       "it needs a name, and each of its texts must be printable UTF-8 of at most "
                       "%d bytes",
                       TEXT_LIMIT_BYTES);
    if ((unsigned)trait->kind >= GW_COUNT(kind_names))
        return gw_fail(error, GW_INVALID, "its kind is unknown");
    bool is_sound =
        trait->n_sketch <= SKETCH_LIMIT && isfinite(trait->tolerance) && trait->tolerance >= 0;
    for (size_t i = 0; is_sound && i < trait->n_sketch; i++)
        is_sound = isfinite(trait->sketch[i]);
    if (!is_sound)
        return gw_fail(
            error, GW_INVALID,
            "a sketch has at most %d finite numbers, and a finite tolerance of 0 or more",
            SKETCH_LIMIT);
    return GW_OK;
}

gw_status gw_description_check(const Gw__Description *description, gw_error *error) {
    if (!description)
        return GW_OK;
    if (description->n_traits > TRAIT_LIMIT ||
        gw__description__get_packed_size(description) > DESCRIPTION_LIMIT_BYTES)
        return gw_fail(error, GW_INVALID, "a description has at most %d traits, of %s in all",
                       TRAIT_LIMIT, gw_bytes_text(DESCRIPTION_LIMIT_BYTES).text);
    for (size_t i = 0; i < description->n_traits; i++)
        if (check_trait(description->traits[i], error) != GW_OK)
            return gw_fail_within(error, "the trait '%.80s'", description->traits[i]->name);
    return GW_OK;
}

/* The search begins at the same place, where it ends too unless the programs differ. */
static const Gw__Trait *find_counterpart(const Gw__Description *description, const Gw__Trait *trait,
                                         size_t place) {
    for (size_t i = 0; i < description->n_traits; i++) {
        const Gw__Trait *other = description->traits[(place + i) % description->n_traits];
        if (strcmp(other->name, trait->name) == 0 && strcmp(other->scope, trait->scope) == 0)
            return other;
    }
    return NULL;
}

static bool are_sketches_close(const Gw__Trait *a, const Gw__Trait *b) {
    if (a->n_sketch != b->n_sketch)
        return false;
    double distance = 0;
    for (size_t i = 0; i < a->n_sketch; i++)
        distance = hypot(distance, a->sketch[i] - b->sketch[i]);
    return distance <= GW_MAX(a->tolerance, b->tolerance);
}

static bool counts(const Gw__Trait *trait, const gw_rerun *rerun) {
    if (trait->kind == GW__TRAIT_KIND__TRAIT_KIND_RESULT)
        return rerun && rerun->is_finished && rerun->on_change != GW__ON_CHANGE__ON_CHANGE_CONTINUE;
    return trait->kind != GW__TRAIT_KIND__TRAIT_KIND_START || rerun;
}

void gw_change_compare_descriptions(gw_change *change, const Gw__Description *then,
                                    const Gw__Description *now, const gw_rerun *rerun) {
    for (size_t i = 0; then && now && i < now->n_traits; i++) {
        const Gw__Trait *new = now->traits[i], *old = find_counterpart(then, new, i);
        gw_change_kind kind =
            new->kind == GW__TRAIT_KIND__TRAIT_KIND_MODEL ? GW_CHANGE_MODEL : GW_CHANGE_TRAINING;
        if (!old || !counts(new, rerun))
            continue;
        if (new->n_sketch == 0)
            gw_change_compare(change, kind, NULL, new->name, old->value, new->value);
        else if (!are_sketches_close(old, new))
            gw_change_note(change, kind, "%s has changed%s%s", new->name, new->value[0] ? ": " : "",
                           new->value);
    }
}

gw_status gw_description_forget_start(const Gw__Description *job, const Gw__Description *joined,
                                      Gw__Description **rest, gw_error *error) {
    gw_change change = {0};
    gw_change_compare_descriptions(&change, job, joined, &(gw_rerun){0});
    *rest = NULL;
    if (change.kind == GW_CHANGE_NONE)
        return GW_OK;
    Gw__Description kept = GW__DESCRIPTION__INIT;
    GW_TRY(GW_NEW(kept.traits, job->n_traits, error));
    for (size_t i = 0; i < job->n_traits; i++)
        if (job->traits[i]->kind != GW__TRAIT_KIND__TRAIT_KIND_START)
            kept.traits[kept.n_traits++] = job->traits[i];
    *rest = gw_wire_copy(&kept.base, error);
    free(kept.traits);
    return *rest ? GW_OK : GW_EXHAUSTED;
}

/* Numbers are stored as strings, so that the checksum does not depend on how a reader prints them.
 */
static json_t *number_to_json(double number) {
    gw_short_text text;
    gw_format(text.text, sizeof text.text, "%.17g", number);
    return json_string(text.text);
}

static bool number_from_json(const json_t *json, double *number) {
    return json_is_string(json) && gw_parse_number(json_string_value(json), number);
}

static json_t *trait_to_json(const Gw__Trait *trait) {
    json_t *json = json_pack("{s:s, s:s, s:s, s:s}", "name", trait->name, "scope", trait->scope,
                             "kind", kind_names[trait->kind], "value", trait->value);
    if (trait->n_sketch == 0)
        return json;
    json_t *sketch = json_array();
    int failed = 0;
    for (size_t i = 0; i < trait->n_sketch; i++)
        failed |= json_array_append_new(sketch, number_to_json(trait->sketch[i]));
    failed |= json_object_set_new(json, "sketch", sketch);
    failed |= json_object_set_new(json, "tolerance", number_to_json(trait->tolerance));
    if (failed)
        json_decref(json);
    return failed ? NULL : json;
}

gw_status gw_description_to_json(const Gw__Description *description, json_t **json,
                                 gw_error *error) {
    *json = description ? json_array() : NULL;
    for (size_t i = 0; description && i < description->n_traits; i++)
        if (json_array_append_new(*json, trait_to_json(description->traits[i])) != 0)
            return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return GW_OK;
}

typedef struct parsed_trait {
    Gw__Trait trait;
    double sketch[SKETCH_LIMIT];
} parsed_trait;

static bool trait_from_json(json_t *json, parsed_trait *parsed) {
    Gw__Trait *trait = &parsed->trait;
    const char *kind;
    json_t *sketch = NULL, *tolerance = NULL;
    gw__trait__init(trait);
    if (json_unpack(json, "{s:s, s:s, s:s, s:s, s?o, s?o}", "name", &trait->name, "scope",
                    &trait->scope, "kind", &kind, "value", &trait->value, "sketch", &sketch,
                    "tolerance", &tolerance) != 0 ||
        json_array_size(sketch) > SKETCH_LIMIT)
        return false;
    size_t index = 0;
    while (index < GW_COUNT(kind_names) && strcmp(kind, kind_names[index]) != 0)
        index++;
    trait->kind = (Gw__TraitKind)index;
    trait->sketch = parsed->sketch;
    for (; trait->n_sketch < json_array_size(sketch); trait->n_sketch++)
        if (!number_from_json(json_array_get(sketch, trait->n_sketch),
                              &trait->sketch[trait->n_sketch]))
            return false;
    return !sketch || number_from_json(tolerance, &trait->tolerance);
}

static gw_status parse_traits(const json_t *json, parsed_trait *parsed, Gw__Description *out,
                              gw_error *error) {
    for (; out->n_traits < json_array_size(json); out->n_traits++) {
        if (!trait_from_json(json_array_get(json, out->n_traits), &parsed[out->n_traits]))
            return gw_fail(error, GW_INVALID, "the checkpoint's description is malformed");
        out->traits[out->n_traits] = &parsed[out->n_traits].trait;
    }
    return gw_description_check(out, error);
}

gw_status gw_description_from_json(const json_t *json, Gw__Description **out, gw_error *error) {
    *out = NULL;
    if (json_array_size(json) == 0)
        return GW_OK;
    Gw__Description description = GW__DESCRIPTION__INIT;
    parsed_trait *parsed = NULL;
    bool is_read = GW_NEW(parsed, json_array_size(json), error) == GW_OK &&
                   GW_NEW(description.traits, json_array_size(json), error) == GW_OK &&
                   parse_traits(json, parsed, &description, error) == GW_OK;
    *out = is_read ? gw_wire_copy(&description.base, error) : NULL;
    free(description.traits);
    free(parsed);
    return *out ? GW_OK : gw_error_status(error);
}
