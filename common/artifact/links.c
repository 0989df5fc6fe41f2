/* A receiver's links: it dials whom the plan names, asks what the picker says, and has each piece
 * verified and written on a lane. */
#include <malloc.h>
#include <string.h>

#include "common/artifact/artifact_state.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"

/* Pieces that wait for the disk. Beyond this, nothing more is asked for. */
#define UNWRITTEN_LIMIT_BYTES (2 * GW_MIB)

enum {
    STRIKE_LIMIT = 3, /* damaged pieces in a row */
    LONGEST_REDIAL_MS = 2000
};

typedef struct arrival {
    gw_chore chore;
    gw_link *link;
    uint64_t call;
    uint32_t piece;

    gw_copy *copy;
    bool is_sound;
} arrival;

static uint32_t index_of(const gw_link *link) {
    return (uint32_t)(link - link->artifact->links);
}

static gw_picker_link *picked(const gw_link *link) {
    return &link->artifact->picker.links[index_of(link)];
}

typedef struct label {
    char text[GW_ADDRESS_BYTES + 32];
} label;

static label label_of(const gw_link *link) {
    static const char *const kinds[] = {"", "peer", "source", "coordinator", "uploader"};
    label out;
    gw_format(out.text, sizeof out.text, "the %s at %s", kinds[link->kind], link->address);
    return out;
}

static void disconnect(gw_link *link, const gw_error *why) {
    if (link->kind == GW_LINK_UPLOADER)
        gw_stream_close(link->stream, why);
    else
        gw_stream_abort(link->stream);
    link->stream = NULL;
    link->call = 0;
    gw_picker_close(&link->artifact->picker, index_of(link));
}

static void retire(gw_link *link, const gw_error *why) {
    if (link->why.status != GW_OK)
        link->artifact->last_loss = link->why;
    disconnect(link, why);
    *link = (gw_link){link->artifact};
}

static bool has_other_source(const gw_link *link) {
    const gw_link *links = link->artifact->links;
    for (const gw_link *other = links; other < links + GW_LINK_LIMIT; other++)
        if (other != link && other->kind >= GW_LINK_SOURCE && other->stream)
            return true;
    return false;
}

/* Whoever cannot be reached is tried again. The last source's refusal is final. */
static void link_failed(gw_link *link, gw_error why) {
    gw_artifact *artifact = link->artifact;
    bool is_final = link->kind >= GW_LINK_SOURCE && !has_other_source(link) &&
                    (why.status != GW_UNREACHABLE || link->kind == GW_LINK_UPLOADER);
    bool was_open = picked(link)->is_open;
    disconnect(link, &why);
    gw_error_prefix(&why, "%s", label_of(link).text);
    link->why = why;
    link->failures++;
    link->redial_ms =
        artifact->now_ms + GW_MIN((int64_t)GW_REDIAL_MS * link->failures, LONGEST_REDIAL_MS);
    if (link->kind == GW_LINK_UPLOADER)
        retire(link, &why);
    if (is_final && artifact->held_count < GW_MAX(artifact->listing.piece_count, 1))
        gw_artifact_fail(artifact, &why);
    else if (was_open && artifact->held_count < artifact->listing.piece_count)
        gw_log(GW_LOG_WARN, "artifact=%.20s going on without %s", artifact->spec.name, why.message);
    gw_artifact_advance(artifact);
}

static gw_status store(gw_chore *chore, gw_error *error) {
    arrival *arrived = (arrival *)chore;
    gw_sha256 digest;
    gw_piece piece = {arrived->copy->bytes, arrived->copy->size};
    GW_TRY(gw_sha256_of(piece, &digest, error));
    arrived->is_sound = !memcmp(&digest, &chore->artifact->digests[arrived->piece], sizeof digest);
    if (!arrived->is_sound)
        return GW_OK;
    return gw_storage_write(&chore->artifact->storage, arrived->piece, piece.bytes, error);
}

/* The sender checks its copy, and offers it again if the fault was the network's. */
static void reject(gw_artifact *artifact, arrival *arrived) {
    gw_link *link = arrived->link;
    gw_picker_lose(&artifact->picker, arrived->piece);
    if (link->call != arrived->call)
        return;
    gw_log(GW_LOG_WARN, "artifact=%.20s %s sent a damaged piece of %s", artifact->spec.name,
           label_of(link).text, gw_piece_label_of(&artifact->listing, arrived->piece).text);
    gw_picker_offer(&artifact->picker, index_of(link), arrived->piece, false);
    Gw__PullRequest request = GW__PULL_REQUEST__INIT;
    request.suspects = &arrived->piece;
    request.n_suspects = 1;
    gw_stream_send(link->stream, &request.base, NULL);
    if (++link->strikes > STRIKE_LIMIT)
        link_failed(link, (gw_error){GW_UNREACHABLE, "it keeps sending damaged pieces"});
}

