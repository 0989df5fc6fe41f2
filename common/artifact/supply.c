/* Serves one puller: the manifest as it grows, offers as pieces arrive, and what it asks for. */
#include <string.h>

#include "common/artifact/artifact_state.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"

/* Pieces that have been read and have not yet left, over all of the process's pullers. */
#define PARCEL_LIMIT_BYTES (16 * GW_MIB)
/* Those that a frozen or slow puller has left lying count apart, or a few would stop all others. */
#define OVERDUE_LIMIT_BYTES (32 * GW_MIB)
/* Where it has come to a standstill all the same, more is set aside. */
#define STANDSTILL_LIMIT_BYTES (256 * GW_MIB)
#define DIGESTS_AT_ONCE 8192U

enum {
    SUPPLY_LIMIT = 8192,
    PARCELS_AT_ONCE = 2, /* one is read while the other leaves */
    ORDER_LIMIT = 2 * GW_WINDOW_LIMIT,
    OVERDUE_MS = 500,
    STOPPED_MS = 3000
};

typedef struct order {
    uint32_t piece;
    bool is_suspect;
} order;

struct gw_supply {
    gw_hub *hub;
    gw_artifact *artifact; /* NULL for a stranger */
    gw_supply *next;
    gw_stream *stream; /* NULL once it has ended */
    bool is_upload, has_listed, is_lending;
    uint32_t digests_sent;
    gw_loan manifest;
    order orders[ORDER_LIMIT];
    uint32_t orders_taken, orders_placed, parcels;
    size_t parcel_bytes, overdue_bytes; /* its shares of the hub's */
    int64_t moved_ms;                   /* when a parcel was last made */
    uint64_t request;                   /* the number of its last, among the hub's */
    gw_task turn;                       /* while it waits for the hub's budget */
};

typedef struct parcel {
    gw_chore chore;
    gw_supply *supply;
    order order;
    gw_loan loan;
    gw_copy *copy;
} parcel;

static void free_if_unused(gw_supply *supply) {
    if (supply->stream || supply->is_lending || supply->parcels > 0 || supply->turn.queued)
        return;
    supply->hub->supply_count--;
    if (supply->artifact) {
        supply->artifact->supply_count--;
        gw_artifact_advance(supply->artifact);
    }
    free(supply);
}

static void unlist(gw_supply *supply) {
    gw_supply **link = supply->artifact ? &supply->artifact->supplies : &supply->hub->strangers;
    while (*link != supply)
        link = &(*link)->next;
    *link = supply->next;
}

static void set_aside(gw_supply *supply) {
    supply->hub->parcel_bytes -= supply->parcel_bytes;
    supply->hub->overdue_bytes += supply->parcel_bytes;
    supply->overdue_bytes += supply->parcel_bytes;
    supply->parcel_bytes = 0;
}

/* Without `why`, it does not wait for the puller to read what is on its way. */
static void end(gw_supply *supply, const gw_error *why) {
    unlist(supply);
    if (supply->hub->overdue_bytes + supply->parcel_bytes <= STANDSTILL_LIMIT_BYTES)
        set_aside(supply);
    if (supply->is_upload || !why)
        gw_stream_abort(supply->stream);
    else
        gw_stream_close(supply->stream, why);
    supply->stream = NULL;
    free_if_unused(supply);
}

static void deliver(gw_supply *supply, Gw__DeliveryKind kind, uint32_t piece, gw_loan *payload) {
    Gw__Delivery delivery = GW__DELIVERY__INIT;
    delivery.kind = kind;
    delivery.is_private =
        kind == GW__DELIVERY_KIND__DELIVERY_KIND_LISTING && supply->artifact->listing.is_private;
    delivery.piece = piece;
    if (payload == &supply->manifest)
        delivery.checksum = gw_digest(gw_reader_of(&payload->memory), 0);
    gw_stream_send(supply->stream, &delivery.base, payload);
}

static void offer(gw_supply *supply, uint32_t first, uint32_t count) {
    Gw__Delivery delivery = GW__DELIVERY__INIT;
    delivery.kind = GW__DELIVERY_KIND__DELIVERY_KIND_OFFER;
    delivery.piece = first / 8 * 8;
    delivery.payload = (ProtobufCBinaryData){GW_DIVIDE_UP(first + count, 8) - first / 8,
                                             (uint8_t *)supply->artifact->held + first / 8};
    gw_stream_send(supply->stream, &delivery.base, NULL);
}

