/* What tells this program's job, and its checkpoints, from another's. */
#include "common/identity/identity.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "worker/runtime/elastic_state.h"

static char *or_empty(const char *text) {
    return (char *)(text ? text : "");
}

static Gw__Trait *convert(const gw_trait *given, Gw__Trait *trait) {
    gw__trait__init(trait);
    trait->name = or_empty(given->name);
    trait->scope = or_empty(given->scope);
    trait->kind = (Gw__TraitKind)given->kind;
    trait->value = or_empty(given->value);
    trait->sketch = (double *)given->sketch;
    trait->n_sketch = given->sketch_count;
    trait->tolerance = given->tolerance;
    return trait;
}

gw_status gw_elastic_describe(const gw_elastic_options *options, Gw__Description **out,
                              gw_error *error) {
    *out = NULL;
    if (options->trait_count == 0)
        return GW_OK;
    Gw__Description description = GW__DESCRIPTION__INIT;
    Gw__Trait *traits = NULL;
    bool has_room = GW_NEW(traits, options->trait_count, error) == GW_OK &&
                    GW_NEW(description.traits, options->trait_count, error) == GW_OK;
    for (size_t i = 0; has_room && i < options->trait_count; i++)
        description.traits[description.n_traits++] = convert(&options->traits[i], &traits[i]);
    if (has_room && gw_description_check(&description, error) == GW_OK)
        *out = gw_wire_copy(&description.base, error);
    free(description.traits);
    free(traits);
    return *out ? GW_OK : gw_error_status(error);
}

static uint64_t digest_of_manifest(const gw_elastic *elastic) {
    uint64_t digest = 0;
    for (size_t i = 0; i < elastic->join->n_manifest; i++) {
        const Gw__Tensor *tensor = elastic->join->manifest[i];
        digest = gw_digest_memory(tensor->name, strlen(tensor->name) + 1, digest);
        digest = gw_digest_memory(tensor->shape, tensor->n_shape * sizeof(uint64_t), digest);
    }
    return digest;
}

gw_status gw_elastic_identify(gw_elastic *elastic, const Gw__Description *description,
                              gw_error *error) {
    gw_checkpoint *identity = &elastic->identity;
    gw_setting_list settings;
    gw_setting_list_init(&settings, &elastic->settings);
    gw_checkpoint_free(identity);
    GW_TRY(gw_identity_begin(identity, settings.items, settings.count, &elastic->settings, error));
    if (gw_identity_put(identity->model, "family", "program") ||
        gw_identity_put(identity->model, "tensors", "%016" PRIx64, digest_of_manifest(elastic)))
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the job");
    return gw_identity_add_description(identity, description, error);
}
