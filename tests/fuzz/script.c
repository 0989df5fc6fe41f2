#include "tests/fuzz/script.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>

enum {
    HOLDING_LIMIT = 4096,
    PENDING_LIMIT = 16384
};

/* What the move at hand has been given. Each is a block of its own, for ASan to watch. */
static struct {
    void *blocks[HOLDING_LIMIT];
    size_t count;
    gw_arena arena;
} held;

static void *hold(size_t bytes) {
    GW_ASSERT(held.count < HOLDING_LIMIT);
    void *block = held.blocks[held.count++] = malloc(GW_MAX(bytes, 1));
    GW_ASSERT(block);
    return block;
}

void play_script(const uint8_t *bytes, size_t size, void (*after)(void)) {
    for (size_t at = 0; at + 3 <= size; at += 3 + bytes[at + 2]) {
        gw_piece changes = {bytes + at + 3, GW_MIN(bytes[at + 2], size - at - 3)};
        moves[bytes[at] % move_count].play(bytes[at + 1], changes);
        if (after)
            after();
        gw_arena_clear(&held.arena);
        while (held.count > 0)
            free(held.blocks[--held.count]);
    }
}

gw_piece changed_bytes(const void *honest, gw_piece changes) {
    size_t size = protobuf_c_message_get_packed_size(honest);
    uint8_t *bytes = hold(size);
    protobuf_c_message_pack(honest, bytes);
    return changes.size ? concatenated((gw_piece){bytes, size}, changes) : (gw_piece){bytes, size};
}

gw_piece concatenated(gw_piece first, gw_piece second) {
    uint8_t *bytes = hold(first.size + second.size);
    if (first.size > 0)
        memcpy(bytes, first.bytes, first.size);
    if (second.size > 0)
        memcpy(bytes + first.size, second.bytes, second.size);
    return (gw_piece){bytes, first.size + second.size};
}

void *decoded(gw_piece bytes, const ProtobufCMessageDescriptor *type, gw_reader *payload) {
    gw_piece *parts = hold(2 * sizeof *parts);
    size_t cut = GW_DIVIDE_UP(bytes.size, 3);
    parts[0] = (gw_piece){bytes.bytes, cut};
    parts[1] = (gw_piece){bytes.bytes + cut, bytes.size - cut};
    gw_error error = {0};
    held.arena.used = sizeof held.arena.first; /* so that every field is a block too */
    void *message =
        gw_unpack((gw_reader){parts, .remaining = bytes.size}, type, &held.arena, payload, &error);
    is_accepted(message ? GW_OK : GW_INVALID, &error);
    return message;
}

/* The C library judges, and not the code that cleans the text. */
void assert_is_text(const char *text) {
    static locale_t utf8;
    utf8 = utf8 ? utf8 : newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    GW_ASSERT(utf8);
    locale_t before = uselocale(utf8);
    for (const char *at = text; *at;) {
        wchar_t code = (uint8_t)*at;
        size_t length = code < 0x80 ? 1 : mbrtowc(&code, at, strnlen(at, 4), &(mbstate_t){0});
        bool is_text = length <= 4 && code >= 0x20 && (code < 0x7f || code > 0x9f);
        if (!is_text)
            fprintf(stderr, "byte %td of this is not text: %s\n", at - text, text);
        GW_ASSERT(is_text);
        at += length;
    }
    uselocale(before);
}

/* The strings or the messages that a field holds. */
static size_t items_of(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field,
                       const void *const **items) {
    const void *member = (const char *)message + field->offset;
    const void *quantifier = (const char *)message + field->quantifier_offset;
    *items = member;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        *items = *(const void *const *const *)member;
        return *(const size_t *)quantifier;
    }
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        return *(const uint32_t *)quantifier == field->id;
    return **items != NULL;
}

void assert_is_all_text(const void *message) {
    static const ProtobufCMessage *pending[PENDING_LIMIT];
    pending[0] = message;
    for (size_t count = 1; count > 0;) {
        const ProtobufCMessage *next = pending[--count];
        const ProtobufCFieldDescriptor *field = next->descriptor->fields;
        for (unsigned left = next->descriptor->n_fields; left-- > 0; field++) {
            const void *const *items;
            if (field->type == PROTOBUF_C_TYPE_STRING)
                for (size_t i = items_of(next, field, &items); i-- > 0;)
                    assert_is_text(items[i]);
            if (field->type != PROTOBUF_C_TYPE_MESSAGE)
                continue;
            for (size_t i = items_of(next, field, &items); i-- > 0; pending[count++] = items[i])
                GW_ASSERT(count < PENDING_LIMIT);
        }
    }
}

void note_state(const char *state, bool is_reached, bool *has_said) {
    if (is_reached && !*has_said)
        fprintf(stderr, "reached %s\n", state);
    *has_said |= is_reached;
}
