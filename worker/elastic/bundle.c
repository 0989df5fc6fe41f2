#include "worker/elastic/bundle.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/formats/safetensors.h"
#include "common/wire/digest.h"

gw_piece gw_bundle_file(const gw_bundle *bundle, const char *name) {
    for (size_t i = 0; i < bundle->count; i++)
        if (strcmp(bundle->files[i].path, name) == 0)
            return bundle->files[i].content;
    return (gw_piece){0};
}

static gw_status find_weights(const gw_bundle *bundle, gw_piece *values, gw_error *error) {
    gw_piece file = gw_bundle_file(bundle, GW_WEIGHTS_FILE);
    uint64_t header_bytes = 0;
    if (file.size >= sizeof header_bytes)
        memcpy(&header_bytes, file.bytes, sizeof header_bytes);
    if (header_bytes == 0 || header_bytes > file.size - sizeof header_bytes)
        return gw_fail(error, GW_INVALID, "the state needs " GW_WEIGHTS_FILE ", in that format");
    size_t skipped = sizeof header_bytes + header_bytes;
    *values = (gw_piece){file.bytes + skipped, file.size - skipped};
    return GW_OK;
}

gw_status gw_bundle_digest(const gw_bundle *bundle, gw_sha256_text *digest, gw_error *error) {
    gw_piece values;
    GW_TRY(find_weights(bundle, &values, error));
    return gw_sha256_text_of(values, digest, error);
}

static gw_status add(gw_bundle *bundle, const gw_file *file, gw_error *error) {
    const char *name = file->name ? file->name : "";
    size_t length = strlen(name);
    if (gw_name_check(name, error) != GW_OK || strcmp(name, GW_CHECKPOINT_FILE) == 0 ||
        gw_bundle_file(bundle, name).bytes)
        return gw_fail(
            error, GW_INVALID,
            "'%.100s' cannot name a file of the state: use letters, digits, '.', '_' and "
            "'-', each name once, and not " GW_CHECKPOINT_FILE,
            name);
    if (!file->bytes || file->size == 0)
        return gw_fail(error, GW_INVALID, "the state's file %s is empty", name);
    gw_memory_file *copy = &bundle->files[bundle->count++];
    copy->path = gw_duplicate(name, length + 1, 1, error);
    copy->content = (gw_piece){gw_duplicate(file->bytes, file->size, 1, error), file->size};
    if (!copy->path || !copy->content.bytes)
        return gw_fail_within(error, "a copy of the state");
    if (gw_checkpoint_is_tensor_file(&(gw_checkpoint_file){name}))
        bundle->fingerprint +=
            gw_digest_memory(copy->content.bytes, file->size, gw_digest_memory(name, length, 0));
    return GW_OK;
}

gw_status gw_bundle_create(const gw_file *files, size_t count, gw_bundle **out, gw_error *error) {
    if (count > GW_CHECKPOINT_FILE_LIMIT)
        return gw_fail(error, GW_INVALID, "the state has %zu files; the limit is %d", count,
                       GW_CHECKPOINT_FILE_LIMIT);
    gw_bundle *bundle;
    GW_TRY(GW_NEW(bundle, 1, error));
    bundle->holders = 1;
    gw_status status = GW_OK;
    for (size_t i = 0; i < count && status == GW_OK; i++)
        status = add(bundle, &files[i], error);
    if (status == GW_OK)
        status = find_weights(bundle, &(gw_piece){0}, error);
    bundle->fingerprint |= 1;
    if (status == GW_OK)
        *out = bundle;
    else
        gw_bundle_put(&bundle, NULL);
    return status;
}

void gw_bundle_put(gw_bundle **place, gw_bundle *bundle) {
    gw_bundle *old = *place;
    *place = bundle;
    if (bundle)
        bundle->holders++;
    if (!old || --old->holders > 0)
        return;
    for (size_t i = 0; i < old->count; i++) {
        free((void *)old->files[i].path);
        free((void *)old->files[i].content.bytes);
    }
    free(old);
}
