#include "worker/data/signatures.h"

#include <string.h>

#include "common/base/numbers.h"

#define UNPACK "unpack it"
#define DECOMPRESS "unpack it, or give it to `python -m gradwire.tokenize` if it holds text"
#define TOKENIZE                                                                                   \
    "give it to `python -m gradwire.tokenize` if it holds text, or save its tokens with "          \
    "numpy.save"
#define CONVERT "load it, and save its tokens with numpy.save"
#define WEIGHTS "a model goes in model.from, and tokens are saved with numpy.save"
#define INDEX "name the .bin file beside it, which has the tokens"

typedef struct signature {
    const char *magic;
    size_t magic_bytes;
    const char *kind, *remedy;
    bool (*confirm)(const gw_token_file_head *head); /* for a magic that tokens could spell */
    size_t offset;
    bool is_text;
} signature;

/* Little-endian. It is the largest number if the head ends before it does. */
static uint64_t number_at(const gw_token_file_head *head, uint64_t offset, size_t bytes) {
    uint64_t number = 0;
    if (offset + bytes > head->size)
        return UINT64_MAX;
    memcpy(&number, head->bytes + offset, bytes);
    return number;
}

static bool has_text(const gw_token_file_head *head, const char *text) {
    return memmem(head->bytes, head->size, text, strlen(text)) != NULL;
}

/* RFC 1952: flags without the reserved ones, a time, a level and an operating system. */
static bool is_gzip(const gw_token_file_head *head) {
    uint64_t level = number_at(head, 8, 1), system = number_at(head, 9, 1);
    return number_at(head, 3, 1) < 32 && (level == 0 || level == 2 || level == 4) &&
           (system <= 19 || system == 255);
}

/* The header of a stream whose length was not known, with the usual parameters. */
static bool is_lzma(const gw_token_file_head *head) {
    return head->size >= 13 && number_at(head, 5, 8) == UINT64_MAX;
}

/* A message's length, and the offset of its root table within it. */
static bool is_arrow_stream(const gw_token_file_head *head) {
    uint64_t length = number_at(head, 4, 4), root = number_at(head, 8, 4);
    return length % 8 == 0 && length < head->file_bytes && root % 4 == 0 && root > 0 &&
           root < GW_MIN(length, 256);
}

static bool is_safetensors(const gw_token_file_head *head) {
    return has_text(head, "\"data_offsets\"") || has_text(head, "\"__metadata__\"");
}

/* From protocol 4 on, a pickle begins with the length of its first frame. */
static bool is_framed_pickle(const gw_token_file_head *head) {
    uint64_t length = number_at(head, 3, 8);
    return length > 1 && length < GW_MIN(head->file_bytes, GW_MIB);
}

/* Before that, it begins with a list, a dictionary, a module's name or torch.save's own magic. */
static bool is_old_pickle(const gw_token_file_head *head) {
    static const char starts[][5] = {"]q\0(", "]q\0]", "]q\0c", "}q\0(", "}q\0X",
                                     "cnum",  "ctor",  "carr",  "ccol",  "\x8a\x0a\x6c\xfc"};
    for (size_t i = 0; head->size >= 6 && i < GW_COUNT(starts); i++)
        if (memcmp(head->bytes + 2, starts[i], 4) == 0)
            return true;
    return false;
}

/* The number of samples, and where each begins. MosaicML's shards have their columns' names between
 * that table and the first sample, and LitData's chunks have nothing there. */
static bool is_sample_shard(const gw_token_file_head *head) {
    uint64_t count = number_at(head, 0, 4), table_end = 4 * (count + 2), last = table_end - 1;
    if (head->size < 16 || count == 0)
        return false;
    for (uint64_t at = 4; at < table_end && at + 4 <= head->size; at += 4) {
        uint64_t offset = number_at(head, at, 4);
        if (offset <= last || offset > head->file_bytes)
            return false;
        last = offset;
    }
    return table_end > head->size ||
           (last == head->file_bytes &&
            (number_at(head, 4, 4) == table_end || has_text(head, "\"column_names\"")));
}

/* A record's length and a checksum. An Example in it is one field, which fills the record. */
static bool is_tfrecord(const gw_token_file_head *head) {
    uint64_t length = number_at(head, 0, 8), field_bytes = 0;
    if (head->size < 24 || length >= head->file_bytes || head->bytes[12] != '\n')
        return false;
    for (uint64_t i = 0; i < 5; i++) {
        field_bytes |= (uint64_t)(head->bytes[13 + i] & 0x7f) << (7 * i);
        if (head->bytes[13 + i] < 0x80)
            return field_bytes > 0 && length == 2 + i + field_bytes;
    }
    return false;
}

