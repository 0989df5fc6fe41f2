#include "worker/data/token_format.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/base/numbers.h"
#include "worker/data/signatures.h"

#define LLMC_HEADER_BYTES 1024

/* Fewer tokens than this may look like anything by chance. */
#define TELLING_TOKENS 32

static const struct llmc_kind {
    uint32_t magic, version, item_bytes;
} llmc_kinds[] = {{20240520, 1, 2}, {20240801, 7, 4}};

const char *gw_token_format_name(gw_token_format format) {
    static const char *const names[] = {"text", "u16", "u32", "llmc", "npy"};
    GW_ASSERT(format < GW_COUNT(names));
    return names[format];
}

static inline uint64_t item_at(const uint8_t *bytes, size_t index, uint32_t item_bytes) {
    uint64_t item = 0;
    memcpy(&item, bytes + index * item_bytes, item_bytes);
    return item;
}

static const struct llmc_kind *llmc_kind_of(const gw_token_file_head *head) {
    for (size_t i = 0; head->size >= 4 && i < GW_COUNT(llmc_kinds); i++)
        if (item_at(head->bytes, 0, 4) == llmc_kinds[i].magic)
            return &llmc_kinds[i];
    return NULL;
}

static gw_status parse_llmc(const gw_token_file_head *head, gw_integer_array *array,
                            gw_error *error) {
    const struct llmc_kind *kind = llmc_kind_of(head);
    if (!kind)
        return gw_fail(error, GW_INVALID, "it does not begin as llm.c's token files do");
    if (head->size < LLMC_HEADER_BYTES)
        return gw_fail(error, GW_INVALID, "it is cut short within its header");
    uint64_t version = item_at(head->bytes, 1, 4);
    if (version != kind->version)
        return gw_fail(error, GW_INVALID, "it has version %" PRIu64 " of llm.c's format, not %u",
                       version, kind->version);
    *array = (gw_integer_array){LLMC_HEADER_BYTES, item_at(head->bytes, 2, 4), kind->item_bytes};
    return GW_OK;
}

static gw_status read_header(const gw_token_file_head *head, gw_token_layout *layout,
                             gw_error *error) {
    gw_integer_array *array = &layout->array;
    GW_TRY(layout->format == GW_TOKENS_NPY ? gw_npy_parse(head->bytes, head->size, array, error)
                                           : parse_llmc(head, array, error));
    uint64_t end = array->offset + array->count * array->item_bytes;
    if (end == head->file_bytes)
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "it %s: the %" PRIu64 " tokens that its header names end at offset %" PRIu64
                   ", and it has %" PRIu64 " bytes",
                   end > head->file_bytes ? "is cut short" : "goes on after its tokens",
                   array->count, end, head->file_bytes);
}

/* Those that text hardly has: not white space, and not a terminal's backspace or escape. */
static size_t count_control_bytes(const gw_token_file_head *head) {
    size_t count = 0;
    for (const uint8_t *at = head->bytes; at < head->bytes + head->size; at++)
        count += *at < '\b' || (*at > '\r' && *at < ' ' && *at != 0x1b);
    return count;
}

/* Goes by the shapes of characters alone. The head may end within one. */
static bool looks_like_utf8(const gw_token_file_head *head) {
    unsigned owed = 0;
    for (const uint8_t *at = head->bytes; at < head->bytes + head->size; at++) {
        if (((*at & 0xc0) == 0x80) != (owed > 0))
            return false;
        owed = owed > 0 ? owed - 1 : (unsigned)((*at >= 0xc0) + (*at >= 0xe0) + (*at >= 0xf0));
    }
    return count_control_bytes(head) == 0;
}

/* Whether every second item is no more than the upper half of a token twice as wide can be. */
static bool looks_wider_than(const gw_token_file_head *head, uint32_t item_bytes, uint32_t vocab) {
    uint64_t upper_limit = (uint64_t)(vocab - 1) >> (8 * item_bytes);
    size_t large_lowers = 0;
    for (size_t i = 0; i < head->size / item_bytes / 2; i++) {
        if (item_at(head->bytes, 2 * i + 1, item_bytes) > upper_limit)
            return false;
        large_lowers += item_at(head->bytes, 2 * i, item_bytes) > upper_limit;
    }
    return large_lowers >= TELLING_TOKENS / 2 && head->file_bytes / item_bytes % 2 == 0;
}

