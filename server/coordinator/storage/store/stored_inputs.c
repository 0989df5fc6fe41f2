#include "server/coordinator/storage/store/stored_inputs.h"

#include <unistd.h>

#include "common/artifact/storage.h"
#include "common/base/memory.h"
#include "common/base/text.h"

static gw_store_key directory_of(const char *id) {
    return gw_key_in(GW_INPUT_KEYS, id);
}

static gw_store_key listing_key(const char *id) {
    return gw_key_in(directory_of(id).text, "listing");
}

gw_store_key gw_stored_input_data_key(const char *id) {
    return gw_key_in(directory_of(id).text, "data");
}

gw_status gw_stored_input_exists(const gw_store_access *access, const char *id, bool *exists,
                                 gw_error *error) {
    gw_s3_object object;
    GW_TRY_STORE(gw_s3_head(access->s3, listing_key(id).text, &object, error));
    *exists = object.exists && object.size > 0;
    return GW_OK;
}

typedef struct input_copy {
    const gw_store_access *access;
    const Gw__Input *input;
    gw_store_key key;
    int pin;
    gw_storage storage;
    gw_listing listing;
    gw_sha256 *digests;
    char *upload_id;
    gw_etag *parts;
    uint32_t part_count;
    uint8_t *buffer; /* for a part, and the piece that reaches beyond it */
} input_copy;

static gw_status put_part(input_copy *copy, size_t size, gw_error *error) {
    gw_s3 s3 = copy->access->s3;
    char *url;
    GW_TRY_STORE(gw_bucket_sign_part(s3.bucket, copy->key.text, copy->upload_id,
                                     copy->part_count + 1, &url, error));
    gw_status status = gw_s3_put_signed(s3.connection, url, (gw_piece){copy->buffer, size},
                                        &copy->parts[copy->part_count++], error);
    free(url);
    GW_TRY_STORE(status);
    return GW_OK;
}

static gw_status put_data(input_copy *copy, gw_error *error) {
    const gw_listing *listing = &copy->listing;
    size_t part_bytes = gw_s3_part_bytes(listing->bytes), filled = 0;
    GW_TRY(GW_NEW(copy->parts, GW_DIVIDE_UP(listing->bytes, part_bytes), error));
    GW_TRY(GW_NEW(copy->buffer, part_bytes + listing->piece_bytes, error));
    GW_TRY_STORE(gw_s3_begin_upload(copy->access->s3, copy->key.text, &copy->upload_id, error));
    for (uint32_t piece = 0; piece < listing->piece_count; piece++) {
        gw_piece read = {copy->buffer + filled, gw_piece_size(listing, piece)};
        GW_TRY(gw_storage_read(&copy->storage, piece, copy->buffer + filled, error));
        GW_TRY(gw_sha256_of(read, &copy->digests[piece], error));
        if ((filled += read.size) < part_bytes)
            continue;
        GW_TRY(put_part(copy, part_bytes, error));
        memmove(copy->buffer, copy->buffer + part_bytes, filled -= part_bytes);
    }
    if (filled > 0)
        GW_TRY(put_part(copy, filled, error));
    GW_TRY_STORE(gw_s3_complete_upload(copy->access->s3, copy->key.text, copy->upload_id,
                                       copy->parts, copy->part_count, error));
    return GW_OK;
}

/* An empty listing comes first, so that whatever a crash leaves is found by listing objects. */
static gw_status write_input(input_copy *copy, const gw_cache *cache, gw_error *error) {
    const Gw__Input *input = copy->input;
    gw_path directory;
    gw_sha256_text id;
    GW_TRY(gw_cache_admit(cache, input->id, input->bytes, &copy->pin, error));
    GW_TRY(gw_cache_path(cache, input->id, &directory, error));
    GW_TRY(
        gw_storage_scan(&copy->storage, directory.text, (gw_selection){0}, &copy->listing, error));
    GW_TRY(GW_NEW(copy->digests, copy->listing.piece_count, error));
    GW_TRY(gw_store_put_text(copy->access, listing_key(input->id).text, "", error));
    if (copy->listing.bytes > 0)
        GW_TRY(put_data(copy, error));
    GW_TRY(gw_listing_identify(&copy->listing, copy->digests, &id, error));
    if (strcmp(id.text, input->id) != 0)
        return gw_fail(error, GW_INVALID,
                       "the coordinator's copy of %s is damaged: submit the job again", input->key);
    GW_TRY_STORE(
        gw_s3_put(copy->access->s3, listing_key(input->id).text, copy->listing.packed, error));
    return GW_OK;
}

gw_status gw_stored_input_write(const gw_store_access *access, const gw_cache *cache,
                                const Gw__Input *input, gw_error *error) {
    input_copy copy = {access, input, gw_stored_input_data_key(input->id), -1, GW_STORAGE_INIT};
    gw_status status = write_input(&copy, cache, error);
    gw_storage_close(&copy.storage);
    gw_listing_free(&copy.listing);
    if (copy.pin >= 0)
        close(copy.pin);
    free(copy.digests);
    free(copy.upload_id);
    free(copy.parts);
    free(copy.buffer);
    return status;
}

gw_status gw_stored_input_read_listing(const gw_store_access *access, const char *id,
                                       gw_listing *listing, gw_error *error) {
    gw_s3_object object;
    uint8_t *bytes;
    GW_TRY_STORE(gw_s3_get(access->s3, listing_key(id).text, GW_LISTING_LIMIT_BYTES, &object,
                           &bytes, error));
    gw_status status =
        object.exists && object.size > 0
            ? gw_listing_unpack(listing, gw_reader_of(&(gw_piece){bytes, object.size}), error)
            : gw_fail(error, GW_INVALID, "the store does not have this: submit the job again");
    free(bytes);
    return status;
}

gw_status gw_stored_input_remove(const gw_store_access *access, const char *id, gw_error *error) {
    GW_TRY(gw_store_abort_uploads(access, gw_stored_input_data_key(id).text, error));
    return gw_store_delete_tree(access, directory_of(id).text, error);
}

gw_status gw_stored_inputs_each(const gw_store_access *access,
                                gw_status (*visit)(void *context, const char *id, gw_error *),
                                void *context, gw_error *error) {
    gw_s3_listing listing;
    gw_status status = gw_store_list(access, GW_INPUT_KEYS "/", &listing, error);
    for (size_t i = 0; status == GW_OK && i < listing.count; i++) {
        const char *path = listing.entries[i].key + strlen(GW_INPUT_KEYS "/");
        char id[GW_ARTIFACT_NAME_BYTES];
        gw_format(id, sizeof id, "%.*s", (int)strcspn(path, "/"), path);
        if (gw_sha256_is_text(id))
            status = visit(context, id, error);
    }
    gw_s3_listing_free(&listing);
    return status;
}
