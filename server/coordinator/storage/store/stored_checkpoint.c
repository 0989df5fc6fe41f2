#include "server/coordinator/storage/store/stored_checkpoint.h"

#include <string.h>

#include "common/base/memory.h"

#define LIST_LIMIT_BYTES ((size_t)GW_CHECKPOINT_FILE_LIMIT * GW_S3_KEY_BYTES)

gw_status gw_stored_checkpoint_read(const gw_store_access *access, const char *directory,
                                    gw_checkpoint *checkpoint, char **text, bool *is_ours,
                                    gw_error *error) {
    gw_s3_object object;
    uint8_t *bytes;
    *checkpoint = (gw_checkpoint){0};
    GW_TRY_STORE(gw_s3_get(access->s3, gw_key_in(directory, GW_CHECKPOINT_FILE).text, 64 * GW_MIB,
                           &object, &bytes, error));
    if (!object.exists)
        return gw_fail(error, GW_INVALID, "it has no " GW_CHECKPOINT_FILE);
    gw_status status = gw_checkpoint_parse(checkpoint, (gw_piece){bytes, object.size}, error);
    if (is_ours)
        *is_ours = object.is_ours;
    if (status == GW_OK && text)
        *text = (char *)bytes;
    else
        free(bytes);
    return status;
}

/* The list has a name on each line. */
static gw_status put_list(const gw_store_access *access, const char *directory,
                          const gw_checkpoint *checkpoint, gw_error *error) {
    char *text;
    size_t size = 1;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        size += strlen(checkpoint->files[i].name) + 1;
    GW_TRY(GW_NEW(text, size, error));
    char *end = text;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        end = stpcpy(stpcpy(end, checkpoint->files[i].name), "\n");
    gw_status status =
        gw_store_put_text(access, gw_key_in(directory, GW_UNFINISHED_FILE).text, text, error);
    free(text);
    return status;
}

static gw_status delete_listed(const gw_store_access *access, const char *directory, char *names,
                               gw_error *error) {
    gw_s3_object metadata;
    GW_TRY_STORE(
        gw_s3_head(access->s3, gw_key_in(directory, GW_CHECKPOINT_FILE).text, &metadata, error));
    for (char *rest, *name = strtok_r(names, "\n", &rest); name;
         name = strtok_r(NULL, "\n", &rest)) {
        gw_store_key key = gw_key_in(directory, name);
        GW_TRY(gw_store_abort_uploads(access, key.text, error));
        if (!metadata.exists)
            GW_TRY(gw_store_delete_if_ours(access, key.text, error));
    }
    return gw_store_delete_if_ours(access, gw_key_in(directory, GW_UNFINISHED_FILE).text, error);
}

gw_status gw_stored_checkpoint_abandon(const gw_store_access *access, const char *directory,
                                       gw_error *error) {
    gw_s3_object list;
    uint8_t *names;
    GW_TRY_STORE(gw_s3_get(access->s3, gw_key_in(directory, GW_UNFINISHED_FILE).text,
                           LIST_LIMIT_BYTES, &list, &names, error));
    gw_status status = list.exists && list.is_ours
                           ? delete_listed(access, directory, (char *)names, error)
                           : GW_OK;
    free(names);
    return status;
}

gw_status gw_stored_checkpoint_remove(const gw_store_access *access, const char *directory,
                                      const gw_checkpoint *checkpoint, gw_error *error) {
    GW_TRY(put_list(access, directory, checkpoint, error));
    GW_TRY(gw_store_delete_if_ours(access, gw_key_in(directory, GW_CHECKPOINT_FILE).text, error));
    return gw_stored_checkpoint_abandon(access, directory, error);
}

gw_status gw_store_find_free_directory(const gw_store_access *access, const char *stem,
                                       bool needs_number, gw_store_key *directory,
                                       gw_error *error) {
    for (unsigned number = needs_number, is_taken = true; is_taken; number++) {
        gw_s3_listing listing = {0};
        gw_format(directory->text, sizeof directory->text, number ? "%s-%u" : "%s", stem, number);
        gw_status status =
            gw_s3_list(access->s3, gw_key_in(directory->text, "").text, false, &listing, error);
        is_taken = listing.count > 0;
        gw_s3_listing_free(&listing);
        GW_TRY_STORE(status);
    }
    return GW_OK;
}

static bool is_metadata(const gw_s3_entry *entry, const char *directory) {
    return strcmp(entry->key + strlen(directory) + 1, GW_CHECKPOINT_FILE) == 0;
}