static bool has_wide_text_mark(const gw_token_file_head *head) {
    return head->size >= 2 &&
           (item_at(head->bytes, 0, 2) == 0xfeff || item_at(head->bytes, 0, 2) == 0xfffe);
}

/* A byte order mark is a token like any other, so spaces and line ends must bear it out. */
static bool looks_like_wide_text(const gw_token_file_head *head) {
    if (!has_wide_text_mark(head))
        return false;
    size_t units = head->size / 2, gaps = 0, shift = head->bytes[0] == 0xfe ? 8 : 0;
    for (size_t i = 1; i < units; i++) {
        uint64_t unit = item_at(head->bytes, i, 2);
        gaps += unit == (uint64_t)' ' << shift || unit == (uint64_t)'\n' << shift;
    }
    return units >= TELLING_TOKENS && gaps * 50 >= units;
}

static gw_status fail_on_wide_text(const gw_token_file_head *head, gw_error *error) {
    return gw_fail(error, GW_INVALID,
                   "%s looks like it is UTF-16 text: convert it to UTF-8, or set data.format to "
                   "text to train on its bytes as they are",
                   head->path);
}

static gw_status check_bare(const gw_token_file_head *head, uint32_t vocab, gw_token_layout *layout,
                            gw_error *error) {
    uint32_t item_bytes = layout->format == GW_TOKENS_U16 ? 2 : 4;
    const char *name = gw_token_format_name(layout->format);
    layout->array = (gw_integer_array){0, head->file_bytes / item_bytes, item_bytes};
    if (head->size / item_bytes >= TELLING_TOKENS && looks_like_utf8(head))
        return gw_fail(error, GW_INVALID, "%s looks like text, but data.format is %s", head->path,
                       name);
    if (looks_like_wide_text(head))
        return fail_on_wide_text(head, error);
    if (head->file_bytes % item_bytes != 0)
        return gw_fail(error, GW_INVALID,
                       "%s has %" PRIu64 " bytes, which is no whole number of %s tokens: it is cut "
                       "short, or data.format is wrong",
                       head->path, head->file_bytes, name);
    if (looks_wider_than(head, item_bytes, vocab))
        return gw_fail(error, GW_INVALID,
                       "%s looks like tokens of %u bits, but data.format is %s: %s", head->path,
                       16 * item_bytes, name,
                       item_bytes == 2 ? "set it to u32" : "save them with numpy.save instead");
    return GW_OK;
}

/* Bare tokens and UTF-16 would train a model on nonsense, and no width is ever certain: UTF-16 is
 * good u16, and u32 is too. */
static gw_status check_is_text(const gw_token_file_head *head, gw_error *error) {
    const uint8_t *zero = memchr(head->bytes, 0, head->size);
    if (!zero && count_control_bytes(head) * 20 <= head->size)
        return GW_OK;
    if (has_wide_text_mark(head))
        return fail_on_wide_text(head, error);
    char sign[64] = "it has many control bytes";
    if (zero)
        snprintf(sign, sizeof sign, "a zero byte at offset %td", zero - head->bytes);
    return gw_fail(error, GW_INVALID,
                   "%s does not look like UTF-8 text (%s), and has no header: set data.format to "
                   "u16 or u32 if it holds bare tokens (nanoGPT's are u16, and so are Megatron's "
                   "for a vocabulary below 65,500), or to text to train on "
                   "its bytes as they are",
                   head->path, sign);
}

static gw_token_format guess(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, ".npy") == 0 ? GW_TOKENS_NPY : GW_TOKENS_TEXT;
}