#define MAGIC(text) text, sizeof(text) - 1

static const signature signatures[] = {
    {MAGIC("\x1f\x8b\x08"), "compressed with gzip", DECOMPRESS, is_gzip},
    {MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd", DECOMPRESS},
    {MAGIC("\x50\x2a\x4d\x18"), "compressed with zstd", DECOMPRESS}, /* by pzstd */
    {MAGIC("\xfd\x37zXZ\0"), "compressed with xz", DECOMPRESS},
    {MAGIC("\x5d\0\0"), "compressed with lzma", UNPACK, is_lzma},
    {MAGIC("1AY&SY"), "compressed with bzip2", DECOMPRESS, .offset = 4},
    {MAGIC("\x04\x22\x4d\x18"), "compressed with lz4", DECOMPRESS},
    {MAGIC("\x02\x21\x4c\x18"), "compressed with lz4", UNPACK},
    {MAGIC("\xff\x06\0\0sNaPpY"), "compressed with Snappy", UNPACK},
    {MAGIC("PK\3\4"), "a zip archive (as .npz and PyTorch's files are)", "unpack it, or " CONVERT},
    {MAGIC("7z\xbc\xaf\x27\x1c"), "a 7-Zip archive", UNPACK},
    {MAGIC("Rar!\x1a\x07"), "a RAR archive", UNPACK},
    {MAGIC("ustar\0"), "a tar archive", UNPACK, .offset = 257},
    {MAGIC("ustar  \0"), "a tar archive", UNPACK, .offset = 257},
    {MAGIC("PAR1"), "a Parquet file", TOKENIZE},
    {MAGIC("ARROW1"), "an Arrow file", TOKENIZE},
    {MAGIC("\xff\xff\xff\xff"), "an Arrow stream", TOKENIZE, is_arrow_stream},
    {MAGIC("FEA1\0"), "a Feather file", CONVERT},
    {MAGIC("Obj\1"), "an Avro file", CONVERT},
    {MAGIC("MMIDIDX\0"), "Megatron's index (.idx)", INDEX},
    {MAGIC("TNTIDX\0\0"), "Megatron's or fairseq's index (.idx)", INDEX},
    {MAGIC("\x89HDF\r\n\x1a\n"), "an HDF5 file", CONVERT},
    {MAGIC("\x89HDF\r\n\x1a\n"), "an HDF5 file", CONVERT, .offset = 512},
    {MAGIC("SQLite format 3\0"), "an SQLite database", CONVERT},
    {MAGIC("{"), "a safetensors file", WEIGHTS, is_safetensors, .offset = 8},
    {MAGIC("GGUF"), "a GGUF model", WEIGHTS},
    {MAGIC("\x80\x02"), "a Python pickle", CONVERT, is_old_pickle},
    {MAGIC("\x80\x03"), "a Python pickle", CONVERT, is_old_pickle},
    {MAGIC("\x80\x04\x95"), "a Python pickle", CONVERT, is_framed_pickle},
    {MAGIC("\x80\x05\x95"), "a Python pickle", CONVERT, is_framed_pickle},
    {MAGIC(""), "a shard of MosaicML Streaming or LitData", CONVERT, is_sample_shard},
    {MAGIC(""), "a TFRecord file", CONVERT, is_tfrecord},
    {MAGIC("%PDF-"), "a PDF document", "extract its text", .is_text = true},
    {MAGIC("version https://git-lfs."), "a Git LFS pointer", "run `git lfs pull` to get the data",
     .is_text = true},
};

static bool matches(const signature *known, const gw_token_file_head *head) {
    return head->size >= known->offset + known->magic_bytes &&
           memcmp(head->bytes + known->offset, known->magic, known->magic_bytes) == 0 &&
           (!known->confirm || known->confirm(head));
}

gw_status gw_signatures_check(const gw_token_file_head *head, bool looks_like_text,
                              gw_error *error) {
    for (const signature *known = signatures; known < signatures + GW_COUNT(signatures); known++)
        if ((known->is_text || !looks_like_text) && matches(known, head))
            return gw_fail(error, GW_INVALID, "%s is %s, and not tokens or plain text: %s",
                           head->path, known->kind, known->remedy);
    return GW_OK;
}
