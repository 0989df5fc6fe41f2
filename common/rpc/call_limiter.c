#include "common/rpc/call_limiter.h"

#include "common/base/text.h"

#define STALLED_TICKS 2 /* so for a whole second */

void gw_limited_call_received(gw_limited_call *call) {
    if (call->limiter && call->is_silent)
        call->limiter->silent_count--;
    call->is_silent = false;
}

void gw_limited_call_closed(gw_limited_call *call) {
    gw_limited_call_received(call);
    call->is_closing = true;
}

void gw_limited_call_remove(gw_limited_call *call) {
    gw_call_limiter *limiter = call->limiter;
    if (!limiter)
        return;
    gw_limited_call_received(call);
    *(call->older ? &call->older->newer : &limiter->oldest) = call->newer;
    *(call->newer ? &call->newer->older : &limiter->newest) = call->older;
    limiter->unread_bytes -= call->unread_bytes;
    call->limiter = NULL;
}

/* The status asks an honest peer to call again. */
static void evict(gw_limited_call *call, const char *what, const char *amount) {
    gw_error why;
    gw_error_set(&why, GW_UNREACHABLE, "the call was ended because it %s %s", what, amount);
    gw_limited_call_remove(call);
    call->evict(call->context, &why);
}

static void evict_for_unread(gw_limited_call *call) {
    evict(call, "left unread", gw_bytes_text((double)call->unread_bytes).text);
}

/* The oldest silent call makes room, since a new one is about to speak. */
void gw_call_limiter_add(gw_call_limiter *limiter, gw_limited_call *call) {
    gw_limited_call *other = limiter->silent_count == GW_SILENT_CALL_LIMIT ? limiter->oldest : NULL;
    while (other && !other->is_silent)
        other = other->newer;
    if (other)
        evict(other, "said nothing", "for longer than thousands of others");
    *call =
        (gw_limited_call){call->evict, call->context, limiter, limiter->newest, .is_silent = true};
    *(limiter->newest ? &limiter->newest->newer : &limiter->oldest) = call;
    limiter->newest = call;
    limiter->silent_count++;
}

void gw_limited_call_queued(gw_limited_call *call, size_t bytes) {
    gw_call_limiter *limiter = call->limiter;
    if (!limiter)
        return;
    call->unread_bytes += bytes;
    limiter->unread_bytes += bytes;
    while (limiter->unread_bytes > GW_UNREAD_LIMIT_BYTES) {
        gw_limited_call *worst = limiter->oldest;
        GW_ASSERT(worst);
        for (gw_limited_call *other = worst; other; other = other->newer)
            worst = other->unread_bytes > worst->unread_bytes ? other : worst;
        evict_for_unread(worst);
    }
}

void gw_limited_call_dequeued(gw_limited_call *call, size_t bytes, bool was_read) {
    if (!call->limiter)
        return;
    call->unread_bytes -= bytes;
    call->limiter->unread_bytes -= bytes;
    if (was_read)
        call->stalled_ticks = 0;
}

/* If the stalled calls hold too much, those with more than an even share of the limit are ended. */
void gw_call_limiter_tick(gw_call_limiter *limiter) {
    size_t stalled_count = 0, stalled_bytes = 0;
    for (gw_limited_call *call = limiter->oldest; call; call = call->newer) {
        call->silent_ticks += call->is_silent;
        call->stalled_ticks += call->unread_bytes > 0 || call->is_closing;
        stalled_count += call->stalled_ticks >= STALLED_TICKS;
        stalled_bytes += call->stalled_ticks >= STALLED_TICKS ? call->unread_bytes : 0;
    }
    size_t share_bytes = GW_STALLED_LIMIT_BYTES / GW_MAX(stalled_count, 1);
    for (gw_limited_call *call = limiter->oldest, *next; call; call = next) {
        next = call->newer;
        if (call->is_silent && call->silent_ticks > GW_SILENT_TICKS) {
            evict(call, "said nothing for", gw_duration_text(GW_SILENT_TICKS).text);
        } else if (call->is_closing && call->stalled_ticks > GW_CLOSING_TICKS) {
            evict(call, "read nothing for", gw_duration_text(GW_CLOSING_TICKS).text);
        } else if (stalled_bytes > GW_STALLED_LIMIT_BYTES && call->stalled_ticks >= STALLED_TICKS &&
                   call->unread_bytes > share_bytes) {
            stalled_bytes -= call->unread_bytes;
            evict_for_unread(call);
        }
    }
}
