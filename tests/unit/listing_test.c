/* Manifests as a peer might send them. */
#include "common/artifact/listing.h"

#include "tests/support/check.h"

#define PIECE (128 * GW_KIB)

static gw_listing listing;

int tear_down(void **state) {
    gw_listing_free(&listing);
    return 0;
}

typedef struct file {
    const char *path;
    uint64_t size;
    size_t path_bytes; /* if not its length */
} file;

static gw_status receive(uint32_t piece_bytes, const file *files) {
    Gw__Entry entries[8], *pointers[8];
    Gw__Listing message = GW__LISTING__INIT;
    message.piece_bytes = piece_bytes;
    message.entries = pointers;
    for (; files->path; files++) {
        Gw__Entry *entry = pointers[message.n_entries] = &entries[message.n_entries];
        message.n_entries++;
        gw__entry__init(entry);
        entry->path = (ProtobufCBinaryData){GW_MAX(files->path_bytes, strlen(files->path)),
                                            (uint8_t *)files->path};
        entry->size = files->size;
    }
    uint8_t bytes[4096];
    gw_listing_free(&listing);
    return gw_listing_unpack(
        &listing, gw_reader_of(&(gw_piece){bytes, gw__listing__pack(&message, bytes)}), &error);
}

#define FILES(...) ((const file[]){__VA_ARGS__, {0}})

TEST(a_path_that_could_leave_the_directory_is_refused) {
    static const char *const paths[] = {"..",    "../a", "a/../../b", "a/..", ".",
                                        "a/./b", "a//b", "a/",        ""};
    for (size_t i = 0; i < GW_COUNT(paths); i++)
        assert_fails(receive(PIECE, FILES({paths[i]})), GW_INVALID, "empty, '.' or '..'");
    assert_fails(receive(PIECE, FILES({"/etc/passwd"})), GW_INVALID, "is absolute");
    assert_fails(receive(PIECE, FILES({"a\0/../..", 0, 8})), GW_INVALID, "zero byte");
    assert_ok(receive(PIECE, FILES({"..."}, {"..a/b.."})));
}

TEST(a_path_that_is_there_twice_is_refused) {
    assert_fails(receive(PIECE, FILES({"a"}, {"a"})), GW_INVALID, "'a' is there twice");
    assert_fails(receive(PIECE, FILES({"a"}, {"a/b"})), GW_INVALID, "'a' is there twice");
    assert_fails(receive(PIECE, FILES({"a"}, {"b"}, {"a"})), GW_INVALID, "out of order");
    assert_fails(receive(PIECE, FILES({"a"}, {"a-"}, {"a/b"})), GW_INVALID, "out of order");
}

TEST(what_is_over_a_limit_is_refused) {
    char path[1026] = "";
    memset(path, 'a', 256);
    assert_fails(receive(PIECE, FILES({path})), GW_INVALID, "over 255 bytes");
    for (size_t i = 0; i < sizeof path - 1; i++)
        path[i] = i % 2 ? '/' : 'a';
    assert_fails(receive(PIECE, FILES({path})), GW_INVALID, "longer than 1,024");
    assert_fails(receive(PIECE, FILES({"a", 2}, {"b", UINT64_MAX})), GW_INVALID, "limit of 1 TiB");
    assert_fails(receive(PIECE, FILES({"a", 65 * GW_GIB})), GW_INVALID, "too large, small or many");
    assert_fails(receive(0, FILES({"a"})), GW_INVALID, "too large, small or many");
    assert_fails(receive(4 * GW_MIB, FILES({"a"})), GW_INVALID, "too large, small or many");
    assert_ok(receive(2 * GW_MIB, FILES({"a", 1024 * GW_GIB})));
}

TEST(small_files_share_pieces_and_a_large_one_has_its_own) {
    assert_ok(receive(PIECE, FILES({"a", 10}, {"b", 0}, {"c", PIECE - 1}, {"d", 2 * PIECE + 5},
                                   {"e", PIECE}, {"f", 7}, {"g", 0})));
    const uint64_t sizes[] = {PIECE, 9, PIECE, PIECE, 5, PIECE, 7};
    assert_int_equal(listing.piece_count, GW_COUNT(sizes));
    for (uint32_t i = 0; i < GW_COUNT(sizes); i++) {
        assert_int_equal(gw_piece_size(&listing, i), sizes[i]);
        assert_int_equal(gw_piece_entry(&listing, i)->path[0], "acdddef"[i]);
    }
}

static gw_status receive_bytes(const void *bytes, size_t size) {
    gw_listing_free(&listing);
    return gw_listing_unpack(&listing, gw_reader_of(&(gw_piece){bytes, size}), &error);
}

TEST(fields_may_come_in_any_order_among_unknown_ones_but_must_be_whole) {
    static const uint8_t bytes[] = {0x12, 5,    0x0a, 1,    'a', 0x10, 9,       /* 9 bytes in "a" */
                                    0x1d, 1,    2,    3,    4,                  /* a fixed32 */
                                    0x08, 0x80, 0x80, 0x08,                     /* 128 KiB */
                                    0x21, 1,    2,    3,    4,   5,    6, 7, 8, /* a fixed64 */
                                    0x12, 3,    0x0a, 1,    'b'};
    assert_ok(receive_bytes(bytes, sizeof bytes));
    assert_int_equal(listing.count, 2);
    assert_int_equal(listing.bytes, 9);
    assert_int_equal(listing.piece_bytes, PIECE);
    for (size_t cut = 1; cut < 5; cut++)
        assert_fails(receive_bytes(bytes, sizeof bytes - cut), GW_INVALID, "malformed");
}

/* Decoded together, these would fill the 128 MiB that any message may take. */
TEST(entries_are_judged_as_they_are_decoded) {
    static uint8_t bytes[GW_LISTING_LIMIT_BYTES];
    for (size_t i = 0; i < sizeof bytes; i += 2)
        bytes[i] = 0x12;
    assert_fails(receive_bytes(bytes, sizeof bytes), GW_INVALID, "the path ''");
}