void gw_supplies_offer(gw_artifact *artifact, uint32_t first, uint32_t count) {
    for (gw_supply *supply = artifact->supplies; supply; supply = supply->next)
        if (supply->has_listed)
            offer(supply, first, count);
}

static void pump(void *context);

static void manifest_returned(void *context) {
    ((gw_supply *)context)->is_lending = false;
    pump(context);
}

static void lend_manifest(gw_supply *supply, Gw__DeliveryKind kind, gw_piece part) {
    supply->is_lending = true;
    supply->manifest.returned = (gw_task){manifest_returned, supply};
    gw_loan_begin(&supply->manifest, supply->hub->loop, part);
    deliver(supply, kind, supply->digests_sent, &supply->manifest);
    gw_loan_end(&supply->manifest);
}

static void send_manifest(gw_supply *supply) {
    gw_artifact *artifact = supply->artifact;
    uint32_t count = GW_MIN(artifact->digest_count - supply->digests_sent, DIGESTS_AT_ONCE);
    if (!supply->has_listed) {
        supply->has_listed = true;
        lend_manifest(supply, GW__DELIVERY_KIND__DELIVERY_KIND_LISTING, artifact->listing.packed);
        offer(supply, 0, artifact->listing.piece_count);
    } else if (count > 0) {
        lend_manifest(
            supply, GW__DELIVERY_KIND__DELIVERY_KIND_DIGESTS,
            (gw_piece){artifact->digests[supply->digests_sent].bytes, count * sizeof(gw_sha256)});
        supply->digests_sent += count;
    }
}

static void give_turns(gw_hub *hub) {
    for (gw_task *turn; hub->parcel_bytes < PARCEL_LIMIT_BYTES &&
                        (turn = gw_task_queue_pop(&hub->waiting_for_parcels));)
        turn->run(turn->context);
}

static void drop_parcel(void *context) {
    parcel *sent = context;
    gw_supply *supply = sent->supply;
    gw_hub *hub = supply->hub;
    size_t bytes = supply->artifact->listing.piece_bytes;
    if (supply->overdue_bytes > 0) {
        supply->overdue_bytes -= bytes;
        hub->overdue_bytes -= bytes;
    } else {
        supply->parcel_bytes -= bytes;
        hub->parcel_bytes -= bytes;
    }
    hub->returned_ms = gw_now_ms();
    gw_copy_release(sent->copy);
    free(sent);
    give_turns(hub);
    supply->parcels--;
    pump(supply);
}

static gw_status read_parcel(gw_chore *chore, gw_error *error) {
    parcel *read = (parcel *)chore;
    gw_artifact *artifact = chore->artifact;
    uint32_t piece = read->order.piece;
    gw_sha256 digest;
    GW_TRY(gw_storage_read(&artifact->storage, piece, read->copy->bytes, error));
    if (!read->order.is_suspect)
        return GW_OK;
    GW_TRY(gw_sha256_of((gw_piece){read->copy->bytes, read->copy->size}, &digest, error));
    if (memcmp(&digest, &artifact->digests[piece], sizeof digest) == 0)
        return GW_OK;
    return gw_fail(error, GW_INVALID, "in %.200s, %s changed while it was being sent",
                   artifact->storage.path.text, gw_piece_label_of(&artifact->listing, piece).text);
}

static void send_parcel(parcel *read) {
    gw_supply *supply = read->supply;
    uint32_t piece = read->order.piece;
    bool is_sound = read->chore.outcome.status == GW_OK;
    read->loan.returned = (gw_task){drop_parcel, read};
    gw_loan_begin(&read->loan, supply->hub->loop, (gw_piece){read->copy->bytes, read->copy->size});
    if (supply->stream && read->order.is_suspect) {
        offer(supply, piece, 1);
    } else if (supply->stream && is_sound) {
        deliver(supply, GW__DELIVERY_KIND__DELIVERY_KIND_PIECE, piece, &read->loan);
        supply->artifact->bytes_sent += read->copy->size;
        supply->hub->progress++;
    } else if (supply->stream) {
        deliver(supply, GW__DELIVERY_KIND__DELIVERY_KIND_LOST, piece, NULL);
    }
    gw_loan_end(&read->loan);
}

