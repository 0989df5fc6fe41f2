#include "server/coordinator/core/tracker.h"

#include <math.h>
#include <string.h>

#include "common/base/host_port.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "common/wire/digest.h"

enum {
    PEERS = 2,
    SOURCES = 3,         /* of each receiver */
    PROMPT_MEMBERS = 64, /* a larger transfer is planned once a tick, not at every change */
    SERVED_LIMIT = 100000,
    RETURN_MS = 1000 /* in which the members that a restart cut off are back */
};

typedef struct member {
    gw_peer peer;
    char address[GW_ADDRESS_BYTES];
    gw_sha256_text id;
    bool is_source, is_whole;
    uint32_t receivers;        /* that a source waits for */
    uint64_t copy_id;          /* a whole receiver's */
    uint64_t joined, finished; /* in the transfer's own count of events */
    uint64_t told;             /* a digest of its last plan */
} member;

typedef struct transfer {
    char name[GW_ARTIFACT_NAME_BYTES];
    member *members; /* the oldest first */
    size_t count, capacity;
    gw_sha256_text served_id; /* the content whose copies are counted */
    uint64_t *served;
    size_t served_count, served_capacity;
    uint32_t receivers;
    uint64_t events;
    int64_t returning_until_ms;
    bool is_stale;
    struct transfer *next;
} transfer;

struct gw_tracker {
    transfer *transfers;
};

/* The members by what they can do for others. */
typedef struct roll {
    member **sources, **ring, **finished;
    size_t source_count, ring_count, finished_count, served_count;
    Gw__TransferPlan common;
} roll;

gw_status gw_tracker_create(gw_tracker **tracker, gw_error *error) {
    return GW_NEW(*tracker, 1, error);
}

static void forget(gw_tracker *tracker, transfer *gone) {
    transfer **link = &tracker->transfers;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    free(gone->members);
    free(gone->served);
    free(gone);
}

void gw_tracker_destroy(gw_tracker *tracker) {
    while (tracker && tracker->transfers)
        forget(tracker, tracker->transfers);
    free(tracker);
}

static void remove_member(transfer *from, member *gone) {
    memmove(gone, gone + 1, (size_t)(from->members + --from->count - gone) * sizeof *gone);
}

/* The oldest member that is a source, or is bound to a content, decides what the name means. */
static const member *find_authority(transfer *shared, gw_moment at) {
    const member *authority = NULL;
    for (size_t i = 0; i < shared->count; i++) {
        member *each = &shared->members[i];
        if (!authority && (each->is_source || each->id.text[0]))
            authority = each;
        if (!authority || !authority->id.text[0] || !each->id.text[0] ||
            strcmp(each->id.text, authority->id.text) == 0)
            continue;
        gw_error why;
        gw_error_set(&why, GW_INVALID,
                     "other content is being shared as %s (%.12s at %s, and %.12s here): wait "
                     "until that is over, or choose another name",
                     shared->name, authority->id.text, authority->address, each->id.text);
        gw_effects_close(at.effects, each->peer, &why);
        remove_member(shared, each);
        i--;
    }
    return authority;
}

/* The sources say how many are waited for. While there is none, their last word holds. */
static void call_roll(transfer *shared, const member *authority, roll *present, gw_moment at) {
    Gw__TransferPlan *plan = &present->common;
    gw__transfer_plan__init(plan);
    plan->id = authority ? (char *)authority->id.text : "";
    for (member *each = shared->members; each < shared->members + shared->count; each++) {
        if (each->is_source && (each == authority || (plan->id[0] && each->id.text[0])))
            present->sources[present->source_count++] = each;
        if (!each->is_source)
            present->ring[present->ring_count++] = each;
        if (!each->is_source && each->is_whole)
            present->finished[present->finished_count++] = each;
    }
    for (size_t i = 0; i < present->source_count; i++)
        shared->receivers = GW_MAX(i ? shared->receivers : 0, present->sources[i]->receivers);
    if (strcmp(plan->id, shared->served_id.text) == 0)
        present->served_count = shared->served_count;
    plan->parts = (uint32_t)(present->ring_count - present->finished_count);
    plan->receivers = shared->receivers;
    plan->has_source = present->source_count > 0;
    plan->is_over = shared->receivers > 0 && present->served_count >= shared->receivers &&
                    plan->parts == 0 && at.now_ms >= shared->returning_until_ms;
}

static void add_source(Gw__TransferPlan *plan, member *source) {
    for (size_t i = 0; i < plan->n_peers; i++)
        if (plan->peers[i] == source->address)
            return;
    plan->sources[plan->n_sources++] = source->address;
}

/* Its peers lie 1 and about sqrt(n) places before it in the ring. The first alone would bring it
 * everything; the second shortens the way round, and bridges a peer that is slow. */
