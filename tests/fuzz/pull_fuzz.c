/* Pull and Upload at both ends, and Share's plans: a real source and a real receiver, both in
 * memory, with the script between them. */
#include "common/artifact/piece_server.h"
#include "common/base/log.h"
#include "common/wire/digest.h"
#include "tests/fuzz/network.h"

typedef enum route {
    FROM_COORDINATOR,
    TO_COORDINATOR,
    BETWEEN_PEERS,
    ROUTES
} route;

static uint8_t large[128 * GW_KIB + 5] = {1, 2, 3};
static const gw_memory_file files[] = {{"a", {large, sizeof large}}, {"b/c", {large, 9}}};

static struct world {
    gw_hub *hubs[2];
    gw_artifact *source, *receiver;
    gw_sha256_text id;
    bool expects_id;
    route route;
    bool is_answered[END_LIMIT];
} world;

static void nothing(void *context) {
}

static void close_artifact(uint8_t who, gw_piece changes) {
    gw_artifact **closed = who % 2 ? &world.receiver : &world.source;
    if (*closed)
        gw_artifact_close(*closed);
    *closed = NULL;
}

static void end_world(void) {
    for (uint8_t i = 0; i < 2 && world.hubs[i]; i++) {
        close_artifact(i, (gw_piece){0});
        gw_hub_stop(world.hubs[i]);
    }
    network_clear();
    for (size_t i = 0; i < 2 && world.hubs[i]; i++) {
        const gw_send_pool *pool = gw_hub_send_pool(world.hubs[i]);
        GW_ASSERT(pool->puller_count == 0 && pool->buffer_bytes == 0 && pool->overdue_bytes == 0);
        gw_hub_destroy(world.hubs[i]);
    }
    world = (struct world){0};
}

static gw_artifact *open_artifact(size_t side, gw_artifact_spec spec) {
    static const gw_node_options node = {.coordinator = {"127.0.0.1", 1}};
    gw_artifact *artifact;
    gw_error error;
    GW_ASSERT(gw_hub_create(NULL, &node, &world.hubs[side], &error) == GW_OK);
    /* The hub does not listen: its calls come from `answer`. */
    gw_artifact_context_advertise(gw_hub_context(world.hubs[side]), &node.coordinator);
    spec.name = "a";
    spec.is_shared = world.route == BETWEEN_PEERS;
    spec.timeouts = GW_TRANSFER_TIMEOUTS_INIT;
    spec.changed = spec.closed = nothing;
    GW_ASSERT(gw_artifact_open(world.hubs[side], &spec, &artifact, &error) == GW_OK);
    network_run_tasks();
    return artifact;
}

/* With 4 in `who` the receiver does not know the id beforehand. */
static void begin(uint8_t who, gw_piece changes) {
    end_world();
    world.route = (route)(who % 4 % ROUTES);
    world.source =
        open_artifact(0, (gw_artifact_spec){.is_source = true,
                                            .files = files,
                                            .file_count = GW_COUNT(files),
                                            .is_uploaded = world.route == TO_COORDINATOR});
    world.id = gw_artifact_measure(world.source).id;
    world.expects_id = !(who & 4);
    world.receiver =
        open_artifact(1, (gw_artifact_spec){.id = world.expects_id ? world.id.text : NULL,
                                            .most_bytes = GW_MIB,
                                            .is_at_coordinator = world.route == FROM_COORDINATOR});
}

static bool is_for(const gw_stream *end, const char *method) {
    return strcmp(end->method, method) == 0;
}

/* As the coordinator or a listener would. Share's other end is the script. */
static void answer(gw_stream *end) {
    bool is_upload = is_for(end, GW_METHOD_UPLOAD);
    gw_artifact *owner = is_upload ? world.receiver : world.source;
    if (is_for(end, GW_METHOD_SHARE))
        return;
    if (world.route == BETWEEN_PEERS) {
        gw_send_pool_accept(gw_hub_send_pool(world.hubs[0]), end);
        return;
    }
    network_take(end, false);
    if (!owner)
        gw_stream_abort(end);
    else
        (is_upload ? gw_artifact_accept : gw_artifact_serve)(owner, end);
}

static void settle(void) {
    for (size_t i = 0; i < network.count; i++) {
        network_run_tasks();
        if (i % 2 && !world.is_answered[i]) {
            world.is_answered[i] = true;
            answer(&network.ends[i]);
        }
        network_end_if_due(&network.ends[i]);
    }
    network_run_tasks();
}

/* The newest end that reads deliveries, or else requests; `who` counts back from there. */
static gw_stream *reader_of(bool deliveries, unsigned who) {
    for (size_t i = network.count; i-- > 0;) {
        gw_stream *end = &network.ends[i];
        if (!is_for(end, GW_METHOD_SHARE) && end->is_owned &&
            (is_for(end, GW_METHOD_UPLOAD) == i % 2) == deliveries && who-- == 0)
            return end;
    }
    return NULL;
}

