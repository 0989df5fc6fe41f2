#include "common/rpc/warden.h"

#include "common/base/text.h"

#define STALLED_ROUNDS 2 /* so for a whole second */

void gw_ward_spoke(gw_ward *ward) {
    if (ward->warden && ward->is_silent)
        ward->warden->silent_count--;
    ward->is_silent = false;
}

void gw_ward_closed(gw_ward *ward) {
    gw_ward_spoke(ward);
    ward->is_closing = true;
}

void gw_ward_release(gw_ward *ward) {
    gw_warden *warden = ward->warden;
    if (!warden)
        return;
    gw_ward_spoke(ward);
    *(ward->older ? &ward->older->newer : &warden->oldest) = ward->newer;
    *(ward->newer ? &ward->newer->older : &warden->newest) = ward->older;
    warden->unread_bytes -= ward->unread_bytes;
    ward->warden = NULL;
}

/* The status asks an honest peer to call again. */
static void expel(gw_ward *ward, const char *what, const char *amount) {
    gw_error why;
    gw_error_set(&why, GW_UNREACHABLE, "the call was ended, having %s %s", what, amount);
    gw_ward_release(ward);
    ward->expel(ward->context, &why);
}

static void expel_for_unread(gw_ward *ward) {
    expel(ward, "left unread", gw_bytes_text((double)ward->unread_bytes).text);
}

/* The oldest silent call makes room, since a new one is about to speak. */
void gw_warden_admit(gw_warden *warden, gw_ward *ward) {
    gw_ward *other = warden->silent_count == GW_SILENT_CALL_LIMIT ? warden->oldest : NULL;
    while (other && !other->is_silent)
        other = other->newer;
    if (other)
        expel(other, "said nothing", "for longer than thousands of others");
    *ward = (gw_ward){ward->expel, ward->context, warden, warden->newest, .is_silent = true};
    *(warden->newest ? &warden->newest->newer : &warden->oldest) = ward;
    warden->newest = ward;
    warden->silent_count++;
}

void gw_ward_owe(gw_ward *ward, size_t bytes) {
    gw_warden *warden = ward->warden;
    if (!warden)
        return;
    ward->unread_bytes += bytes;
    warden->unread_bytes += bytes;
    while (warden->unread_bytes > GW_UNREAD_LIMIT_BYTES) {
        gw_ward *worst = warden->oldest;
        GW_ASSERT(worst);
        for (gw_ward *other = worst; other; other = other->newer)
            worst = other->unread_bytes > worst->unread_bytes ? other : worst;
        expel_for_unread(worst);
    }
}

void gw_ward_settle(gw_ward *ward, size_t bytes, bool was_read) {
    if (!ward->warden)
        return;
    ward->unread_bytes -= bytes;
    ward->warden->unread_bytes -= bytes;
    if (was_read)
        ward->stalled_rounds = 0;
}

/* If the stalled hold too much, those go that hold more than an even share of the limit. */
void gw_warden_make_round(gw_warden *warden) {
    size_t stalled_count = 0, stalled_bytes = 0;
    for (gw_ward *ward = warden->oldest; ward; ward = ward->newer) {
        ward->silent_rounds += ward->is_silent;
        ward->stalled_rounds += ward->unread_bytes > 0 || ward->is_closing;
        stalled_count += ward->stalled_rounds >= STALLED_ROUNDS;
        stalled_bytes += ward->stalled_rounds >= STALLED_ROUNDS ? ward->unread_bytes : 0;
    }
    size_t share_bytes = GW_STALLED_LIMIT_BYTES / GW_MAX(stalled_count, 1);
    for (gw_ward *ward = warden->oldest, *next; ward; ward = next) {
        next = ward->newer;
        if (ward->is_silent && ward->silent_rounds > GW_SILENT_ROUNDS) {
            expel(ward, "said nothing for", gw_duration_text(GW_SILENT_ROUNDS).text);
        } else if (ward->is_closing && ward->stalled_rounds > GW_CLOSING_ROUNDS) {
            expel(ward, "read nothing for", gw_duration_text(GW_CLOSING_ROUNDS).text);
        } else if (stalled_bytes > GW_STALLED_LIMIT_BYTES &&
                   ward->stalled_rounds >= STALLED_ROUNDS && ward->unread_bytes > share_bytes) {
            stalled_bytes -= ward->unread_bytes;
            expel_for_unread(ward);
        }
    }
}