static gw_status move_listed(const gw_store_access *access, const gw_s3_listing *listing,
                             const char *from, const char *to, gw_error *error) {
    const gw_s3_entry *first = listing->entries, *end = first + listing->count;
    for (int metadata = 0; metadata <= 1; metadata++)
        for (const gw_s3_entry *each = first; each < end; each++)
            if (is_metadata(each, from) == metadata)
                GW_TRY(gw_store_copy(access, each->key,
                                     gw_key_in(to, each->key + strlen(from) + 1).text, error));
    for (int metadata = 1; metadata >= 0; metadata--) {
        for (const gw_s3_entry *each = first; each < end; each++) {
            if (is_metadata(each, from) != metadata)
                continue;
            GW_TRY(gw_store_confirm(access, error));
            GW_TRY_STORE(gw_s3_delete(access->s3, each->key, &each->etag, error));
        }
    }
    return GW_OK;
}

gw_status gw_stored_checkpoint_move(const gw_store_access *access, const char *from, const char *to,
                                    gw_error *error) {
    gw_s3_listing listing;
    gw_status status = gw_store_list(access, gw_key_in(from, "").text, &listing, error);
    if (status == GW_OK && listing.count > 0)
        status = move_listed(access, &listing, from, to, error);
    gw_s3_listing_free(&listing);
    return status;
}

static gw_status remove_if_ours(const gw_store_access *access, const char *directory,
                                gw_error *error) {
    gw_checkpoint earlier;
    bool is_ours = false;
    gw_status status =
        gw_stored_checkpoint_read(access, directory, &earlier, NULL, &is_ours, error);
    if (status == GW_OK && is_ours)
        status = gw_stored_checkpoint_remove(access, directory, &earlier, error);
    else if (status != GW_FAILED)
        status = gw_stored_checkpoint_abandon(access, directory, error);
    gw_checkpoint_free(&earlier);
    return status;
}

static gw_status move_colliding(const gw_store_access *access, const char *directory,
                                const gw_s3_listing *present, const gw_checkpoint *checkpoint,
                                const char *reason, gw_error *error) {
    gw_s3_entry entries[GW_CHECKPOINT_FILE_LIMIT + 1];
    gw_s3_listing colliding = {entries};
    for (size_t i = 0; i <= checkpoint->file_count; i++) {
        const char *name =
            i < checkpoint->file_count ? checkpoint->files[i].name : GW_CHECKPOINT_FILE;
        const gw_s3_entry *found = gw_store_find(present, gw_key_in(directory, name).text);
        if (found)
            entries[colliding.count++] = *found;
    }
    if (colliding.count == 0)
        return GW_OK;
    gw_store_key stem, aside;
    gw_format(stem.text, sizeof stem.text, "%s.%s", directory, reason);
    GW_TRY(gw_store_find_free_directory(access, stem.text, false, &aside, error));
    return move_listed(access, &colliding, directory, aside.text, error);
}

static gw_status make_way(const gw_store_access *access, const char *directory,
                          const gw_checkpoint *checkpoint, const char *reason,
                          gw_s3_listing *present, gw_error *error) {
    GW_TRY(gw_store_list(access, gw_key_in(directory, "").text, present, error));
    if (present->count == 0)
        return GW_OK;
    gw_s3_listing_free(present);
    GW_TRY(remove_if_ours(access, directory, error));
    GW_TRY(gw_store_list(access, gw_key_in(directory, "").text, present, error));
    return move_colliding(access, directory, present, checkpoint, reason, error);
}

gw_status gw_stored_checkpoint_prepare(const gw_store_access *access, const char *directory,
                                       const gw_checkpoint *checkpoint, const char *reason,
                                       gw_error *error) {
    gw_s3_listing present = {0};
    gw_status status = make_way(access, directory, checkpoint, reason, &present, error);
    gw_s3_listing_free(&present);
    return status == GW_OK ? put_list(access, directory, checkpoint, error) : status;
}

/* A list that stays behind does no harm, and the next pruning removes it. */
gw_status gw_stored_checkpoint_commit(const gw_store_access *access, const char *directory,
                                      const char *metadata, gw_error *error) {
    gw_piece text = {(const uint8_t *)metadata, strlen(metadata)};
    gw_store_key key = gw_key_in(directory, GW_CHECKPOINT_FILE);
    bool is_written;
    gw_error unused;
    GW_TRY(gw_store_confirm(access, error));
    GW_TRY_STORE(gw_s3_put_if(access->s3, key.text, text, &(gw_etag){""}, &is_written, error));
    if (!is_written)
        return gw_fail(error, GW_FAILED, "something else has written %s/%s",
                       gw_bucket_url(access->s3.bucket), key.text);
    gw_s3_delete(access->s3, gw_key_in(directory, GW_UNFINISHED_FILE).text, NULL, &unused);
    return GW_OK;
}
