#include "server/coordinator/service/guess_limiter.h"

#include <string.h>

#include "common/base/numbers.h"
#include "common/wire/digest.h"

enum {
    BURST = 10,
    FORGET_MS = 6000 /* for each wrong token */
};

static size_t index_of(const gw_guess_limiter *limiter, const char *host) {
    return gw_digest_memory(host, strlen(host), 0) % GW_COUNT(limiter->forgiven_ms);
}

gw_status gw_guess_limiter_check(const gw_guess_limiter *limiter, const char *host, int64_t now_ms,
                                 gw_error *error) {
    int64_t wait_ms =
        limiter->forgiven_ms[index_of(limiter, host)] - now_ms - (BURST - 1L) * FORGET_MS;
    if (wait_ms > 0)
        return gw_fail(error, GW_EXHAUSTED, "%s has tried too many wrong tokens: wait for %d s",
                       host, (int)GW_DIVIDE_UP(wait_ms, 1000));
    return GW_OK;
}

void gw_guess_limiter_count(gw_guess_limiter *limiter, const char *host, int64_t now_ms) {
    int64_t *forgiven_ms = &limiter->forgiven_ms[index_of(limiter, host)];
    *forgiven_ms = GW_MAX(*forgiven_ms, now_ms) + FORGET_MS;
}
