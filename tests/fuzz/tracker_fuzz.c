/* Share, into tracker.h: eight nodes, of which the first two are sources. */
#include "server/coordinator/core/tracker.h"
#include "tests/fuzz/script.h"

enum {
    NODES = 8,
    SOURCES = 2
};

#define ID "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
#define OTHER_ID "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static struct world {
    gw_tracker *tracker;
    gw_effects effects;
    int64_t now_ms;
    gw_peer peers[NODES], last_peer;
} world;

static gw_moment now(void) {
    return (gw_moment){world.now_ms, &world.effects};
}

static void lose(uint8_t who, gw_piece changes) {
    gw_tracker_peer_lost(world.tracker, world.peers[who % NODES], now());
    world.peers[who % NODES] = 0;
}

/* With 8 in `who` it is whole, with 16 it has no id yet, and with 32 it has other content. */
static void stand(uint8_t who, gw_piece changes) {
    Gw__Standing honest = GW__STANDING__INIT;
    honest.name = "a";
    honest.address = (char[]){'h', ':', (char)('1' + who % NODES), '\0'};
    honest.is_source = who % NODES < SOURCES;
    honest.is_whole = who & 8;
    honest.id = who & 16 ? "" : who & 32 ? OTHER_ID : ID;
    honest.copy_id = 100U + who % NODES;
    honest.receivers = honest.is_source ? 3 : 0;
    const Gw__Standing *standing = changed(&honest, changes);
    gw_peer *peer = &world.peers[who % NODES];
    *peer = *peer ? *peer : ++world.last_peer;
    if (standing)
        gw_tracker_received(world.tracker, *peer, standing, now());
    else
        lose(who, changes);
}

static void tick(uint8_t ticks, gw_piece changes) {
    world.now_ms += 250L * ticks;
    gw_tracker_tick(world.tracker, now());
}

const move moves[] = {{stand, &gw__standing__descriptor}, {lose}, {tick}};
const size_t move_count = GW_COUNT(moves);

static void check_plan(const Gw__TransferPlan *plan) {
    assert_is_all_text(plan);
    GW_ASSERT(plan->part < GW_MAX(plan->parts, 1) && plan->parts <= NODES);
    GW_ASSERT(!plan->id[0] || gw_sha256_is_text(plan->id));
    for (size_t i = 1; i < plan->n_served; i++)
        GW_ASSERT(plan->served[i - 1] < plan->served[i]); /* each copy counts once */
    REACHED("a ring of receivers", plan->n_peers == 2 && plan->n_sources > 0);
    REACHED("a transfer's end", plan->is_over);
}

/* A member that has been closed is forgotten, since the driver will not say that it is lost. */
static void carry_out(void) {
    GW_ASSERT(world.effects.fault.status == GW_OK);
    for (size_t i = 0; i < world.effects.count; i++) {
        const gw_effect *effect = &world.effects.items[i];
        gw_piece bytes = {gw_effect_bytes(&world.effects, effect), effect->size};
        size_t who = 0;
        while (who < NODES && world.peers[who] != effect->peer)
            who++;
        GW_ASSERT(who < NODES || effect->kind == GW_EFFECT_LOG);
        if (effect->kind == GW_EFFECT_SEND)
            check_plan(decoded(bytes, &gw__transfer_plan__descriptor, NULL));
        else
            assert_is_text((const char *)bytes.bytes);
        if (effect->kind == GW_EFFECT_CLOSE)
            world.peers[who] = 0;
    }
    gw_effects_clear(&world.effects);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    gw_error error;
    world = (struct world){0};
    GW_ASSERT(gw_tracker_create(&world.tracker, &error) == GW_OK);
    play_script(bytes, size, carry_out);
    gw_tracker_destroy(world.tracker);
    gw_effects_free(&world.effects);
    return 0;
}
