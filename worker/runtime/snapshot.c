#include "worker/runtime/snapshot.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/formats/safetensors.h"
#include "common/wire/digest.h"

gw_piece gw_snapshot_file(const gw_snapshot *snapshot, const char *name) {
    for (size_t i = 0; i < snapshot->count; i++)
        if (strcmp(snapshot->files[i].path, name) == 0)
            return snapshot->files[i].content;
    return (gw_piece){0};
}

static gw_status find_weights(const gw_snapshot *snapshot, gw_piece *values, gw_error *error) {
    gw_piece file = gw_snapshot_file(snapshot, GW_WEIGHTS_FILE);
    uint64_t header_bytes = 0;
    if (file.size >= sizeof header_bytes)
        memcpy(&header_bytes, file.bytes, sizeof header_bytes);
    if (header_bytes == 0 || header_bytes > file.size - sizeof header_bytes)
        return gw_fail(error, GW_INVALID, "the state needs " GW_WEIGHTS_FILE ", in that format");
    size_t skipped = sizeof header_bytes + header_bytes;
    *values = (gw_piece){file.bytes + skipped, file.size - skipped};
    return GW_OK;
}

gw_status gw_snapshot_digest(const gw_snapshot *snapshot, gw_sha256_text *digest, gw_error *error) {
    gw_piece values;
    GW_TRY(find_weights(snapshot, &values, error));
    return gw_sha256_text_of(values, digest, error);
}

static uint64_t fingerprint_of_file(const char *name, gw_reader content) {
    if (!gw_checkpoint_is_tensor_file(&(gw_checkpoint_file){name}))
        return 0;
    return gw_digest(content, gw_digest_memory(name, strlen(name), 0));
}

uint64_t gw_snapshot_fingerprint(gw_snapshot *snapshot) {
    if (snapshot->fingerprint)
        return snapshot->fingerprint;
    for (const gw_memory_file *file = snapshot->files; file < snapshot->files + snapshot->count;
         file++)
        snapshot->fingerprint += fingerprint_of_file(file->path, gw_reader_of(&file->content));
    return snapshot->fingerprint |= 1;
}

gw_status gw_snapshot_fingerprint_parts(const gw_file *parts, size_t count, uint64_t *fingerprint,
                                        gw_error *error) {
    bool has_weights = false;
    for (size_t i = 0; i < count; i++) {
        if (!parts[i].name || !parts[i].bytes || parts[i].size == 0)
            return gw_fail(error, GW_INVALID, "part %zu of the state is empty, or has no name", i);
        has_weights |= strcmp(parts[i].name, GW_WEIGHTS_FILE) == 0;
    }
    if (!has_weights)
        return gw_fail(error, GW_INVALID, "the state needs " GW_WEIGHTS_FILE);
    gw_piece *pieces;
    GW_TRY(GW_NEW(pieces, count, error));
    uint64_t sum = 0;
    for (size_t i = 0; i < count;) {
        const char *name = parts[i].name;
        gw_reader content = {.piece = &pieces[i]};
        for (; i < count && strcmp(parts[i].name, name) == 0; i++) {
            pieces[i] = (gw_piece){parts[i].bytes, parts[i].size};
            content.remaining += parts[i].size;
        }
        sum += fingerprint_of_file(name, content);
    }
    free(pieces);
    *fingerprint = sum | 1;
    return GW_OK;
}

static gw_status add(gw_snapshot *snapshot, const gw_file *file, gw_error *error) {
    const char *name = file->name ? file->name : "";
    if (gw_name_check(gw_checkpoint_base_name(name), error) != GW_OK ||
        strcmp(name, GW_CHECKPOINT_FILE) == 0 || gw_snapshot_file(snapshot, name).bytes)
        return gw_fail(
            error, GW_INVALID,
            "'%.100s' cannot name a file of the state: use letters, digits, '.', '_' and "
            "'-', each name once, and not " GW_CHECKPOINT_FILE,
            name);
    if (!file->bytes || file->size == 0)
        return gw_fail(error, GW_INVALID, "the state's file %s is empty", name);
    char *path = snapshot->names[snapshot->count];
    gw_format(path, sizeof snapshot->names[0], "%s", name);
    snapshot->files[snapshot->count++] = (gw_memory_file){path, {file->bytes, file->size}};
    return GW_OK;
}

static gw_status add_all(gw_snapshot *snapshot, const gw_file *files, size_t count,
                         gw_error *error) {
    if (count > GW_CHECKPOINT_FILE_LIMIT)
        return gw_fail(error, GW_INVALID, "the state has %zu files; the limit is %d", count,
                       GW_CHECKPOINT_FILE_LIMIT);
    for (size_t i = 0; i < count; i++)
        GW_TRY(add(snapshot, &files[i], error));
    return find_weights(snapshot, &(gw_piece){0}, error);
}

gw_status gw_snapshot_create(void (*release)(void *context), void *context, gw_snapshot **out,
                             gw_error *error) {
    gw_status status = GW_NEW(*out, 1, error);
    if (status == GW_OK)
        **out = (gw_snapshot){.release = release, .context = context, .holders = 1};
    else if (release)
        release(context);
    return status;
}

gw_status gw_snapshot_borrow(const gw_file *files, size_t count, void (*release)(void *context),
                             void *context, gw_snapshot **out, gw_error *error) {
    GW_TRY(gw_snapshot_create(release, context, out, error));
    gw_status status = add_all(*out, files, count, error);
    if (status != GW_OK)
        gw_snapshot_assign(out, NULL);
    return status;
}

gw_status gw_snapshot_copy(const gw_file *files, size_t count, gw_snapshot **out, gw_error *error) {
    GW_TRY(gw_snapshot_borrow(files, count, free, NULL, out, error));
    gw_snapshot *snapshot = *out;
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += files[i].size;
    uint8_t *next = snapshot->context = gw_allocate_aligned(size, error);
    if (!next) {
        gw_snapshot_assign(out, NULL);
        return gw_fail_within(error, "a copy of the state");
    }
    for (size_t i = 0; i < count; next += files[i++].size)
        snapshot->files[i].content.bytes = memcpy(next, files[i].bytes, files[i].size);
    return GW_OK;
}

void gw_snapshot_assign(gw_snapshot **place, gw_snapshot *snapshot) {
    gw_snapshot *old = *place;
    *place = snapshot;
    if (snapshot)
        snapshot->holders++;
    if (!old || --old->holders > 0)
        return;
    if (old->release)
        old->release(old->context);
    free(old);
}
