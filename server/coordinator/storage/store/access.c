#include "server/coordinator/storage/store/access.h"

#include <stdlib.h>
#include <string.h>

enum {
    ATTEMPTS = 4,
    STALL_MS = 10000
};

gw_status gw_store_access_open(gw_store_access *access, const gw_store_access *model,
                               gw_error *error) {
    *access = *model;
    access->s3.connection = NULL;
    return gw_s3_connection_create((gw_s3_limits){ATTEMPTS, STALL_MS, model->is_cancelled},
                                   &access->s3.connection, error);
}

void gw_store_access_close(gw_store_access *access) {
    gw_s3_connection_destroy(access->s3.connection);
    access->s3.connection = NULL;
}

gw_status gw_store_confirm(const gw_store_access *access, gw_error *error) {
    return gw_lease_keeper_confirm(access->lease, access->term, access->is_cancelled, error);
}

gw_status gw_store_put_text(const gw_store_access *access, const char *key, const char *text,
                            gw_error *error) {
    GW_TRY(gw_store_confirm(access, error));
    GW_TRY_STORE(
        gw_s3_put(access->s3, key, (gw_piece){(const uint8_t *)text, strlen(text)}, error));
    return GW_OK;
}

gw_status gw_store_delete_if_ours(const gw_store_access *access, const char *key, gw_error *error) {
    gw_s3_object object;
    GW_TRY_STORE(gw_s3_head(access->s3, key, &object, error));
    if (!object.exists || !object.is_ours)
        return GW_OK;
    GW_TRY(gw_store_confirm(access, error));
    GW_TRY_STORE(gw_s3_delete(access->s3, key, &object.etag, error));
    return GW_OK;
}

gw_status gw_store_copy(const gw_store_access *access, const char *from, const char *to,
                        gw_error *error) {
    GW_TRY(gw_store_confirm(access, error));
    GW_TRY_STORE(gw_s3_copy(access->s3, from, to, error));
    return GW_OK;
}

static gw_status put_found(const gw_store_access *access, const FTSENT *found, const char *key,
                           struct timespec since, gw_error *error) {
    GW_TRY(gw_walk_check(found, error));
    if (found->fts_info != FTS_F || gw_time_precedes(found->fts_statp->st_mtim, since))
        return GW_OK;
    GW_TRY(gw_store_confirm(access, error));
    GW_TRY_STORE(gw_s3_put_file(access->s3, key, found->fts_path, error));
    return GW_OK;
}

/* So a job's TensorBoard events are read after its metrics.jsonl, and have all of its steps. */
static int by_name(const FTSENT **one, const FTSENT **other) {
    return strcmp((*one)->fts_name, (*other)->fts_name);
}

gw_status gw_store_put_tree(const gw_store_access *access, const char *directory, const char *key,
                            struct timespec since, gw_error *error) {
    if (!gw_path_exists(directory))
        return GW_OK;
    FTS *tree = fts_open((char *[]){(char *)directory, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    if (!tree)
        return gw_fail_on_path(error, "read", directory);
    gw_status status = GW_OK;
    for (FTSENT *found; status == GW_OK && (found = fts_read(tree));) {
        const char *path = found->fts_path + strlen(directory);
        if (found->fts_name[0] == '.' && strstr(found->fts_name, ".gradwire-"))
            fts_set(tree, found, FTS_SKIP);
        else
            status = put_found(access, found, gw_key_in(key, path + (path[0] == '/')).text, since,
                               error);
    }
    fts_close(tree);
    return status;
}

gw_status gw_store_list(const gw_store_access *access, const char *prefix, gw_s3_listing *listing,
                        gw_error *error) {
    *listing = (gw_s3_listing){0};
    GW_TRY_STORE(gw_s3_list(access->s3, prefix, true, listing, error));
    return GW_OK;
}

static int compare_key(const void *key, const void *entry) {
    return strcmp(key, ((const gw_s3_entry *)entry)->key);
}

const gw_s3_entry *gw_store_find(const gw_s3_listing *listing, const char *key) {
    return listing->count
               ? bsearch(key, listing->entries, listing->count, sizeof(gw_s3_entry), compare_key)
               : NULL;
}

static gw_status abort_listed(const gw_store_access *access, const char *prefix, bool is_whole_key,
                              gw_s3_listing *uploads, gw_error *error) {
    GW_TRY_STORE(gw_s3_list_uploads(access->s3, prefix, uploads, error));
    for (size_t i = 0; i < uploads->count; i++) {
        const gw_s3_entry *upload = &uploads->entries[i];
        if (is_whole_key && strcmp(upload->key, prefix) != 0)
            continue;
        GW_TRY(gw_store_confirm(access, error));
        GW_TRY_STORE(gw_s3_abort_upload(access->s3, upload->key, upload->upload_id, error));
    }
    return GW_OK;
}

gw_status gw_store_abort_uploads(const gw_store_access *access, const char *key, gw_error *error) {
    gw_s3_listing uploads = {0};
    gw_status status = abort_listed(access, key, true, &uploads, error);
    gw_s3_listing_free(&uploads);
    return status;
}

static gw_status delete_listed(const gw_store_access *access, const char *prefix,
                               gw_s3_listing *uploads, gw_s3_listing *objects, gw_error *error) {
    GW_TRY(abort_listed(access, prefix, false, uploads, error));
    GW_TRY(gw_store_list(access, prefix, objects, error));
    for (size_t i = objects->count; i-- > 0;)
        GW_TRY(gw_store_delete_if_ours(access, objects->entries[i].key, error));
    return GW_OK;
}

gw_status gw_store_delete_tree(const gw_store_access *access, const char *key, gw_error *error) {
    gw_s3_listing uploads = {0}, objects = {0};
    gw_status status = delete_listed(access, gw_key_in(key, "").text, &uploads, &objects, error);
    gw_s3_listing_free(&uploads);
    gw_s3_listing_free(&objects);
    return status;
}
