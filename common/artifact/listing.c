#include "common/artifact/listing.h"

#include <limits.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/rpc/message.h"

/* Pieces should be many, to keep a ring busy, and large, since each costs some messages. */
#define LEAST_PIECE_BYTES (128 * GW_KIB)
#define USUAL_PIECE_BYTES GW_MIB /* beyond it they only cost memory */
#define WANTED_PIECES 256

static const char *path_fault(const char *path) {
    if (path[0] == '/')
        return "is absolute";
    if (strlen(path) > GW_ENTRY_PATH_LIMIT)
        return "is longer than 1,024 bytes";
    for (const char *name = path;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") >= length)
            return "has a part that is empty, '.' or '..'";
        if (length > NAME_MAX)
            return "has a name of over 255 bytes";
        name += length;
        if (!*name)
            return NULL;
    }
}

gw_status gw_listing_add(gw_listing *listing, gw_entry entry, gw_error *error) {
    const char *fault = path_fault(entry.path);
    if (fault)
        return gw_fail(error, GW_INVALID, "the path '%.200s' %s", entry.path, fault);
    if ((unsigned)entry.kind > GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY ||
        (entry.kind == GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY && entry.size > 0))
        return gw_fail(error, GW_INVALID, "'%.200s' is neither a file nor a directory", entry.path);
    if (listing->count == GW_ENTRY_LIMIT)
        return gw_fail(error, GW_INVALID, "it has over %d files: pack them into archives",
                       GW_ENTRY_LIMIT);
    if (entry.size > GW_ARTIFACT_LIMIT_BYTES - listing->bytes)
        return gw_fail(error, GW_INVALID, "with '%.200s' it is over the limit of %s", entry.path,
                       gw_bytes_text(GW_ARTIFACT_LIMIT_BYTES).text);
    GW_TRY(
        gw_reserve(&listing->entries, &listing->capacity, listing->count + 1, sizeof entry, error));
    entry.path = gw_duplicate(entry.path, strlen(entry.path) + 1, 1, error);
    if (!entry.path)
        return GW_EXHAUSTED;
    listing->entries[listing->count++] = entry;
    listing->bytes += entry.size;
    listing->file_count += entry.kind != GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY;
    return GW_OK;
}

/* With "/" lowest, all that lies under a path comes right after it. */
static int compare_entries(const void *first, const void *second) {
    const unsigned char *a = (const unsigned char *)((const gw_entry *)first)->path;
    const unsigned char *b = (const unsigned char *)((const gw_entry *)second)->path;
    for (; *a && *a == *b; a++)
        b++;
    return (*a == '/' ? 1 : *a * 2) - (*b == '/' ? 1 : *b * 2);
}

/* Small files share pieces. A file of a piece's size or more has its own, so that they are
 * aligned. */
static gw_status cut(gw_listing *listing, gw_error *error) {
    uint64_t *offsets, size = listing->piece_bytes;
    GW_TRY(GW_NEW(offsets, listing->bytes / size + 2 * listing->count + 2, error));
    listing->piece_offsets = offsets;
    for (size_t i = 0; i < listing->count; i++) {
        const gw_entry *entry = &listing->entries[i];
        uint64_t end = entry->offset + entry->size;
        if (entry->size >= size && *offsets < entry->offset)
            *++offsets = entry->offset;
        for (; end - *offsets >= size; offsets++)
            offsets[1] = offsets[0] + size;
        if ((entry->size >= size || i + 1 == listing->count) && *offsets < end)
            *++offsets = end;
    }
    listing->piece_count = (uint32_t)(offsets - listing->piece_offsets);
    return GW_OK;
}

static gw_status lay_out(gw_listing *listing, gw_error *error) {
    for (size_t i = 1; i < listing->count; i++) {
        gw_entry *entry = &listing->entries[i], *before = entry - 1;
        size_t length = strlen(before->path);
        if (strncmp(entry->path, before->path, length) == 0 &&
            (entry->path[length] == '/' || !entry->path[length]))
            return gw_fail(error, GW_INVALID, "the path '%.200s' is there twice", before->path);
        if (compare_entries(before, entry) > 0)
            return gw_fail(error, GW_INVALID, "the path '%.200s' is out of order", entry->path);
        entry->offset = before->offset + before->size;
    }
    return cut(listing, error);
}

