#include "common/rpc/sharing.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A smaller payload travels with its header at little cost, and would waste most of a cell. */
#define LEAST_SHARED_BYTES (8 * GW_KIB)

static bool find_place(gw_place *place) {
    struct stat network;
    int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    ssize_t length = read(file, place->boot_id, sizeof place->boot_id);
    close(file);
    if (length != sizeof place->boot_id || stat("/proc/thread-self/ns/net", &network) != 0)
        return false;
    place->namespace_device = (uint32_t)network.st_dev;
    place->namespace_inode = (uint32_t)network.st_ino;
    return true;
}

void gw_sharing_begin(gw_sharing *sharing, bool is_client) {
    const char *setting = getenv("GRADWIRE_SHARED_MEMORY");
    bool may_share = !(setting && strcmp(setting, "0") == 0) && find_place(&sharing->place);
    sharing->reads_notes = true;
    sharing->owes_place = sharing->awaits_offer = may_share && is_client;
    sharing->awaits_place = may_share && !is_client;
}

void gw_sharing_end(gw_sharing *sharing) {
    gw_region_release(sharing->region);
}

/* A buffer of the note, followed by `count` slices. */
static grpc_byte_buffer *pack_note(const gw_note *note, const grpc_slice *slices, size_t count) {
    grpc_slice all[3] = {grpc_slice_from_copied_buffer((const char *)note, sizeof *note)};
    GW_ASSERT(count < GW_COUNT(all));
    for (size_t i = 0; i < count; i++)
        all[1 + i] = slices[i];
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(all, 1 + count);
    grpc_slice_unref(all[0]);
    return buffer;
}

gw_payload_copy gw_sharing_prepare(gw_sharing *sharing, grpc_byte_buffer **buffer,
                                   size_t lent_bytes) {
    grpc_byte_buffer *whole = *buffer;
    const grpc_slice_buffer *parts = &whole->data.raw.slice_buffer;
    size_t kept = parts->count;
    gw_payload_copy copy = {0};
    gw_note note = gw_note_of(GW_NOTE_SPAN);
    if (sharing->region && gw_region_is_shared(sharing->region) && lent_bytes >= LEAST_SHARED_BYTES)
        copy.to = gw_region_claim(sharing->region, lent_bytes, &note.span);
    if (copy.to) {
        copy.from = grpc_slice_ref(parts->slices[--kept]);
        GW_ASSERT(GRPC_SLICE_LENGTH(copy.from) == lent_bytes);
    } else if (sharing->owes_place) {
        sharing->owes_place = false;
        note.kind = GW_NOTE_PLACE;
        note.place = sharing->place;
    } else {
        return copy;
    }
    *buffer = pack_note(&note, parts->slices, kept);
    grpc_byte_buffer_destroy(whole);
    return copy;
}

static bool take_note(gw_message *message, gw_note *note) {
    gw_reader reader = gw_message_reader(message);
    if (reader.remaining < sizeof *note)
        return false;
    gw_reader_take(&reader, note, sizeof *note);
    gw_note any = gw_note_of(GW_NOTE_SPAN);
    if (memcmp(note->tag_and_length, any.tag_and_length, sizeof any.tag_and_length) != 0)
        return false;
    gw_message_skip(message, sizeof *note);
    return true;
}

static grpc_byte_buffer *answer_place(gw_sharing *sharing, const gw_place *theirs) {
    gw_note note = gw_note_of(GW_NOTE_OFFER);
    gw_error ignored; /* the payloads stay in the messages */
    if (memcmp(theirs, &sharing->place, sizeof *theirs) != 0 ||
        gw_region_create(&sharing->region, &note.offer, &ignored) != GW_OK)
        return NULL;
    return pack_note(&note, NULL, 0);
}

gw_status gw_sharing_receive(gw_sharing *sharing, gw_message *message, grpc_byte_buffer **answer,
                             bool *is_consumed, gw_error *error) {
    gw_note note;
    *answer = NULL;
    *is_consumed = false;
    if (!sharing->reads_notes || !take_note(message, &note))
        return GW_OK;
    if (note.kind == GW_NOTE_SPAN) {
        if (!sharing->region || !gw_region_is_shared(sharing->region))
            return gw_fail(error, GW_INVALID, "a payload lies in memory that is not shared");
        return gw_message_append_shared(message, sharing->region, note.span, error);
    }
    if (note.kind == GW_NOTE_PLACE && sharing->awaits_place) {
        sharing->awaits_place = false;
        *answer = answer_place(sharing, &note.place);
    } else if (note.kind == GW_NOTE_OFFER && sharing->awaits_offer) {
        sharing->awaits_offer = false;
        *is_consumed = true;
        gw_error ignored;
        if (gw_region_open(&note.offer, &sharing->region, &ignored) != GW_OK)
            sharing->region = NULL; /* the payloads stay in the messages */
    }
    return GW_OK;
}
