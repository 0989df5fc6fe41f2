#include "common/artifact/tracker_client.h"

#include <string.h>

#include "common/base/log.h"

/* Until it has a listing, a receiver takes whatever is being shared under the name. */
static void expect_planned_id(gw_content *content, const gw_artifact_spec *spec, const char *id) {
    bool is_bound = content->is_listed && content->wanted_id.text[0];
    if (!spec->id && !spec->is_source && !is_bound &&
        (gw_sha256_is_text(id) || (!id[0] && !content->is_listed)))
        gw_content_expect(content, id);
}

static gw_status take_plan(gw_tracker_client *client, const Gw__TransferPlan *plan,
                           gw_error *error) {
    gw_lifecycle *life = client->call.life;
    Gw__TransferPlan *copy = gw_wire_copy(&plan->base, error);
    if (!copy)
        return gw_error_status(error);
    if (!client->call.has_answered)
        client->connected_ms = life->now_ms;
    gw_coordinator_call_answered(&client->call);
    gw_wire_free(client->plan);
    client->plan = copy;
    expect_planned_id(client->downloader->content, &life->spec, plan->id);
    gw_downloader_follow(client->downloader, plan);
    gw_lifecycle_wake(life);
    return GW_OK;
}

static void ended(void *context, const gw_error *why) {
    gw_tracker_client *client = context;
    gw_coordinator_call *call = &client->call;
    gw_lifecycle *life = call->life;
    bool is_news = call->has_answered || call->why.status == GW_OK;
    gw_coordinator_call_ended(call, why->status ? why : &(gw_error){GW_UNREACHABLE, "it hung up"});
    if (gw_lifecycle_has_stopped(life) || (client->plan && client->plan->is_over))
        return;
    gw_address_text coordinator = gw_address_format(&life->context->node.coordinator);
    gw_error loss = call->why;
    gw_error_prefix(&loss, "could not reach the coordinator at %s", coordinator.text);
    if (call->why.status != GW_UNREACHABLE)
        gw_lifecycle_fail(life, why);
    else if (!call->ever_answered && gw_security_is_mismatch(why))
        gw_lifecycle_fail(life, &loss);
    else if (is_news)
        gw_log(GW_LOG_WARN, "artifact=%.20s waiting for the coordinator at %s: %s", life->spec.name,
               coordinator.text, call->why.message);
}

static void received(void *context, gw_message *message) {
    gw_tracker_client *client = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__TransferPlan *plan =
        gw_unpack(gw_message_reader(message), &gw__transfer_plan__descriptor, &arena, NULL, &error);
    gw_message_release(message);
    if (!plan || take_plan(client, plan, &error) != GW_OK)
        gw_lifecycle_fail(client->call.life, &error);
    gw_arena_clear(&arena);
}

static Gw__Standing standing_of(const gw_tracker_client *client) {
    gw_lifecycle *life = client->call.life;
    gw_content *content = client->downloader->content;
    const gw_artifact_spec *spec = &life->spec;
    const Gw__TransferPlan *plan = client->plan;
    Gw__Standing standing = GW__STANDING__INIT;
    standing.name = (char *)spec->name;
    standing.address = life->context->address.text;
    standing.is_source = spec->is_source;
    standing.is_whole = life->phase >= GW_ARTIFACT_WHOLE;
    if (content->is_listed)
        standing.id = content->id.text[0] ? content->id.text : content->wanted_id.text;
    if (standing.is_whole)
        standing.copy_id = client->downloader->server->copy->copy_id;
    standing.is_returning = plan && !client->call.has_answered;
    standing.receivers = spec->is_source ? spec->receivers : plan ? plan->receivers : 0;
    if (standing.is_returning && strcmp(plan->id, standing.id) == 0) {
        standing.served = plan->served;
        standing.n_served = plan->n_served;
    }
    return standing;
}

/* A transfer may end while a further source is still hashing. If that source turns out to have
 * other content, then nobody has received its content, and it starts anew under the same name. */
static void forget_other_transfer(gw_tracker_client *client, const char *id) {
    if (!client->plan || !client->plan->is_over || !id[0] || strcmp(client->plan->id, id) == 0)
        return;
    gw_wire_free(client->plan);
    client->plan = NULL;
    gw_coordinator_call_reset(&client->call, false);
}

/* A source waits for its listing, so that a bad directory troubles no other node. */
void gw_tracker_client_advance(gw_tracker_client *client) {
    static const gw_stream_handler handler = {received, ended};
    gw_coordinator_call *call = &client->call;
    const gw_artifact_spec *spec = &call->life->spec;
    const gw_content *content = client->downloader->content;
    if (spec->is_source)
        forget_other_transfer(client, content->id.text);
    if (!spec->is_shared || (client->plan && client->plan->is_over))
        return;
    if (spec->is_source && !content->is_listed) {
        gw_coordinator_call_defer(call);
        return;
    }
    /* A connection from an address that the machine has lost would take long to time out. */
    if (call->stream && strcmp(client->address.text, call->life->context->address.text) != 0) {
        gw_stream_abort(call->stream);
        gw_coordinator_call_ended(call, &(gw_error){GW_UNREACHABLE, "this node has moved"});
    }
    client->address = call->life->context->address;
    bool is_new = gw_coordinator_call_dial(call, GW_METHOD_SHARE);
    if (is_new)
        gw_stream_handle(call->stream, &handler, client);
    Gw__Standing standing = standing_of(client);
    unsigned summary = 2U * (standing.id[0] != 0) + (unsigned)standing.is_whole;
    if (call->stream && (is_new || summary != client->reported))
        gw_stream_send(call->stream, &standing.base, NULL);
    client->reported = summary;
}

void gw_tracker_client_leave(gw_tracker_client *client, const gw_error *why) {
    bool reports_fault = client->call.stream && why->status == GW_INVALID;
    if (reports_fault) {
        Gw__Standing standing = standing_of(client);
        Gw__Fault fault = gw_fault_from_error(why);
        standing.fault = &fault;
        gw_stream_send(client->call.stream, &standing.base, NULL);
    }
    gw_coordinator_call_reset(&client->call, reports_fault);
}

bool gw_tracker_client_has_timed_out(const gw_tracker_client *client) {
    const gw_lifecycle *life = client->call.life;
    int64_t timeout_ms = GW_MAX((int64_t)life->context->node.connect_timeout_ms, GW_REDIAL_MS);
    return !client->call.has_answered && life->now_ms - client->call.lost_ms > timeout_ms;
}

/* A whole receiver stays while an unfinished one has no source. It also lingers for receivers that
 * come late, and does so again after a reconnection, since they have to reconnect too. */
bool gw_tracker_client_is_needed(const gw_tracker_client *client) {
    const gw_lifecycle *life = client->call.life;
    const Gw__TransferPlan *plan = client->plan;
    if (!plan || plan->is_over || life->spec.is_source)
        return !plan || !plan->is_over;
    if (!client->call.has_answered)
        return !gw_tracker_client_has_timed_out(client) || client->downloader->server->pullers;
    int64_t lingered_ms = life->now_ms - GW_MAX(life->whole_ms, client->connected_ms);
    return !plan->is_counted || (plan->parts > 0 && !plan->has_source) ||
           lingered_ms < (int64_t)life->spec.timeouts.linger_ms;
}