static void stored(gw_chore *chore) {
    arrival *arrived = (arrival *)chore;
    gw_artifact *artifact = chore->artifact;
    artifact->bytes_unwritten -= arrived->copy->size;
    if (chore->outcome.status != GW_OK)
        gw_artifact_fail(artifact, &chore->outcome);
    if (!gw_artifact_is_over(artifact) && arrived->is_sound) {
        if (arrived->link->call == arrived->call) { /* or it has failed since */
            arrived->link->strikes = arrived->link->failures = 0;
            arrived->link->why.status = GW_OK;
        }
        gw_artifact_hold(artifact, arrived->piece);
        gw_artifact_moved(artifact);
        if (artifact->supplies)
            gw_recent_keep(&artifact->recent, arrived->copy);
        gw_supplies_offer(artifact, arrived->piece, 1);
    } else if (!gw_artifact_is_over(artifact)) {
        reject(artifact, arrived);
    }
    gw_copy_release(arrived->copy);
    free(arrived);
}

/* Copied at once, so that gRPC reuses its buffers while they are still in the cache. */
static gw_status take_piece(gw_link *link, const Gw__Delivery *delivery, gw_reader payload,
                            gw_error *error) {
    gw_artifact *artifact = link->artifact;
    uint32_t piece = delivery->piece;
    gw_arrival kind = gw_picker_arrived(&artifact->picker, index_of(link), piece, gw_now_us());
    if (kind == GW_ARRIVAL_UNASKED)
        return gw_fail(error, GW_UNREACHABLE, "it sent a piece that was not asked for");
    artifact->bytes_fetched += payload.remaining;
    if (kind == GW_ARRIVAL_REPEATED)
        return GW_OK;
    if (payload.remaining != gw_piece_size(&artifact->listing, piece)) { /* a LOST has no bytes */
        gw_picker_lose(&artifact->picker, piece);
        gw_picker_offer(&artifact->picker, index_of(link), piece, false);
        return GW_OK;
    }
    arrival *arrived;
    gw_copy *copy = gw_copy_create(&artifact->recent, &artifact->listing, piece, error);
    if (!copy || GW_NEW(arrived, 1, error) != GW_OK) {
        gw_copy_release(copy);
        gw_artifact_fail(artifact, error);
        return GW_OK;
    }
    *arrived = (arrival){{store, stored}, link, link->call, piece, copy};
    gw_reader_take(&payload, copy->bytes, copy->size);
    artifact->bytes_unwritten += copy->size;
    gw_chore_start(artifact, &arrived->chore, NULL);
    return GW_OK;
}

static gw_status fail_on_other_content(const gw_artifact *artifact, gw_error *error) {
    return gw_fail(error, GW_INVALID,
                   "it has other content under the name %s than this transfer began with: its "
                   "source has changed",
                   artifact->spec.name);
}

static gw_status take_listing(gw_link *link, const Gw__Delivery *delivery, gw_reader payload,
                              gw_error *error) {
    gw_artifact *artifact = link->artifact;
    gw_listing *listing = &artifact->listing;
    if (!artifact->is_listed && gw_listing_unpack(listing, payload, error) != GW_OK) {
        gw_listing_free(listing);
        return gw_fail_within(error, "its manifest was refused");
    }
    if (!artifact->is_listed)
        listing->is_private = delivery->is_private;
    if (!artifact->is_listed && gw_artifact_listed(artifact, error) != GW_OK) {
        gw_artifact_fail(artifact, error);
        return GW_OK;
    }
    if (gw_digest(gw_reader_of(&listing->packed), 0) != delivery->checksum)
        return fail_on_other_content(artifact, error);
    gw_picker_open(&artifact->picker, index_of(link), link->kind != GW_LINK_PEER);
    return GW_OK;
}

static gw_status take_digests(gw_artifact *artifact, uint32_t first, gw_reader payload,
                              gw_error *error) {
    size_t count = payload.remaining / sizeof(gw_sha256);
    if (first > artifact->digest_count || count > artifact->listing.piece_count - first)
        return gw_fail(error, GW_UNREACHABLE, "it sent digests out of order");
    for (size_t piece = first; piece < first + count; piece++) {
        gw_sha256 digest;
        gw_reader_take(&payload, &digest, sizeof digest);
        if (piece == artifact->digest_count) {
            artifact->digests[artifact->digest_count++] = digest;
            gw_artifact_moved(artifact);
        } else if (memcmp(&digest, &artifact->digests[piece], sizeof digest) != 0) {
            return fail_on_other_content(artifact, error);
        }
    }
    return GW_OK;
}