static void parcel_read(gw_chore *chore) {
    parcel *read = (parcel *)chore;
    if (chore->outcome.status != GW_OK)
        gw_artifact_lose(chore->artifact, read->order.piece, &chore->outcome);
    send_parcel(read);
}

/* If memory has run out, the puller is told that the piece is lost, and asks elsewhere. */
static void fill_order(gw_supply *supply, order next) {
    gw_artifact *artifact = supply->artifact;
    gw_error error;
    gw_copy *recent = NULL, *copy = NULL;
    parcel *read;
    if (gw_bits_has(artifact->held, next.piece)) {
        recent = gw_recent_find(&artifact->recent, next.piece, next.is_suspect);
        copy = recent ? recent
                      : gw_copy_create(&artifact->recent, &artifact->listing, next.piece, &error);
    }
    if (!copy || GW_NEW(read, 1, &error) != GW_OK) {
        gw_copy_release(copy);
        if (!next.is_suspect)
            deliver(supply, GW__DELIVERY_KIND__DELIVERY_KIND_LOST, next.piece, NULL);
        return;
    }
    *read = (parcel){{read_parcel, parcel_read, artifact}, supply, next, .copy = copy};
    supply->parcels++;
    supply->moved_ms = artifact->now_ms;
    supply->parcel_bytes += artifact->listing.piece_bytes;
    supply->hub->parcel_bytes += artifact->listing.piece_bytes;
    if (recent)
        send_parcel(read);
    else
        gw_chore_start(artifact, &read->chore, supply->hub->reader);
}

static void pump(void *context) {
    gw_supply *supply = context;
    if (!supply->stream) {
        free_if_unused(supply);
        return;
    }
    if (supply->artifact->is_listed && !supply->is_lending)
        send_manifest(supply);
    while (supply->orders_taken != supply->orders_placed && supply->parcels < PARCELS_AT_ONCE) {
        if (supply->hub->parcel_bytes >= PARCEL_LIMIT_BYTES) {
            gw_task_queue_push(&supply->hub->waiting_for_parcels, &supply->turn);
            return;
        }
        fill_order(supply, supply->orders[supply->orders_taken++ % ORDER_LIMIT]);
    }
}

/* On a busy link every parcel is late, but some keep coming back. If none does while others wait,
 * the pullers that hold them have stopped. Those that nothing more can be set aside for are ended.
 */
static void relieve(gw_supply *supply) {
    gw_hub *hub = supply->hub;
    int64_t late_ms = supply->artifact->now_ms - supply->moved_ms;
    bool is_still = hub->waiting_for_parcels.first && gw_now_ms() - hub->returned_ms >= OVERDUE_MS;
    size_t limit_bytes = is_still ? STANDSTILL_LIMIT_BYTES : OVERDUE_LIMIT_BYTES;
    if (late_ms < OVERDUE_MS || supply->parcels == 0)
        return;
    if (hub->overdue_bytes + supply->parcel_bytes <= limit_bytes)
        set_aside(supply);
    else if (is_still && late_ms >= STOPPED_MS && !supply->is_upload)
        end(supply, NULL);
}

void gw_supplies_advance(gw_artifact *artifact) {
    for (gw_supply *supply = artifact->supplies, *next; supply; supply = next) {
        next = supply->next;
        if (!supply->is_lending && artifact->is_listed)
            send_manifest(supply);
        relieve(supply);
    }
    give_turns(artifact->hub);
}

static gw_status place_orders(gw_supply *supply, const uint32_t *pieces, size_t count,
                              bool are_suspect, gw_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (!supply->has_listed || pieces[i] >= supply->artifact->listing.piece_count)
            return gw_fail(error, GW_UNREACHABLE, "there is no piece %u", pieces[i]);
        if (supply->orders_placed - supply->orders_taken == ORDER_LIMIT)
            return gw_fail(error, GW_UNREACHABLE, "over %d pieces were asked for at once",
                           ORDER_LIMIT);
        supply->orders[supply->orders_placed++ % ORDER_LIMIT] = (order){pieces[i], are_suspect};
    }
    return GW_OK;
}