/* With 2 in `who` the payload is left to the changes, and with 4 all is. With 8 a byte of the
 * payload is damaged. */
static void deliver(uint8_t who, gw_piece changes) {
    gw_stream *end = reader_of(true, who % 2);
    if (!end)
        return;
    gw_piece bytes = concatenated(who & 4 ? (gw_piece){0} : network_take(end, !(who & 2)), changes);
    if (who & 8 && bytes.size > 64)
        ((uint8_t *)bytes.bytes)[32] ^= 1;
    network_deliver(end, bytes);
}

/* Another listing, under a right checksum. */
static void list(uint8_t who, gw_piece changes) {
    gw_stream *end = reader_of(true, who % 2);
    if (!end)
        return;
    Gw__Listing cuts = {PROTOBUF_C_MESSAGE_INIT(&gw__listing__descriptor), 128 * GW_KIB};
    gw_piece listing = changed_bytes(&cuts, changes);
    Gw__Delivery delivery = {PROTOBUF_C_MESSAGE_INIT(&gw__delivery__descriptor),
                             GW__DELIVERY_KIND__DELIVERY_KIND_LISTING,
                             .checksum = gw_digest(gw_reader_of(&listing), 0),
                             .payload = {listing.size, (uint8_t *)listing.bytes}};
    network_take(end, false);
    network_deliver(end, changed_bytes(&delivery, (gw_piece){0}));
}

static void request(uint8_t who, gw_piece changes) {
    gw_stream *end = reader_of(false, who % 2);
    if (end)
        network_deliver(end,
                        concatenated(who & 4 ? (gw_piece){0} : network_take(end, true), changes));
}

static void plan(uint8_t who, gw_piece changes) {
    Gw__TransferPlan honest = GW__TRANSFER_PLAN__INIT;
    honest.id = world.source ? world.id.text : "";
    honest.parts = 1;
    honest.sources = (char *[]){"127.0.0.1:2"};
    honest.peers = (char *[]){"127.0.0.1:3"};
    honest.n_sources = !(who & 1);
    honest.n_peers = who >> 1 & 1;
    for (size_t i = 0; i < network.count; i += 2)
        if (is_for(&network.ends[i], GW_METHOD_SHARE))
            network_deliver(&network.ends[i], changed_bytes(&honest, changes));
}

/* Every end gets its next message. */
static void flow(uint8_t who, gw_piece changes) {
    for (size_t i = 0; i < network.count; i++)
        if (network.ends[i].inbox)
            network_deliver(&network.ends[i], network_take(&network.ends[i], true));
}

static void cut(uint8_t who, gw_piece changes) {
    if (network.count == 0)
        return;
    gw_stream *end = &network.ends[who % network.count];
    end->is_cut = other_end(end)->is_cut = true;
}

static void tick(uint8_t seconds, gw_piece changes) {
    for (size_t i = 0; i < 2 && world.hubs[i]; i++) {
        gw_piece_server *server = gw_hub_send_pool(world.hubs[i])->servers;
        if (server)
            server->life->now_ms += 300 + seconds * 1000L;
    }
    network_fire_timers();
}

const move moves[] = {{begin},
                      {deliver, &gw__delivery__descriptor},
                      {list, &gw__listing__descriptor},
                      {request, &gw__pull_request__descriptor},
                      {plan, &gw__transfer_plan__descriptor},
                      {flow},
                      {cut},
                      {tick},
                      {close_artifact}};
const size_t move_count = GW_COUNT(moves);

/* Whatever was said on the way, a receiver that knew the id has either those bytes or none. */
static void check_receiver(void) {
    settle();
    const gw_artifact *receiver = world.receiver;
    if (!receiver)
        return;
    gw_artifact_status status = gw_artifact_measure(receiver);
    assert_is_text(status.fault.message);
    if (!world.expects_id || status.phase < GW_ARTIFACT_WHOLE || status.phase == GW_ARTIFACT_FAILED)
        return;
    for (size_t i = 0; i < GW_COUNT(files); i++) {
        gw_piece copy = gw_artifact_file(receiver, files[i].path);
        GW_ASSERT(copy.size == files[i].content.size &&
                  memcmp(copy.bytes, files[i].content.bytes, copy.size) == 0);
    }
    REACHED("a whole pull", world.route == FROM_COORDINATOR);
    REACHED("a whole upload", world.route == TO_COORDINATOR);
    REACHED("a whole copy from peers", world.route == BETWEEN_PEERS);
    REACHED("a whole copy after damage", status.bytes_fetched > status.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    gw_log_configure("fuzzer", GW_LOG_ERROR);
    play_script(bytes, size, check_receiver);
    end_world();
    return 0;
}
