/* Tells the coordinator how this node stands with a shared artifact, and follows its plans. Pieces
 * keep flowing by the last plan while the coordinator is away. */
#include <string.h>

#include "common/artifact/artifact_state.h"
#include "common/base/log.h"

static void take_plan(gw_artifact *artifact, const Gw__TransferPlan *plan) {
    gw_error error;
    Gw__TransferPlan *copy = gw_wire_copy(&plan->base, &error);
    if (!copy) {
        gw_artifact_fail(artifact, &error);
        return;
    }
    gw_line *line = &artifact->membership;
    if (!line->has_answered) /* the others may need a moment to come back too */
        artifact->lingering_ms = artifact->now_ms;
    line->has_answered = line->ever_answered = true;
    gw_wire_free(artifact->plan);
    artifact->plan = copy;
    /* Until it has begun, a receiver takes whatever is being shared under the name. */
    if (!artifact->spec.id && !artifact->spec.is_source && gw_sha256_is_text(plan->id) &&
        !(artifact->is_listed && artifact->wanted_id.text[0]))
        gw_format(artifact->wanted_id.text, sizeof artifact->wanted_id, "%s", plan->id);
    if (!artifact->spec.id && !artifact->is_listed && !plan->id[0])
        artifact->wanted_id.text[0] = '\0';
    gw_links_follow(artifact, plan);
    gw_artifact_advance(artifact);
}

static void ended(void *context, const gw_error *why) {
    gw_artifact *artifact = context;
    gw_line *line = &artifact->membership;
    bool is_news = line->has_answered || line->why.status == GW_OK;
    gw_line_broke(artifact, line, why->status ? why : &(gw_error){GW_UNREACHABLE, "it hung up"});
    if (artifact->plan && artifact->plan->is_over)
        return;
    gw_address_text coordinator = gw_address_format(&artifact->hub->node.coordinator);
    gw_error loss = line->why;
    gw_error_prefix(&loss, "could not reach the coordinator at %s", coordinator.text);
    if (line->why.status != GW_UNREACHABLE)
        gw_artifact_fail(artifact, why);
    else if (!line->ever_answered && gw_security_is_mismatch(why))
        gw_artifact_fail(artifact, &loss);
    else if (is_news)
        gw_log(GW_LOG_WARN, "artifact=%.20s waiting for the coordinator at %s: %s",
               artifact->spec.name, coordinator.text, line->why.message);
}

static void received(void *context, gw_message *message) {
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__TransferPlan *plan =
        gw_unpack(gw_message_reader(message), &gw__transfer_plan__descriptor, &arena, NULL, &error);
    gw_message_release(message);
    if (plan)
        take_plan(context, plan);
    else
        gw_artifact_fail(context, &error);
    gw_arena_clear(&arena);
}

static Gw__Standing standing_of(gw_artifact *artifact) {
    const gw_artifact_spec *spec = &artifact->spec;
    const Gw__TransferPlan *plan = artifact->plan;
    Gw__Standing standing = GW__STANDING__INIT;
    standing.name = (char *)spec->name;
    standing.address = artifact->hub->address.text;
    standing.is_source = spec->is_source;
    standing.is_whole = artifact->phase >= GW_ARTIFACT_WHOLE;
    if (artifact->is_listed)
        standing.id = artifact->id.text[0] ? artifact->id.text : artifact->wanted_id.text;
    if (standing.is_whole)
        standing.copy_id = artifact->copy_id;
    standing.is_returning = plan && !artifact->membership.has_answered;
    standing.receivers = spec->is_source ? spec->receivers : plan ? plan->receivers : 0;
    if (standing.is_returning && strcmp(plan->id, standing.id) == 0) {
        standing.served = plan->served;
        standing.n_served = plan->n_served;
    }
    return standing;
}

/* A transfer may end while a further source is still hashing. If that turns out to have other
 * content, then nobody has received it, and the name is free for it. */
static void forget_foreign_end(gw_artifact *artifact) {
    const Gw__TransferPlan *plan = artifact->plan;
    if (!artifact->spec.is_source || !plan || !plan->is_over || !artifact->id.text[0] ||
        strcmp(plan->id, artifact->id.text) == 0)
        return;
    gw_wire_free(artifact->plan);
    artifact->plan = NULL;
    gw_stream_abort(artifact->membership.stream);
    artifact->membership = (gw_line){.lost_ms = artifact->now_ms};
}

/* A source waits for its listing, so that a bad directory troubles nobody else. */
void gw_membership_advance(gw_artifact *artifact) {
    static const gw_stream_handler handler = {received, ended};
    gw_line *line = &artifact->membership;
    forget_foreign_end(artifact);
    if (!artifact->spec.is_shared || (artifact->plan && artifact->plan->is_over))
        return;
    if (artifact->spec.is_source && !artifact->is_listed) {
        line->lost_ms = artifact->now_ms;
        return;
    }
    bool is_new = gw_line_dial(artifact, line, GW_METHOD_SHARE);
    if (is_new)
        gw_stream_handle(line->stream, &handler, artifact);
    Gw__Standing standing = standing_of(artifact);
    unsigned summary = 2U * (standing.id[0] != 0) + (unsigned)standing.is_whole;
    if (line->stream && (is_new || summary != artifact->told_standing))
        gw_stream_send(line->stream, &standing.base, NULL);
    artifact->told_standing = summary;
}

void gw_membership_leave(gw_artifact *artifact, const gw_error *why) {
    gw_line *line = &artifact->membership;
    if (line->stream && why->status == GW_INVALID) {
        Gw__Standing standing = standing_of(artifact);
        Gw__Fault fault = gw_fault_from_error(why);
        standing.fault = &fault;
        gw_stream_send(line->stream, &standing.base, NULL);
        gw_stream_close(line->stream, NULL);
    } else {
        gw_stream_abort(line->stream);
    }
    line->stream = NULL;
}

bool gw_membership_is_orphaned(const gw_artifact *artifact) {
    const gw_line *line = &artifact->membership;
    int64_t patience_ms = GW_MAX((int64_t)artifact->hub->node.connect_timeout_ms, GW_REDIAL_MS);
    return !line->has_answered && artifact->now_ms - line->lost_ms > patience_ms;
}

/* A whole receiver stays for as long as it is the only hope of another, and a little longer for any
 * that come late. */
bool gw_membership_is_needed(const gw_artifact *artifact) {
    const Gw__TransferPlan *plan = artifact->plan;
    if (!plan || plan->is_over || artifact->spec.is_source)
        return !plan || !plan->is_over;
    if (!artifact->membership.has_answered)
        return !gw_membership_is_orphaned(artifact) || artifact->supplies;
    return !plan->is_counted || (plan->parts > 0 && !plan->has_source) ||
           artifact->now_ms - artifact->lingering_ms < (int64_t)artifact->spec.patience.linger_ms;
}