static void choose_neighbours(const roll *present, size_t place, Gw__TransferPlan *plan) {
    size_t count = present->ring_count;
    size_t distances[PEERS] = {1, (size_t)lround(sqrt((double)count))};
    for (size_t i = 0; i < PEERS && i + 1 < count; i++)
        plan->peers[plan->n_peers++] =
            present->ring[(place + count - distances[i]) % count]->address;
    for (size_t i = 0; i < present->source_count && plan->n_sources < SOURCES; i++)
        add_source(plan, present->sources[(place + i) % present->source_count]);
    /* One that finishes beside it is not worth a new connection, while there is another source. */
    for (size_t i = 0; i < present->finished_count && plan->n_sources < SOURCES; i++) {
        member *other = present->finished[(place + i) % present->finished_count];
        if (!plan->has_source || other->finished < present->ring[place]->joined)
            add_source(plan, other);
    }
}

static void tell(member *to, const Gw__TransferPlan *plan, gw_moment at) {
    gw_effect packed = gw_effects_pack_any(at.effects, &plan->base);
    uint64_t digest = gw_digest_memory(gw_effect_bytes(at.effects, &packed), packed.size, 0);
    if (digest != to->told)
        gw_effects_send(at.effects, to->peer, packed);
    to->told = digest;
}

/* A copy that is counted may leave. So the sources, who remember it across a restart, hear of it
 * first; and it waits for those who are returning, since they may need it. */
static void tell_all(transfer *shared, const roll *present, gw_moment at) {
    Gw__TransferPlan tally = present->common;
    tally.served = shared->served;
    tally.n_served = present->served_count;
    for (member *each = shared->members; each < shared->members + shared->count; each++)
        if (each->is_source)
            tell(each, &tally, at);
    uint32_t part = 0;
    for (size_t place = 0; place < present->ring_count; place++) {
        Gw__TransferPlan plan = present->common;
        char *sources[SOURCES] = {0}, *peers[PEERS] = {0};
        plan.sources = sources;
        plan.peers = peers;
        if (present->ring[place]->is_whole) {
            plan.is_counted = at.now_ms >= shared->returning_until_ms;
        } else {
            plan.part = part++;
            choose_neighbours(present, place, &plan);
        }
        tell(present->ring[place], &plan, at);
    }
}

/* A transfer that is over is forgotten at once, so that its name can be used again. */
static void make_plans(gw_tracker *tracker, transfer *shared, gw_moment at) {
    roll present = {0};
    const member *authority = find_authority(shared, at);
    present.sources = gw_allocate(3 * shared->count, sizeof(void *), &at.effects->fault);
    if (!present.sources)
        return;
    present.ring = present.sources + shared->count;
    present.finished = present.ring + shared->count;
    call_roll(shared, authority, &present, at);
    tell_all(shared, &present, at);
    free(present.sources);
    shared->is_stale = at.now_ms < shared->returning_until_ms;
    for (size_t i = 0; present.common.is_over && i < shared->count; i++)
        gw_effects_close(at.effects, shared->members[i].peer, &(gw_error){GW_OK, ""});
    if (present.common.is_over)
        gw_effects_log(at.effects, GW_LOG_INFO, "artifact=%s reached %zu receivers", shared->name,
                       shared->served_count);
    if (present.common.is_over || shared->count == 0)
        forget(tracker, shared);
}

static void note_change(gw_tracker *tracker, transfer *shared, gw_moment at) {
    shared->is_stale = true;
    if (shared->count <= PROMPT_MEMBERS)
        make_plans(tracker, shared, at);
}

static member *find_member(const gw_tracker *tracker, gw_peer peer, transfer **shared) {
    for (*shared = tracker->transfers; *shared; *shared = (*shared)->next)
        for (size_t i = 0; i < (*shared)->count; i++)
            if ((*shared)->members[i].peer == peer)
                return &(*shared)->members[i];
    return NULL;
}

static gw_status count_copy(transfer *shared, uint64_t copy_id, gw_error *error) {
    size_t low = 0, high = shared->served_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (shared->served[middle] < copy_id)
            low = middle + 1;
        else
            high = middle;
    }
    if ((low < shared->served_count && shared->served[low] == copy_id) ||
        shared->served_count == SERVED_LIMIT)
        return GW_OK;
    GW_TRY(gw_reserve(&shared->served, &shared->served_capacity, shared->served_count + 1,
                      sizeof copy_id, error));
    memmove(shared->served + low + 1, shared->served + low,
            (shared->served_count++ - low) * sizeof copy_id);
    shared->served[low] = copy_id;
    return GW_OK;
}

