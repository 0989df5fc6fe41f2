/* The objects below s3://BUCKET/PREFIX, for a process that has credentials. Every key here is
 * relative to that prefix, and may hold any UTF-8. Requests block, and fail as connection.h says.
 */
#pragma once

#include "common/base/numbers.h"
#include "common/s3/connection.h"

#define GW_S3_KEY_BYTES 1025
#define GW_S3_PART_LIMIT 10000

/* The endpoint, the region, the credentials and the store's clock. Any thread may use it. */
typedef struct gw_bucket gw_bucket;

/* Reads the standard AWS variables and files, and sends nothing. */
gw_status gw_bucket_open(const char *url, gw_bucket **bucket, gw_error *error);
void gw_bucket_close(gw_bucket *bucket);

/* "s3://BUCKET/PREFIX", without a slash at the end. */
const char *gw_bucket_url(const gw_bucket *bucket);

/* One thread's access to a bucket. It owns neither. */
typedef struct gw_s3 {
    gw_bucket *bucket;
    gw_s3_connection *connection;
} gw_s3;

/* Tries every kind of request below on objects whose keys begin with `scratch`, and removes them.
 * Names a missing bucket, a wrong key, a missing permission, and a store that ignores conditions.
 */
gw_status gw_s3_check(gw_s3 s3, const char *scratch, gw_error *error);

typedef struct gw_s3_object {
    bool exists;
    bool is_ours; /* Gradwire wrote it: whatever is written here gets a mark in its metadata */
    uint64_t size;
    gw_etag etag;
} gw_s3_object;

/* An object that does not exist is no fault. */
gw_status gw_s3_head(gw_s3 s3, const char *key, gw_s3_object *object, gw_error *error);

/* Gives the bytes and a NUL after them, for the caller to free; NULL if it does not exist. One that
 * is larger than `most_bytes` is GW_INVALID. */
gw_status gw_s3_get(gw_s3 s3, const char *key, size_t most_bytes, gw_s3_object *object,
                    uint8_t **bytes, gw_error *error);
gw_status gw_s3_get_range(gw_s3 s3, const char *key, uint64_t offset, size_t size, uint8_t *bytes,
                          gw_error *error);
gw_status gw_s3_put(gw_s3 s3, const char *key, gw_piece body, gw_error *error);

/* Writes only if the object's version is `*etag`, or if that is empty and there is no such object.
 * Then it sets `*etag` to the new version. A condition that does not hold is no fault. A write
 * whose answer was lost, and which is found to be there when it is tried again, counts as written.
 */
gw_status gw_s3_put_if(gw_s3 s3, const char *key, gw_piece body, gw_etag *etag, bool *is_written,
                       gw_error *error);

/* These take any size, in bounded memory. `put_file` sends the bytes that the file has when it is
 * opened. `get_file` replaces `path` at once with a private file, or leaves it if there is no
 * such object. The copy of an object that is not ours does not become ours. */
gw_status gw_s3_put_file(gw_s3 s3, const char *key, const char *path, gw_error *error);
gw_status gw_s3_get_file(gw_s3 s3, const char *key, const char *path, gw_error *error);
gw_status gw_s3_copy(gw_s3 s3, const char *from, const char *to, gw_error *error);

/* With an `etag`, a store that has conditional deletes leaves any other version. Neither that nor a
 * missing object is a fault. */
gw_status gw_s3_delete(gw_s3 s3, const char *key, const gw_etag *etag, gw_error *error);

typedef struct gw_s3_entry {
    char *key;       /* a directory's ends with a slash */
    uint64_t size;   /* of an object */
    gw_etag etag;    /* likewise */
    char *upload_id; /* of an unfinished upload */
} gw_s3_entry;

typedef struct gw_s3_listing {
    gw_s3_entry *entries; /* in the order of their keys' bytes */
    size_t count, capacity;
} gw_s3_listing;

/* Both read all pages, and refuse more than a million entries. Free the listing in any case.
 * MinIO lists uploads only for a prefix that is their whole key. */
gw_status gw_s3_list(gw_s3 s3, const char *prefix, bool is_recursive, gw_s3_listing *listing,
                     gw_error *error);
gw_status gw_s3_list_uploads(gw_s3 s3, const char *prefix, gw_s3_listing *listing, gw_error *error);
void gw_s3_listing_free(gw_s3_listing *listing);

/* ---- Uploads in parts, which are numbered from 1 ---- */

/* The size of all parts of an object but its last: 8 MiB, or more if there would be too many. */
uint64_t gw_s3_part_bytes(uint64_t object_bytes);

/* The caller frees `*upload_id`. Aborting an upload that is gone is no fault. */
gw_status gw_s3_begin_upload(gw_s3 s3, const char *key, char **upload_id, gw_error *error);
gw_status gw_s3_complete_upload(gw_s3 s3, const char *key, const char *upload_id,
                                const gw_etag *parts, size_t part_count, gw_error *error);
gw_status gw_s3_abort_upload(gw_s3 s3, const char *key, const char *upload_id, gw_error *error);

/* URLs for connection.h, which hold for an hour or until the credentials end. The caller frees
 * them. These never block, so a network thread may call them: they use the credentials, the region
 * and the clock as the latest requests have left them. */
gw_status gw_bucket_sign_part(gw_bucket *bucket, const char *key, const char *upload_id,
                              uint32_t part, char **url, gw_error *error);
gw_status gw_bucket_sign_get(gw_bucket *bucket, const char *key, char **url, gw_error *error);
