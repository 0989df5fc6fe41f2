#include "worker/runtime/shared_results.h"

#include "common/base/memory.h"
#include "common/base/numbers.h"

/* Only a worker that is catching up holds more than one step's results. */
#define LIMIT_BYTES (16 * GW_MIB)
#define OVERHEAD_BYTES GW_KIB /* for each, which bounds their number too */

static size_t cost_of(const Gw__SharedResult *message) {
    return OVERHEAD_BYTES + message->content.len;
}

static void forget_before(gw_shared_results *results, uint64_t step) {
    size_t count = 0;
    for (size_t i = 0; i < results->count; i++) {
        Gw__SharedResult *message = results->items[i].message;
        if (message->step >= step && step != UINT64_MAX) {
            results->items[count++] = results->items[i];
        } else {
            results->bytes -= cost_of(message);
            gw_wire_free(message);
        }
    }
    results->count = count;
}

void gw_shared_results_clear(gw_shared_results *results) {
    forget_before(results, UINT64_MAX);
    free(results->items);
    *results = (gw_shared_results){0};
}

static gw_shared_result *find(const gw_shared_results *results, const Gw__SharedResult *wanted) {
    for (size_t i = 0; i < results->count; i++) {
        const Gw__SharedResult *message = results->items[i].message;
        if (message->key == wanted->key && message->step == wanted->step &&
            message->chain == wanted->chain)
            return &results->items[i];
    }
    return NULL;
}

const gw_shared_result *gw_shared_results_find(const gw_shared_results *results,
                                               const Gw__SharedResult *wanted) {
    return find(results, wanted);
}

void gw_shared_results_add(gw_shared_results *results, gw_shared_result result,
                           uint64_t present_step) {
    const Gw__SharedResult *given = result.message;
    gw_error unused;
    forget_before(results, present_step);
    if (given->step < present_step ||
        gw_reserve(&results->items, &results->capacity, results->count + 1, sizeof result, &unused))
        return;
    gw_shared_result *place = find(results, given);
    if (place && (place->is_settled || !result.is_settled))
        return;
    bool fits = results->bytes + cost_of(given) <= LIMIT_BYTES;
    result.message = fits ? gw_wire_copy(&given->base, &unused) : NULL;
    if (!result.message) {
        results->gap_step = GW_MAX(results->gap_step, given->step);
        return;
    }
    if (place) {
        result.is_own |= place->is_own;
        results->bytes -= cost_of(place->message);
        gw_wire_free(place->message);
    }
    results->bytes += cost_of(given);
    *(place ? place : &results->items[results->count++]) = result;
}