static gw_status make_packed(gw_listing *listing, size_t size, uint8_t **bytes, gw_error *error) {
    if (size > GW_LISTING_LIMIT_BYTES)
        return gw_fail(error, GW_INVALID, "its list of paths is over %s",
                       gw_bytes_text(GW_LISTING_LIMIT_BYTES).text);
    GW_TRY(GW_NEW(*bytes, size, error));
    listing->packed = (gw_piece){*bytes, size};
    return GW_OK;
}

static gw_status pack(gw_listing *listing, Gw__Entry *entries, Gw__Entry **pointers,
                      gw_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        const gw_entry *entry = &listing->entries[i];
        gw__entry__init(pointers[i] = &entries[i]);
        entries[i].path = (ProtobufCBinaryData){strlen(entry->path), (uint8_t *)entry->path};
        entries[i].size = entry->size;
        entries[i].kind = entry->kind;
    }
    Gw__Listing message = GW__LISTING__INIT;
    message.piece_bytes = listing->piece_bytes;
    message.entries = pointers;
    message.n_entries = listing->count;
    uint8_t *bytes;
    GW_TRY(make_packed(listing, gw__listing__get_packed_size(&message), &bytes, error));
    gw__listing__pack(&message, bytes);
    return GW_OK;
}

gw_status gw_listing_finish(gw_listing *listing, gw_error *error) {
    if (listing->count > 0)
        qsort(listing->entries, listing->count, sizeof(gw_entry), compare_entries);
    listing->piece_bytes = LEAST_PIECE_BYTES;
    while (listing->piece_bytes < USUAL_PIECE_BYTES &&
           listing->bytes / listing->piece_bytes >= 2UL * WANTED_PIECES)
        listing->piece_bytes *= 2;
    if (listing->bytes > USUAL_PIECE_BYTES * GW_FULL_PIECE_LIMIT)
        listing->piece_bytes = GW_PIECE_LIMIT_BYTES;
    GW_TRY(lay_out(listing, error));
    Gw__Entry *entries = NULL, **pointers = NULL;
    bool packed = GW_NEW(entries, listing->count, error) == GW_OK &&
                  GW_NEW(pointers, listing->count, error) == GW_OK &&
                  pack(listing, entries, pointers, error) == GW_OK;
    free(entries);
    free(pointers);
    return packed ? GW_OK : gw_error_status(error);
}

static gw_status adopt(gw_listing *listing, const Gw__Listing *message, gw_error *error) {
    for (size_t i = 0; i < message->n_entries; i++) {
        const Gw__Entry *entry = message->entries[i];
        char path[GW_ENTRY_PATH_LIMIT + 2] = "";
        size_t length = GW_MIN(entry->path.len, sizeof path - 1);
        if (length > 0)
            memcpy(path, entry->path.data, length);
        if (strlen(path) < length)
            return gw_fail(error, GW_INVALID, "the path '%.200s' has a zero byte", path);
        GW_TRY(gw_listing_add(listing, (gw_entry){path, entry->kind, .size = entry->size}, error));
    }
    if (message->piece_bytes)
        listing->piece_bytes = message->piece_bytes;
    return GW_OK;
}

static uint64_t take_varint(gw_piece bytes, size_t *at) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && *at < bytes.size; shift += 7) {
        value |= (uint64_t)(bytes.bytes[*at] & 0x7f) << shift;
        if (bytes.bytes[(*at)++] < 0x80)
            break;
    }
    return value;
}

/* The protobuf field that begins at `start`. Whether it is well formed is for gw_unpack to say. */
static gw_piece field_at(gw_piece message, size_t start) {
    size_t at = start;
    uint64_t type = take_varint(message, &at) & 7;
    uint64_t rest = type == PROTOBUF_C_WIRE_TYPE_64BIT   ? 8
                    : type == PROTOBUF_C_WIRE_TYPE_32BIT ? 4
                                                         : take_varint(message, &at);
    if (type != PROTOBUF_C_WIRE_TYPE_VARINT)
        at += GW_MIN(rest, message.size - at);
    return (gw_piece){message.bytes + start, at - start};
}

