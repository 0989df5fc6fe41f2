#include "common/artifact/picker.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"

/* Over all links. It may be held twice: by gRPC, and on its way to the disk. */
#define IN_FLIGHT_LIMIT_BYTES (18 * GW_MIB)

enum {
    SLOW_FACTOR = 4,
    UNTRIED_PACE_US = 25000,
    LEAST_STALL_US = 250000 /* a shorter wait is the ring's own delay, or a busy machine */
};

gw_status gw_picker_init(gw_picker *picker, uint32_t piece_count, uint32_t piece_bytes,
                         uint64_t seed, gw_error *error) {
    size_t words = gw_bits_words(piece_count);
    picker->piece_count = piece_count;
    picker->piece_bytes = piece_bytes;
    picker->seed = seed;
    picker->in_flight_bytes = IN_FLIGHT_LIMIT_BYTES;
    GW_TRY(GW_NEW(picker->lacking, (2 + GW_LINK_LIMIT) * words, error));
    picker->asked = picker->lacking + words;
    for (size_t i = 0; i < GW_LINK_LIMIT; i++)
        picker->links[i].offered = picker->lacking + (2 + i) * words;
    return GW_OK;
}

void gw_picker_free(gw_picker *picker) {
    free(picker->lacking);
}

void gw_picker_assign(gw_picker *picker, uint32_t part, uint32_t parts, int64_t now_us) {
    if (picker->parts == 0)
        picker->busy_us = now_us;
    picker->part = part;
    picker->parts = parts;
}

void gw_picker_mark(gw_picker *picker, bool is_lacking, int64_t now_us) {
    if (is_lacking)
        gw_bits_add(picker->lacking, picker->marked);
    picker->marked++;
    picker->busy_us = now_us;
}

void gw_picker_lose(gw_picker *picker, uint32_t piece) {
    gw_bits_add(picker->lacking, piece);
}

void gw_picker_open(gw_picker *picker, uint32_t link, bool is_source) {
    picker->links[link].is_open = true;
    picker->links[link].is_source = is_source;
}

static uint32_t place_of(const gw_picker_link *link, uint32_t piece) {
    uint32_t place = 0;
    while (place < link->owed_count && link->owed[place].piece != piece)
        place++;
    return place;
}

static void settle(gw_picker *picker, gw_picker_link *link, uint32_t place) {
    uint32_t piece = link->owed[place].piece;
    memmove(link->owed + place, link->owed + place + 1,
            (--link->owed_count - place) * sizeof(gw_request));
    for (size_t i = 0; i < GW_LINK_LIMIT; i++)
        if (place_of(&picker->links[i], piece) < picker->links[i].owed_count)
            return;
    gw_bits_remove(picker->asked, piece);
}

void gw_picker_close(gw_picker *picker, uint32_t index) {
    gw_picker_link *link = &picker->links[index];
    if (!link->is_open)
        return;
    while (link->owed_count > 0)
        settle(picker, link, link->owed_count - 1);
    memset(link->offered, 0, gw_bits_words(picker->piece_count) * sizeof(uint64_t));
    *link = (gw_picker_link){.offered = link->offered};
}

void gw_picker_offer(gw_picker *picker, uint32_t link, uint32_t piece, bool is_offered) {
    (is_offered ? gw_bits_add : gw_bits_remove)(picker->links[link].offered, piece);
}

static int64_t silence_us(const gw_picker_link *link, int64_t now_us) {
    return link->owed_count ? now_us - GW_MAX(link->delivered_us, link->owed[0].asked_us) : 0;
}

static bool is_outpaced(const gw_picker_link *link, const gw_picker_link *rival, int64_t least_us,
                        int64_t now_us) {
    int64_t rival_us = rival->pace_us ? rival->pace_us : UNTRIED_PACE_US;
    return link->pace_us > GW_MAX(SLOW_FACTOR * rival_us, least_us) ||
           silence_us(link, now_us) > GW_MAX(SLOW_FACTOR * rival_us, LEAST_STALL_US);
}

/* Two pieces, so that one is asked for while the other arrives, and more where the delay is long.
 */
static uint32_t window_of(const gw_picker *picker, const gw_picker_link *link) {
    uint64_t sharers = 0;
    for (size_t i = 0; i < GW_LINK_LIMIT; i++)
        sharers += picker->links[i].is_open;
    uint64_t most = GW_CLAMP(picker->in_flight_bytes / picker->piece_bytes / GW_MAX(sharers, 1), 1,
                             GW_WINDOW_LIMIT);
    int64_t wanted = link->pace_us ? 1 + 3 * link->quickest_us / (2 * link->pace_us) : 0;
    return (uint32_t)GW_MIN((uint64_t)GW_MAX(wanted, 2), most);
}