static void attach(gw_supply *supply, gw_artifact *artifact) {
    gw_supply **list = artifact ? &artifact->supplies : &supply->hub->strangers;
    supply->artifact = artifact;
    supply->next = *list;
    *list = supply;
    if (artifact) {
        artifact->supply_count++;
        gw_artifact_advance(artifact);
    }
}

static gw_status introduce(gw_supply *supply, const char *name, gw_error *error) {
    gw_artifact *found = supply->hub->artifacts;
    while (found && (strcmp(found->spec.name, name) != 0 || !found->spec.is_shared ||
                     gw_artifact_is_over(found)))
        found = found->next;
    if (!found)
        return gw_fail(error, GW_UNREACHABLE, "it is not sharing %.100s", name);
    unlist(supply);
    attach(supply, found);
    return GW_OK;
}

static gw_status take_request(gw_supply *supply, const Gw__PullRequest *request, gw_error *error) {
    if (!supply->artifact)
        GW_TRY(introduce(supply, request->name, error));
    supply->request = ++supply->hub->requests;
    if (supply->is_upload)
        supply->artifact->upload.has_answered = supply->artifact->upload.ever_answered = true;
    GW_TRY(place_orders(supply, request->pieces, request->n_pieces, false, error));
    return place_orders(supply, request->suspects, request->n_suspects, true, error);
}

static void stop(gw_supply *supply, const gw_error *why) {
    gw_artifact *uploaded = supply->is_upload ? supply->artifact : NULL;
    end(supply, why);
    if (uploaded)
        gw_upload_ended(uploaded, why);
}

static void received(void *context, gw_message *message) {
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__PullRequest *request =
        gw_unpack(gw_message_reader(message), &gw__pull_request__descriptor, &arena, NULL, &error);
    gw_message_release(message);
    if (request && take_request(context, request, &error) == GW_OK)
        pump(context);
    else
        stop(context, &error);
    gw_arena_clear(&arena);
}

static void ended(void *context, const gw_error *why) {
    ((gw_supply *)context)->stream = NULL;
    stop(context, why);
}

/* Whoever has asked for nothing for longest makes room. If it still wants pieces it calls again. */
static void make_room(gw_hub *hub) {
    gw_supply *idlest = NULL;
    for (gw_artifact *artifact = hub->artifacts; artifact; artifact = artifact->next)
        for (gw_supply *supply = artifact->supplies; supply; supply = supply->next)
            if (!supply->is_upload && (!idlest || supply->request < idlest->request))
                idlest = supply;
    if (idlest)
        end(idlest, NULL);
}

static gw_status create(gw_hub *hub, gw_artifact *artifact, gw_stream *stream, bool is_upload,
                        gw_error *error) {
    static const gw_stream_handler handler = {received, ended};
    gw_supply *supply;
    if (hub->supply_count >= SUPPLY_LIMIT)
        make_room(hub);
    if (hub->supply_count >= 2 * SUPPLY_LIMIT) /* the network has not let go of those that ended */
        return gw_fail(error, GW_UNREACHABLE, "it is serving %u others", hub->supply_count);
    GW_TRY(GW_NEW(supply, 1, error));
    *supply = (gw_supply){hub, .stream = stream, .is_upload = is_upload, .request = ++hub->requests,
                          .turn = {pump, supply}};
    hub->supply_count++;
    attach(supply, artifact);
    gw_stream_handle(stream, &handler, supply);
    return GW_OK;
}

gw_status gw_supply_upload(gw_artifact *artifact, gw_stream *stream, gw_error *error) {
    return create(artifact->hub, artifact, stream, true, error);
}

void gw_artifact_serve(gw_artifact *artifact, gw_stream *stream) {
    gw_error error = artifact->fault;
    if (gw_artifact_is_over(artifact) || create(artifact->hub, artifact, stream, false, &error))
        gw_stream_close(stream, &error);
}

void gw_supply_called(void *hub, gw_stream *stream) {
    gw_error error;
    if (create(hub, NULL, stream, false, &error) != GW_OK)
        gw_stream_close(stream, &error);
}

void gw_supplies_close(gw_supply **list, const gw_error *why) {
    for (gw_supply *supply = *list, *next; supply; supply = next) {
        next = supply->next;
        end(supply, why);
    }
}
