#include "common/artifact/content.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"

#define LONG_MANIFEST_BYTES (2 * GW_MIB)

void gw_content_set_listing(gw_content *content, gw_lifecycle *life, gw_listing *listing) {
    gw_error error;
    uint32_t pieces = listing->piece_count;
    content->listing = *listing;
    *listing = (gw_listing){0};
    if (GW_NEW(content->digests, pieces, &error) ||
        GW_NEW(content->held, gw_bits_words(pieces), &error) ||
        (!life->spec.is_source &&
         gw_picker_init(&content->picker, pieces, content->listing.piece_bytes, gw_random_id(),
                        &error))) {
        gw_lifecycle_fail(life, &error);
        return;
    }
    content->has_long_manifest =
        content->listing.packed.size + pieces * sizeof(gw_sha256) > LONG_MANIFEST_BYTES;
    if (content->has_long_manifest)
        content->picker.in_flight_bytes /= 2;
    content->is_listed = true;
    content->listed_ms = life->now_ms;
    gw_lifecycle_enter(life, GW_ARTIFACT_MOVING);
    gw_lifecycle_note_progress(life);
}

void gw_content_add_digest(gw_content *content, const gw_sha256 *digest) {
    content->digests[content->digest_count++] = *digest;
}

void gw_content_expect(gw_content *content, const char *id) {
    gw_format(content->wanted_id.text, sizeof content->wanted_id, "%s", id);
}

gw_status gw_content_identify(gw_content *content, const gw_artifact_spec *spec, const char *path,
                              gw_error *error) {
    const char *wanted = content->wanted_id.text;
    if (!content->id.text[0])
        GW_TRY(gw_listing_identify(&content->listing, content->digests, &content->id, error));
    if (!wanted[0] || strcmp(wanted, content->id.text) == 0)
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "the content of %s is not what was announced (%.12s, not %.12s): %s",
                   spec->is_source ? path : spec->name, content->id.text, wanted,
                   spec->is_source ? "it has been changed" : "its source has changed");
}

gw_status gw_content_verify(const gw_content *content, uint32_t piece, const uint8_t *bytes,
                            bool *is_intact, gw_error *error) {
    gw_sha256 digest;
    GW_TRY(
        gw_sha256_of((gw_piece){bytes, gw_piece_size(&content->listing, piece)}, &digest, error));
    *is_intact = memcmp(&digest, &content->digests[piece], sizeof digest) == 0;
    return GW_OK;
}

void gw_content_hold(gw_content *content, uint32_t piece) {
    gw_bits_add(content->held, piece);
    content->held_count++;
    content->bytes_held += gw_piece_size(&content->listing, piece);
}

void gw_content_drop(gw_content *content, uint32_t piece, bool fetches_again) {
    gw_bits_remove(content->held, piece);
    if (!fetches_again)
        return;
    content->held_count--;
    content->bytes_held -= gw_piece_size(&content->listing, piece);
    gw_picker_lose(&content->picker, piece);
}

void gw_content_free(gw_content *content) {
    gw_listing_free(&content->listing);
    gw_picker_free(&content->picker);
    free(content->digests);
    free(content->held);
}
