/* An input as a script for a state machine: moves, one after another. Each is a byte that says
 * which, a byte that says whose, a length, and that many bytes of protobuf.
 *
 * Most moves make the message that an honest peer would send, and put those bytes after it, where
 * they override its fields. So a bare move leads deeper, and the mutator, which knows each move's
 * type, makes one thing wrong at a time. */
#pragma once

#include "common/rpc/message.h"
#include "common/wire/protocol.h"
#include "tests/fuzz/fuzz.h"

typedef struct move {
    void (*play)(uint8_t who, gw_piece changes);
    const ProtobufCMessageDescriptor *type; /* of the changes, or NULL */
} move;

/* Each target defines these. seeds.py reads the moves' names from the table. */
extern const move moves[];
extern const size_t move_count;

/* Plays every move, and calls `after` (or NULL) behind each. */
void play_script(const uint8_t *bytes, size_t size, void (*after)(void));

/* The bytes of the message `honest`, and then the changes. What these three give lasts for the
 * move. */
gw_piece changed_bytes(const void *honest, gw_piece changes);
gw_piece concatenated(gw_piece first, gw_piece second);

/* Through gw_unpack, in two parts, as a network delivers them. NULL if that refuses them. */
void *decoded(gw_piece bytes, const ProtobufCMessageDescriptor *type, gw_reader *payload);

static inline void *changed(const void *honest, gw_piece changes) {
    return decoded(changed_bytes(honest, changes), ((const ProtobufCMessage *)honest)->descriptor,
                   NULL);
}

/* One line of UTF-8 without control characters; for a message, each of its strings at any depth. */
void assert_is_text(const char *text);
void assert_is_all_text(const void *message);

/* scripts/test fails if the seeds do not bring a target to each of these. */
#define REACHED(state, condition)                                                                  \
    do {                                                                                           \
        static bool has_said;                                                                      \
        note_state(state, condition, &has_said);                                                   \
    } while (0)

void note_state(const char *state, bool is_reached, bool *has_said);