/* Each field is a Listing by itself. Decoded all at once, they would take four times their size. */
gw_status gw_listing_unpack(gw_listing *listing, gw_reader packed, gw_error *error) {
    uint8_t *bytes;
    GW_TRY(make_packed(listing, packed.remaining, &bytes, error));
    gw_reader_take(&packed, bytes, packed.remaining);
    for (size_t start = 0; start < listing->packed.size;) {
        gw_piece field = field_at(listing->packed, start);
        gw_arena arena;
        gw_arena_init(&arena);
        const Gw__Listing *message =
            gw_unpack(gw_reader_of(&field), &gw__listing__descriptor, &arena, NULL, error);
        gw_status status = message ? adopt(listing, message, error) : GW_INVALID;
        gw_arena_clear(&arena);
        GW_TRY(status);
        start += field.size;
    }
    if (listing->piece_bytes < LEAST_PIECE_BYTES || listing->piece_bytes > GW_PIECE_LIMIT_BYTES ||
        listing->piece_bytes % LEAST_PIECE_BYTES != 0 ||
        listing->bytes > (uint64_t)listing->piece_bytes * GW_FULL_PIECE_LIMIT)
        return gw_fail(error, GW_INVALID, "its pieces of %u bytes are too large, small or many",
                       listing->piece_bytes);
    return lay_out(listing, error);
}

void gw_listing_free(gw_listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        free(listing->entries[i].path);
    free(listing->entries);
    free(listing->piece_offsets);
    free((void *)listing->packed.bytes);
    *listing = (gw_listing){0};
}

const char *gw_listing_difference(const gw_listing *a, const gw_listing *b) {
    size_t common = GW_MIN(a->count, b->count);
    for (size_t i = 0; i < common; i++) {
        const gw_entry *ours = &a->entries[i], *theirs = &b->entries[i];
        int order = compare_entries(ours, theirs);
        bool one_is_a_directory = (ours->kind == GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY) !=
                                  (theirs->kind == GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY);
        if (order != 0 || ours->size != theirs->size || one_is_a_directory)
            return (order < 0 ? ours : theirs)->path;
    }
    return a->count == b->count ? NULL : (a->count > common ? a : b)->entries[common].path;
}

const gw_entry *gw_listing_find(const gw_listing *listing, const char *path) {
    if (listing->count == 0)
        return NULL;
    return bsearch(&(gw_entry){.path = (char *)path}, listing->entries, listing->count,
                   sizeof(gw_entry), compare_entries);
}

const gw_entry *gw_listing_entry_at(const gw_listing *listing, uint64_t offset) {
    GW_ASSERT(offset < listing->bytes);
    size_t low = 0, high = listing->count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (listing->entries[middle].offset + listing->entries[middle].size <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &listing->entries[low];
}

gw_piece_label gw_piece_label_of(const gw_listing *listing, uint32_t piece) {
    const gw_entry *first = gw_piece_entry(listing, piece);
    const gw_entry *last = gw_listing_entry_at(listing, gw_piece_offset(listing, piece + 1) - 1);
    gw_piece_label label;
    if (first == last)
        gw_format(label.text, sizeof label.text, "%.200s", first->path);
    else
        gw_format(label.text, sizeof label.text, "one of the files from %.100s to %.100s",
                  first->path, last->path);
    return label;
}

gw_status gw_listing_identify(const gw_listing *listing, const gw_sha256 *digests,
                              gw_sha256_text *id, gw_error *error) {
    gw_hasher hasher = gw_hasher_begin();
    uint64_t header[] = {listing->piece_bytes, listing->count};
    gw_hasher_add(&hasher, header, sizeof header);
    for (size_t i = 0; i < listing->count; i++) {
        const gw_entry *entry = &listing->entries[i];
        uint64_t facts[] = {entry->size, entry->kind};
        gw_hasher_add(&hasher, entry->path, strlen(entry->path) + 1);
        gw_hasher_add(&hasher, facts, sizeof facts);
    }
    gw_hasher_add(&hasher, digests, listing->piece_count * sizeof *digests);
    gw_sha256 digest;
    GW_TRY(gw_hasher_end(&hasher, &digest, error));
    *id = gw_sha256_format(&digest);
    return GW_OK;
}
