/* What a program's workers tell each other between a commit and the next step: small results, and
 * who does a task that is to be done once. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "worker/runtime/elastic_state.h"

/* The coordinator evicts a hung worker after one timeout, which ends any wait for it. */
#define TIMEOUTS_TO_WAIT 2

static gw_status check_moment(gw_elastic *elastic, gw_error *error) {
    if (!gw_elastic_has_commit(elastic))
        return gw_fail(error, GW_INVALID, "results can be shared only after a step's commit");
    return GW_OK;
}

static Gw__SharedResult result_for(const gw_elastic *elastic, uint64_t key) {
    Gw__SharedResult result = GW__SHARED_RESULT__INIT;
    result.step = elastic->errand.step->number;
    result.key = key;
    return result;
}

static bool is_replaying(const gw_elastic *elastic) {
    return elastic->errand.step->slot_count == 0;
}

static bool is_alone(const gw_elastic *elastic) {
    return elastic->errand.step->slot_count == elastic->errand.step->job_slots;
}

static int64_t deadline_ms(const gw_elastic *elastic) {
    return gw_now_ms() + TIMEOUTS_TO_WAIT * (int64_t)elastic->settings.exchange.timeout_ms;
}

gw_status gw_elastic_share(gw_elastic *elastic, uint64_t key, const void *bytes, size_t size,
                           gw_error *error) {
    GW_TRY(check_moment(elastic, error));
    if (size == 0 || size > GW_SHARED_BYTES)
        return gw_fail(error, GW_INVALID, "a shared result has 1 to %d bytes, and this one has %zu",
                       GW_SHARED_BYTES, size);
    gw_membership *membership = elastic->runtime.membership;
    Gw__SharedResult result = result_for(elastic, key);
    result.content = (ProtobufCBinaryData){size, (uint8_t *)bytes};
    gw_membership_keep_result(membership, &result, is_replaying(elastic) || is_alone(elastic));
    if (!is_replaying(elastic))
        gw_membership_send_result(membership, &result);
    return GW_OK;
}

gw_status gw_elastic_shared(gw_elastic *elastic, uint64_t key, void *bytes, size_t *size,
                            gw_error *error) {
    GW_TRY(check_moment(elastic, error));
    gw_membership *membership = elastic->runtime.membership;
    Gw__SharedResult wanted = result_for(elastic, key);
    gw_result_lookup found = gw_membership_find_result(membership, &wanted, bytes, 0);
    for (int64_t until_ms = deadline_ms(elastic);
         found.size > 0 && found.may_come && gw_now_ms() < until_ms;) {
        GW_TRY(gw_caller_ask(&elastic->caller, error));
        found = gw_membership_find_result(membership, &wanted, bytes, gw_now_ms() + GW_ASKING_MS);
    }
    *size = found.size;
    return GW_OK;
}

/* The task is first the leader's. The others keep bidding for it, and the coordinator passes a bid
 * on only once the task's owner has left the job or gone on. The first bid then names the next
 * owner. */
gw_status gw_elastic_claim(gw_elastic *elastic, uint64_t key, bool *is_mine, gw_error *error) {
    GW_TRY(check_moment(elastic, error));
    gw_membership *membership = elastic->runtime.membership;
    uint64_t own_id = gw_session_process_id(elastic->node.session);
    uint64_t owner_id = gw_membership_leader(membership);
    Gw__SharedResult done = result_for(elastic, key);
    uint8_t bytes[GW_SHARED_BYTES];
    *is_mine = false;
    for (int64_t until_ms = deadline_ms(elastic); !is_replaying(elastic);) {
        int64_t wake_ms = owner_id == own_id ? 0 : gw_now_ms() + GW_ASKING_MS;
        gw_result_lookup found = gw_membership_find_result(membership, &done, bytes, wake_ms);
        *is_mine = owner_id == own_id && found.size == 0;
        if (owner_id == own_id || !found.may_come || gw_now_ms() >= until_ms)
            break;
        GW_TRY(gw_caller_ask(&elastic->caller, error));
        Gw__SharedResult bid = result_for(elastic, gw_random(key, owner_id));
        if (gw_membership_find_result(membership, &bid, bytes, 0).size == sizeof owner_id) {
            memcpy(&owner_id, bytes, sizeof owner_id);
        } else {
            bid.content = (ProtobufCBinaryData){sizeof own_id, (uint8_t *)&own_id};
            bid.unless_busy = owner_id;
            gw_membership_send_result(membership, &bid);
        }
    }
    return GW_OK;
}