static gw_status join(gw_tracker *tracker, gw_peer peer, const Gw__Standing *standing,
                      transfer **out, member **joined, gw_error *error) {
    gw_address address;
    if (!standing->name[0] || strlen(standing->name) >= GW_ARTIFACT_NAME_BYTES ||
        strlen(standing->address) >= GW_ADDRESS_BYTES)
        return gw_fail(error, GW_INVALID, "its name or its address is empty or too long");
    GW_TRY(gw_address_parse(standing->address, &address, error));
    transfer *shared = tracker->transfers;
    while (shared && strcmp(shared->name, standing->name) != 0)
        shared = shared->next;
    if (!shared) {
        GW_TRY(GW_NEW(shared, 1, error));
        memcpy(shared->name, standing->name, strlen(standing->name) + 1);
        shared->next = tracker->transfers;
        tracker->transfers = shared;
    }
    *out = shared;
    GW_TRY(
        gw_reserve(&shared->members, &shared->capacity, shared->count + 1, sizeof(member), error));
    *joined = &shared->members[shared->count++];
    **joined = (member){peer, .is_source = standing->is_source, .joined = ++shared->events};
    gw_format((*joined)->address, GW_ADDRESS_BYTES, "%s", standing->address);
    return GW_OK;
}

static gw_status count_member(transfer *shared, const member *one, gw_error *error) {
    bool counts = one->is_whole && !one->is_source && one->id.text[0] &&
                  strcmp(one->id.text, shared->served_id.text) == 0;
    return counts ? count_copy(shared, one->copy_id, error) : GW_OK;
}

/* Copies are counted for the content of the oldest member that has one. The name may pass to other
 * content while some still wait under it, and then the count begins anew. */
static gw_status follow_content(transfer *shared, gw_error *error) {
    const member *oldest = shared->members, *end = oldest + shared->count;
    while (oldest < end && !oldest->id.text[0])
        oldest++;
    if (oldest == end || strcmp(oldest->id.text, shared->served_id.text) == 0)
        return GW_OK;
    shared->served_id = oldest->id;
    shared->served_count = 0;
    for (const member *each = oldest; each < end; each++)
        GW_TRY(count_member(shared, each, error));
    return GW_OK;
}

static gw_status take(transfer *shared, member *from, const Gw__Standing *standing, gw_moment at,
                      gw_error *error) {
    if (standing->id[0] && !gw_sha256_is_text(standing->id))
        return gw_fail(error, GW_INVALID, "'%.80s' is not the id of an artifact", standing->id);
    gw_format(from->id.text, sizeof from->id, "%s", standing->id);
    if (standing->is_whole && !from->is_whole)
        from->finished = ++shared->events;
    from->is_whole = standing->is_whole;
    from->copy_id = standing->copy_id;
    from->receivers = standing->receivers;
    if (standing->is_returning)
        shared->returning_until_ms = at.now_ms + RETURN_MS;
    GW_TRY(follow_content(shared, error));
    if (from->id.text[0] && strcmp(from->id.text, shared->served_id.text) != 0)
        return GW_OK; /* it is about to be refused */
    if (shared->receivers == 0)
        shared->receivers = standing->receivers;
    for (size_t i = 0; from->id.text[0] && i < standing->n_served; i++)
        GW_TRY(count_copy(shared, standing->served[i], error));
    return count_member(shared, from, error);
}

/* Receivers that now have nobody to complete them hear why, and need not wait to find out. */
static void withdraw(transfer *shared, member *source, const Gw__Fault *fault, gw_moment at) {
    gw_error why;
    gw_error_from_fault(&why, fault);
    gw_error_prefix(&why, "the source at %s", source->address);
    gw_effects_close(at.effects, source->peer, &(gw_error){GW_OK, ""});
    remove_member(shared, source);
    for (size_t i = 0; i < shared->count; i++)
        if (shared->members[i].is_source || shared->members[i].is_whole)
            return;
    while (shared->count > 0)
        gw_effects_close(at.effects, shared->members[--shared->count].peer, &why);
}

void gw_tracker_received(gw_tracker *tracker, gw_peer peer, const Gw__Standing *standing,
                         gw_moment at) {
    gw_error error;
    transfer *shared;
    member *from = find_member(tracker, peer, &shared);
    if (from && from->is_source && standing->fault) {
        withdraw(shared, from, standing->fault, at);
    } else if ((!from && join(tracker, peer, standing, &shared, &from, &error) != GW_OK) ||
               take(shared, from, standing, at, &error) != GW_OK) {
        gw_effects_close(at.effects, peer, &error);
        if (from)
            remove_member(shared, from);
    }
    if (shared)
        note_change(tracker, shared, at);
}

void gw_tracker_peer_lost(gw_tracker *tracker, gw_peer peer, gw_moment at) {
    transfer *shared;
    member *gone = find_member(tracker, peer, &shared);
    if (!gone)
        return;
    remove_member(shared, gone);
    note_change(tracker, shared, at);
}

void gw_tracker_tick(gw_tracker *tracker, gw_moment at) {
    for (transfer *shared = tracker->transfers, *next; shared; shared = next) {
        next = shared->next;
        if (shared->is_stale)
            make_plans(tracker, shared, at);
    }
}