static void take_offer(gw_link *link, uint64_t first, gw_reader payload) {
    gw_picker *picker = &link->artifact->picker;
    for (; payload.remaining > 0 && first < picker->piece_count; first += 8) {
        uint8_t bits;
        gw_reader_take(&payload, &bits, 1);
        for (uint32_t i = 0; i < 8 && first + i < picker->piece_count; i++)
            if (bits >> i & 1)
                gw_picker_offer(picker, index_of(link), (uint32_t)first + i, true);
    }
}

static gw_status take_delivery(gw_link *link, const Gw__Delivery *delivery, gw_reader payload,
                               gw_error *error) {
    bool is_listing = delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_LISTING;
    bool is_digests = delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_DIGESTS;
    if ((is_listing || is_digests) && gw_digest(payload, 0) != delivery->checksum)
        return gw_fail(error, GW_UNREACHABLE, "its manifest was damaged on the way");
    if (is_listing == picked(link)->is_open)
        return gw_fail(error, GW_UNREACHABLE, "it did not send one listing, before all else");
    if (is_listing)
        return take_listing(link, delivery, payload, error);
    if (is_digests)
        return take_digests(link->artifact, delivery->piece, payload, error);
    if (delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_OFFER)
        take_offer(link, delivery->piece, payload);
    if (delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_PIECE ||
        delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_LOST)
        return take_piece(link, delivery, payload, error);
    return GW_OK;
}

static void received(void *context, gw_message *message) {
    gw_link *link = context;
    gw_error error;
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Delivery *delivery =
        gw_unpack(gw_message_reader(message), &gw__delivery__descriptor, &arena, &payload, &error);
    if (!delivery)
        error.status = GW_UNREACHABLE; /* damaged on the way, for all we know */
    bool is_long_listing = delivery && payload.remaining > GW_MIB &&
                           delivery->kind == GW__DELIVERY_KIND__DELIVERY_KIND_LISTING;
    gw_artifact_advance(link->artifact);
    if (!delivery || take_delivery(link, delivery, payload, &error) != GW_OK)
        link_failed(link, error);
    gw_arena_clear(&arena);
    gw_message_release(message);
    if (is_long_listing) /* every link sends it, and pieces do not fit the holes that it leaves */
        malloc_trim(0);
}

static void ended(void *context, const gw_error *why) {
    gw_link *link = context;
    gw_error fault = why->status ? *why : (gw_error){GW_UNREACHABLE, "it hung up"};
    /* A source whose files have changed tells the coordinator, which knows who else has them. */
    if (link->kind == GW_LINK_SOURCE && fault.status == GW_INVALID &&
        link->artifact->membership.has_answered)
        fault.status = GW_UNREACHABLE;
    link->stream = NULL;
    link_failed(link, fault);
}

static void handle(gw_link *link, gw_stream *stream) {
    static const gw_stream_handler handler = {received, ended};
    link->stream = stream;
    link->call = ++link->artifact->last_call;
    gw_stream_handle(stream, &handler, link);
}

static void dial(gw_link *link) {
    const gw_hub *hub = link->artifact->hub;
    gw_address address;
    gw_stream *stream;
    gw_error error;
    if (gw_address_parse(link->address, &address, &error) ||
        gw_security_check(hub->node.security, &address, &error) ||
        gw_stream_open_bulk(hub->loop, hub->node.security, &address, GW_METHOD_PULL, &stream,
                            &error)) {
        link_failed(link, error);
        return;
    }
    Gw__PullRequest request = GW__PULL_REQUEST__INIT;
    request.name = (char *)link->artifact->spec.name;
    handle(link, stream);
    gw_stream_send(stream, &request.base, NULL);
}

static void ask(gw_link *link, int64_t now_us) {
    uint32_t pieces[GW_WINDOW_LIMIT];
    Gw__PullRequest request = GW__PULL_REQUEST__INIT;
    request.pieces = pieces;
    while (
        request.n_pieces < GW_WINDOW_LIMIT &&
        gw_picker_next(&link->artifact->picker, index_of(link), now_us, &pieces[request.n_pieces]))
        request.n_pieces++;
    if (request.n_pieces > 0)
        gw_stream_send(link->stream, &request.base, NULL);
}