/* The pieces in one word that `link` could be asked for. */
static uint64_t choices(const gw_picker *picker, const gw_picker_link *link, size_t word) {
    return picker->lacking[word] & ~picker->asked[word] & link->offered[word];
}

/* The lowest such piece of a part, so that files are written nearly in order. */
static bool find_lowest(const gw_picker *picker, const gw_picker_link *link, uint32_t part,
                        uint32_t parts, uint32_t *piece) {
    for (size_t word = 0; word < gw_bits_words(picker->piece_count); word++) {
        for (uint64_t bits = choices(picker, link, word); bits; bits &= bits - 1) {
            *piece = (uint32_t)word * 64 + (uint32_t)__builtin_ctzll(bits);
            if (*piece % parts == part)
                return true;
        }
    }
    return false;
}

/* At random, so that receivers that take the same part over seldom take the same piece. */
static bool find_any(gw_picker *picker, const gw_picker_link *link, uint32_t *piece) {
    size_t words = gw_bits_words(picker->piece_count);
    uint64_t count = 0;
    for (size_t word = 0; word < words; word++)
        count += (uint64_t)__builtin_popcountll(choices(picker, link, word));
    uint64_t chosen = count ? gw_random(picker->seed, picker->draws++) % count : 0;
    for (size_t word = 0; count && word < words; word++) {
        for (uint64_t bits = choices(picker, link, word); bits; bits &= bits - 1) {
            *piece = (uint32_t)word * 64 + (uint32_t)__builtin_ctzll(bits);
            if (chosen-- == 0)
                return true;
        }
    }
    return false;
}

/* Not while the peers have more for it: a receiver that is behind would only keep new pieces from
 * the ring, and the others would fetch them a second time. */
static bool find_at_source(gw_picker *picker, const gw_picker_link *source, int64_t now_us,
                           uint32_t *piece) {
    for (uint32_t i = 0; i < GW_LINK_LIMIT; i++) {
        const gw_picker_link *peer = &picker->links[i];
        if (!peer->is_open || peer->is_source || is_outpaced(peer, source, 0, now_us))
            continue;
        if (!find_lowest(picker, peer, 0, 1, piece))
            continue;
        if (peer->owed_count >= window_of(picker, peer)) /* and not just a trickle */
            picker->busy_us = now_us;
        return false;
    }
    if (find_lowest(picker, source, picker->part, picker->parts, piece)) {
        picker->busy_us = now_us;
        return true;
    }
    int64_t idle_limit_us = LEAST_STALL_US + SLOW_FACTOR * source->pace_us;
    return picker->marked == picker->piece_count && now_us - picker->busy_us > idle_limit_us &&
           find_any(picker, source, piece);
}

static bool find_overdue(const gw_picker *picker, const gw_picker_link *link, int64_t now_us,
                         uint32_t *piece) {
    for (const gw_picker_link *late = picker->links; late < picker->links + GW_LINK_LIMIT; late++) {
        if (late == link || !is_outpaced(late, link, LEAST_STALL_US, now_us))
            continue;
        for (uint32_t i = 0; i < late->owed_count; i++) {
            *piece = late->owed[i].piece;
            if (gw_bits_has(picker->lacking, *piece) && gw_bits_has(link->offered, *piece) &&
                place_of(link, *piece) == link->owed_count)
                return true;
        }
    }
    return false;
}

bool gw_picker_next(gw_picker *picker, uint32_t index, int64_t now_us, uint32_t *piece) {
    gw_picker_link *link = &picker->links[index];
    if (!link->is_open || link->owed_count >= window_of(picker, link))
        return false;
    bool found = link->is_source ? picker->parts && find_at_source(picker, link, now_us, piece)
                                 : find_lowest(picker, link, 0, 1, piece);
    if (!found && !find_overdue(picker, link, now_us, piece))
        return false;
    gw_bits_add(picker->asked, *piece);
    link->owed[link->owed_count++] = (gw_request){*piece, now_us};
    return true;
}

gw_arrival gw_picker_arrived(gw_picker *picker, uint32_t index, uint32_t piece, int64_t now_us) {
    gw_picker_link *link = &picker->links[index];
    uint32_t place = place_of(link, piece);
    if (place == link->owed_count)
        return GW_ARRIVAL_UNASKED;
    int64_t pace_us = GW_MAX(silence_us(link, now_us), 1);
    int64_t took_us = GW_MAX(now_us - link->owed[place].asked_us, 1);
    link->quickest_us = link->pace_us ? GW_MIN(link->quickest_us, took_us) : took_us;
    link->pace_us = link->pace_us ? GW_DIVIDE_UP(7 * link->pace_us + pace_us, 8) : pace_us;
    link->delivered_us = now_us;
    settle(picker, link, place);
    if (!gw_bits_has(picker->lacking, piece))
        return GW_ARRIVAL_REPEATED;
    gw_bits_remove(picker->lacking, piece);
    return GW_ARRIVAL_WANTED;
}