gw_status gw_token_layout_find(const gw_token_file_head *head, gw_token_format wanted,
                               uint32_t vocab, gw_token_layout *layout, gw_error *error) {
    if (head->size == 0)
        return gw_fail(error, GW_INVALID, "%s is empty", head->path);
    bool is_detected = wanted == GW_TOKENS_DETECT, is_utf8 = looks_like_utf8(head);
    bool is_npy = gw_npy_has_magic(head->bytes, head->size), is_llmc = llmc_kind_of(head) != NULL;
    if (!is_npy && !is_llmc)
        GW_TRY(gw_signatures_check(head, is_utf8, error));
    gw_token_format format = is_npy        ? GW_TOKENS_NPY
                             : is_llmc     ? GW_TOKENS_LLMC
                             : is_detected ? guess(head->path)
                                           : wanted;
    if (format == GW_TOKENS_NPY && !is_npy && !is_utf8)
        return gw_fail(error, GW_INVALID,
                       "%s does not begin as a .npy file does. numpy.memmap and tofile write no "
                       "header, as in Dolma's and OLMo's files: if it holds such bare tokens, set "
                       "data.format to u16 or u32, as they were written",
                       head->path);
    if (!is_detected && format != wanted)
        return gw_fail(error, GW_INVALID,
                       "%s has the header of the format %s, but data.format is %s: leave that out",
                       head->path, gw_token_format_name(format), gw_token_format_name(wanted));
    *layout = (gw_token_layout){format, {0, head->file_bytes, 1}};
    if (format == GW_TOKENS_TEXT)
        return is_detected ? check_is_text(head, error) : GW_OK;
    if (format == GW_TOKENS_U16 || format == GW_TOKENS_U32)
        return check_bare(head, vocab, layout, error);
    return read_header(head, layout, error) ? gw_fail_within(error, "%s", head->path) : GW_OK;
}

static gw_status fail_on_token(const gw_stored_tokens *stored, size_t index, uint64_t item,
                               bool is_negative, uint32_t vocab, gw_error *error) {
    const gw_integer_array *array = &stored->layout->array;
    uint64_t place = stored->first + index;
    uint64_t magnitude = is_negative ? -item & UINT64_MAX >> (64 - 8 * array->item_bytes) : item;
    bool is_text = stored->layout->format == GW_TOKENS_TEXT;
    char note[48] = "";
    if (!is_text)
        snprintf(note, sizeof note, " (index %" PRIu64 ")", place);
    return gw_fail(error, GW_INVALID,
                   "%s has the %s %s%" PRIu64 " at offset %" PRIu64
                   "%s, outside the model's vocabulary of %u",
                   stored->path, is_text ? "byte" : "token", is_negative ? "-" : "", magnitude,
                   array->offset + place * array->item_bytes, note, vocab);
}

/* Inlined for each width, which makes every load one instruction. */
__attribute__((always_inline)) static inline gw_status decode(const gw_stored_tokens *stored,
                                                              uint32_t item_bytes, uint32_t vocab,
                                                              uint32_t *tokens, gw_error *error) {
    const gw_integer_array array = stored->layout->array;
    uint64_t sign = (uint64_t)array.is_signed << (8 * item_bytes - 1);
    for (size_t i = 0; i < stored->count; i++) {
        uint64_t item = item_at(stored->bytes, i, item_bytes);
        if (array.is_big_endian)
            item = __builtin_bswap64(item) >> (64 - 8 * item_bytes);
        if (item >= vocab || (item & sign))
            return fail_on_token(stored, i, item, item & sign, vocab, error);
        tokens[i] = (uint32_t)item;
    }
    return GW_OK;
}

gw_status gw_tokens_decode(const gw_stored_tokens *stored, uint32_t vocab, uint32_t *tokens,
                           gw_error *error) {
    switch (stored->layout->array.item_bytes) {
    case 1:
        return decode(stored, 1, vocab, tokens, error);
    case 2:
        return decode(stored, 2, vocab, tokens, error);
    case 4:
        return decode(stored, 4, vocab, tokens, error);
    default:
        return decode(stored, 8, vocab, tokens, error);
    }
}