/* The link that owes least chooses first, so that a piece comes from whoever is least busy. */
void gw_links_advance(gw_artifact *artifact) {
    gw_link *order[GW_LINK_LIMIT];
    size_t count = 0;
    for (gw_link *link = artifact->links; link < artifact->links + GW_LINK_LIMIT; link++) {
        if (link->kind != GW_LINK_UNUSED && !link->stream && artifact->now_ms >= link->redial_ms)
            dial(link);
        size_t place = count;
        for (; place > 0 && link->stream &&
               picked(order[place - 1])->owed_count > picked(link)->owed_count;
             place--)
            order[place] = order[place - 1];
        order[place] = link;
        count += link->stream != NULL;
    }
    if (gw_artifact_is_over(artifact) || artifact->bytes_unwritten > UNWRITTEN_LIMIT_BYTES)
        return;
    for (size_t i = 0; i < count; i++)
        ask(order[i], gw_now_us());
}

/* The link to `address`, which is made if there is room. */
static gw_link *link_to(gw_artifact *artifact, gw_link_kind kind, const char *address) {
    gw_link *vacant = NULL;
    for (gw_link *link = artifact->links; link < artifact->links + GW_LINK_LIMIT; link++) {
        if (link->kind == kind && kind != GW_LINK_UPLOADER && strcmp(link->address, address) == 0)
            return link;
        if (link->kind == GW_LINK_UNUSED && !vacant)
            vacant = link;
    }
    if (vacant) {
        *vacant = (gw_link){artifact, kind};
        gw_format(vacant->address, sizeof vacant->address, "%s", address);
    }
    return vacant;
}

static bool is_among(const char *address, char *const *addresses, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(address, addresses[i]) == 0)
            return true;
    return false;
}

void gw_links_follow(gw_artifact *artifact, const Gw__TransferPlan *plan) {
    if (artifact->spec.is_source || artifact->phase >= GW_ARTIFACT_WHOLE)
        return;
    for (gw_link *link = artifact->links; link < artifact->links + GW_LINK_LIMIT; link++)
        if ((link->kind == GW_LINK_PEER && !is_among(link->address, plan->peers, plan->n_peers)) ||
            (link->kind == GW_LINK_SOURCE &&
             !is_among(link->address, plan->sources, plan->n_sources)))
            retire(link, NULL);
    if (artifact->spec.is_at_coordinator)
        link_to(artifact, GW_LINK_COORDINATOR,
                gw_address_format(&artifact->hub->node.coordinator).text);
    for (size_t i = 0; i < plan->n_sources; i++)
        link_to(artifact, GW_LINK_SOURCE, plan->sources[i]);
    for (size_t i = 0; i < plan->n_peers; i++)
        link_to(artifact, GW_LINK_PEER, plan->peers[i]);
    uint32_t parts = GW_MAX(plan->parts, 1);
    gw_picker_assign(&artifact->picker, plan->part % parts, parts, gw_now_us());
}

void gw_artifact_accept(gw_artifact *artifact, gw_stream *stream) {
    char host[GW_HOST_BYTES];
    gw_stream_peer(stream, host);
    if (artifact->phase >= GW_ARTIFACT_WHOLE) {
        gw_stream_close(stream, &artifact->fault);
        return;
    }
    gw_link *link = artifact->spec.is_source ? NULL : link_to(artifact, GW_LINK_UPLOADER, host);
    if (link)
        handle(link, stream);
    else
        gw_stream_close(stream, &(gw_error){GW_UNREACHABLE, "it is busy with the same content"});
}

void gw_links_close(gw_artifact *artifact, const gw_error *why) {
    for (gw_link *link = artifact->links; link < artifact->links + GW_LINK_LIMIT; link++)
        if (link->kind != GW_LINK_UNUSED)
            retire(link, why);
}

/* Whoever owes a piece; else whoever failed; else a source, which has not offered what is lacking.
 */
void gw_links_blame(const gw_artifact *artifact, char *out, size_t size) {
    const gw_link *worst = NULL;
    int worst_guilt = 0;
    for (const gw_link *link = artifact->links; link < artifact->links + GW_LINK_LIMIT; link++) {
        int guilt = link->kind == GW_LINK_UNUSED
                        ? 0
                        : 1 + (link->kind != GW_LINK_PEER) + 2 * (link->why.status != GW_OK) +
                              4 * (picked(link)->owed_count > 0);
        worst = guilt > worst_guilt ? link : worst;
        worst_guilt = GW_MAX(guilt, worst_guilt);
    }
    if (worst_guilt <= 1)
        gw_format(out, size, "a source%s%s", artifact->last_loss.status ? ", having lost " : "",
                  artifact->last_loss.message);
    else
        gw_format(out, size, "%s", worst->why.status ? worst->why.message : label_of(worst).text);
}
