#include "common/formats/npy.h"

#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES (sizeof MAGIC - 1)
#define COUNT_LIMIT ((uint64_t)1 << 59)

/* The header is a Python dictionary: {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), } */
typedef struct cursor {
    const uint8_t *at, *end;
} cursor;

typedef struct header {
    char type[32];
    bool has_type, has_order, has_shape, is_by_columns;
    uint64_t count;
    uint32_t long_dimensions; /* those of more than one item */
} header;

static void skip_space(cursor *in) {
    while (in->at < in->end && *in->at && strchr(" \t\r\n", *in->at))
        in->at++;
}

static bool take(cursor *in, const char *word) {
    size_t length = strlen(word);
    skip_space(in);
    if ((size_t)(in->end - in->at) < length || memcmp(in->at, word, length) != 0)
        return false;
    in->at += length;
    return true;
}

static bool take_string(cursor *in, char *out, size_t out_bytes) {
    if (!take(in, "'") && !take(in, "\""))
        return false;
    const uint8_t *close = memchr(in->at, in->at[-1], (size_t)(in->end - in->at));
    size_t length = close ? (size_t)(close - in->at) : out_bytes;
    if (length >= out_bytes || memchr(in->at, 0, length))
        return false;
    memcpy(out, in->at, length);
    out[length] = '\0';
    in->at = close + 1;
    return true;
}

static bool take_number(cursor *in, uint64_t *number) {
    skip_space(in);
    const uint8_t *first = in->at;
    for (*number = 0; in->at < in->end && *in->at >= '0' && *in->at <= '9'; in->at++) {
        *number = *number * 10 + (uint64_t)(*in->at - '0');
        if (*number > COUNT_LIMIT)
            return false;
    }
    if (in->at == first)
        return false;
    take(in, "L"); /* as Python 2 wrote them */
    return true;
}

static bool take_shape(cursor *in, header *out) {
    if (!take(in, "("))
        return false;
    out->count = 1;
    for (bool may_go_on = true; !take(in, ")"); may_go_on = take(in, ",")) {
        uint64_t length;
        if (!may_go_on || !take_number(in, &length) ||
            (length > 0 && out->count > COUNT_LIMIT / length))
            return false;
        out->count *= length;
        out->long_dimensions += length > 1;
    }
    return true;
}

static bool take_entry(cursor *in, header *out) {
    char key[16];
    if (!take_string(in, key, sizeof key) || !take(in, ":"))
        return false;
    if (strcmp(key, "descr") == 0 && !out->has_type) {
        out->has_type = true;
        return take_string(in, out->type, sizeof out->type);
    }
    if (strcmp(key, "shape") == 0 && !out->has_shape) {
        out->has_shape = true;
        return take_shape(in, out);
    }
    if (strcmp(key, "fortran_order") != 0 || out->has_order)
        return false;
    out->has_order = true;
    out->is_by_columns = take(in, "True");
    return out->is_by_columns || take(in, "False");
}

static bool take_header(cursor *in, header *out) {
    if (!take(in, "{"))
        return false;
    for (bool may_go_on = true; !take(in, "}"); may_go_on = take(in, ","))
        if (!may_go_on || !take_entry(in, out))
            return false;
    skip_space(in);
    return in->at == in->end && out->has_type && out->has_order && out->has_shape;
}

static gw_status read_type(const char *type, gw_integer_array *array, gw_error *error) {
    if (strlen(type) != 3 || !strchr("<>|=", type[0]) || !strchr("iu", type[1]) ||
        !strchr("1248", type[2]))
        return gw_fail(error, GW_INVALID,
                       "it holds %s ('%s'), not integers: save one flat array of an integer type",
                       type[0] && type[1] == 'f'   ? "floating-point numbers"
                       : type[0] && type[1] == 'O' ? "Python objects"
                                                   : "other values",
                       type);
    array->item_bytes = (uint32_t)(type[2] - '0');
    array->is_signed = type[1] == 'i';
    array->is_big_endian = type[0] == '>';
    if (array->item_bytes > 1 && !strchr("<>", type[0]))
        return gw_fail(error, GW_INVALID, "its type '%s' does not say the order of its bytes",
                       type);
    return GW_OK;
}

bool gw_npy_has_magic(const uint8_t *bytes, size_t size) {
    return size >= MAGIC_BYTES && memcmp(bytes, MAGIC, MAGIC_BYTES) == 0;
}

gw_status gw_npy_parse(const uint8_t *bytes, size_t size, gw_integer_array *array,
                       gw_error *error) {
    if (!gw_npy_has_magic(bytes, size))
        return gw_fail(error, GW_INVALID, "it does not begin as a .npy file does");
    if (size < MAGIC_BYTES + 6)
        return gw_fail(error, GW_INVALID, "it is cut short within its header");
    const uint8_t *version = bytes + MAGIC_BYTES;
    if (version[0] < 1 || version[0] > 3 || version[1] != 0)
        return gw_fail(error, GW_INVALID, "it has version %u.%u of the .npy format, not 1.0 to 3.0",
                       version[0], version[1]);
    size_t length_bytes = version[0] == 1 ? 2 : 4, start = MAGIC_BYTES + 2 + length_bytes;
    uint32_t length = 0;
    memcpy(&length, version + 2, length_bytes);
    if (length > size - start)
        return gw_fail(error, GW_INVALID, "its header of %u bytes is cut short, or too long",
                       length);
    cursor in = {bytes + start, bytes + start + length};
    header found = {0};
    if (!take_header(&in, &found))
        return found.has_type && !found.type[0] && take(&in, "[")
                   ? gw_fail(error, GW_INVALID, "it holds records, not integers: save one field")
                   : gw_fail(error, GW_INVALID, "its header is damaged at offset %td",
                             in.at - bytes);
    *array = (gw_integer_array){start + length, found.count};
    GW_TRY(read_type(found.type, array, error));
    if (found.is_by_columns && found.long_dimensions > 1)
        return gw_fail(
            error, GW_INVALID,
            "it is stored by columns (Fortran order): save numpy.ascontiguousarray of it");
    return GW_OK;
}
