/* Changes a script a move or a field at a time, since a changed byte rarely leaves a message. */
#include <math.h>

#include "common/base/random.h"
#include "tests/fuzz/script.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t limit);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t limit, unsigned seed);

enum {
    MOVE_LIMIT = 400,
    DEPTH_LIMIT = 4
};

typedef struct frame {
    uint8_t move, who, size, changes[UINT8_MAX];
} frame;

static struct {
    frame frames[MOVE_LIMIT];
    size_t count;
    uint64_t key, draws;
} script;

static size_t below(size_t end) {
    return gw_random(script.key, script.draws++) % end;
}

#define ANY(array) ((array)[below(GW_COUNT(array))])

static void append(frame *to, const void *bytes, size_t size) {
    size = GW_MIN(size, sizeof to->changes - to->size);
    memcpy(to->changes + to->size, bytes, size);
    to->size += (uint8_t)size;
}

static void append_varint(frame *to, uint64_t number) {
    for (; number >= 0x80; number >>= 7)
        append(to, &(uint8_t){(uint8_t)(number | 0x80)}, 1);
    append(to, &(uint8_t){(uint8_t)number}, 1);
}

static void append_delimited(frame *to, uint32_t id, const void *bytes, size_t size) {
    append_varint(to, id << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    append_varint(to, size);
    append(to, bytes, size);
}

/* The targets' ids of processes and jobs are from 100 on. */
static uint64_t any_number(void) {
    static const uint64_t edges[] = {256,       4096,       4097,      1U << 17,
                                     INT32_MAX, UINT32_MAX, 1UL << 32, 1UL << 40,
                                     INT64_MAX, 1UL << 63,  UINT64_MAX};
    size_t sort = below(8);
    return sort < 4 ? below(6) : sort == 4 ? 100 + below(10) : ANY(edges) - (sort == 5);
}

static void append_value(frame *to, const ProtobufCFieldDescriptor *field) {
    static const double reals[] = {0, 1, -1, 1e-6, 1e6, 1e-320, 1e308, INFINITY, NAN};
    static const char *const texts[] = {
        "",
        "a",
        "b",
        "../a",
        "\x1b[2J\n",
        "\xff\xc2\x9b",
        "%s%n'; --",
        "127.0.0.1:1",
        "step-1",
        "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
        "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbé"};
    const char *text = ANY(texts);
    uint64_t number = any_number();
    if (field->type == PROTOBUF_C_TYPE_DOUBLE)
        memcpy(&number, &ANY(reals), sizeof number);
    if (field->type >= PROTOBUF_C_TYPE_STRING) {
        append_delimited(to, field->id, text,
                         field->type == PROTOBUF_C_TYPE_MESSAGE ? 0 : strlen(text));
    } else if (field->type == PROTOBUF_C_TYPE_DOUBLE || field->type == PROTOBUF_C_TYPE_FIXED64) {
        append_varint(to, field->id << 3 | PROTOBUF_C_WIRE_TYPE_64BIT);
        append(to, &number, sizeof number);
    } else {
        append_varint(to, field->id << 3);
        append_varint(to, number);
    }
}

/* Goes down through some fields that are messages, and sets some fields of the last. */
static void append_field(frame *to, const ProtobufCMessageDescriptor *type) {
    uint32_t path[DEPTH_LIMIT];
    size_t depth = 0;
    frame inner = {0};
    while (type->n_fields > 0) {
        const ProtobufCFieldDescriptor *field = &type->fields[below(type->n_fields)];
        if (field->type == PROTOBUF_C_TYPE_MESSAGE && inner.size == 0 && depth < DEPTH_LIMIT &&
            below(8)) {
            path[depth++] = field->id;
            type = field->descriptor;
            continue;
        }
        append_value(&inner, field);
        if (depth == 0 || below(2))
            break;
    }
    while (depth > 0) {
        frame outer = {0};
        append_delimited(&outer, path[--depth], inner.changes, inner.size);
        inner = outer;
    }
    if (inner.size > sizeof to->changes - to->size)
        to->size = 0;
    append(to, inner.changes, inner.size);
}

static frame *insert(size_t place, frame added) {
    script.count -= script.count == MOVE_LIMIT;
    place = GW_MIN(place, script.count);
    memmove(script.frames + place + 1, script.frames + place,
            (script.count++ - place) * sizeof(frame));
    script.frames[place] = added;
    return &script.frames[place];
}

static void mutate(void) {
    size_t sort = script.count ? below(12) : 0, place = below(script.count + (sort < 5));
    frame *one = &script.frames[GW_MIN(place, MOVE_LIMIT - 1)];
    if (sort < 4)
        one = insert(place, (frame){(uint8_t)below(move_count), (uint8_t)below(sort ? 8 : 256)});
    const ProtobufCMessageDescriptor *type = moves[one->move % move_count].type;
    if (type && (sort < 2 || sort > 8))
        append_field(one, type);
    if (sort == 4)
        insert(place, script.frames[below(script.count)]);
    if (sort == 5 || sort == 6)
        memmove(one, one + 1, (--script.count - place) * sizeof(frame));
    if (sort == 7)
        one->who ^= (uint8_t)(1U << below(8));
    if (sort == 8)
        one->size = (uint8_t)LLVMFuzzerMutate(one->changes, one->size, sizeof one->changes);
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t limit, unsigned seed) {
    script.key = seed;
    script.count = script.draws = 0;
    for (size_t at = 0; at + 3 <= size && script.count < MOVE_LIMIT; at += 3 + bytes[at + 2]) {
        frame *read = &script.frames[script.count++];
        *read = (frame){bytes[at], bytes[at + 1]};
        append(read, bytes + at + 3, GW_MIN(bytes[at + 2], size - at - 3));
    }
    for (size_t times = 1 + below(4); times-- > 0;)
        mutate();
    size = 0;
    for (size_t i = 0; i < script.count && size + 3 + script.frames[i].size <= limit; i++) {
        memcpy(bytes + size, &script.frames[i], 3U + script.frames[i].size);
        size += 3U + script.frames[i].size;
    }
    return size;
}
