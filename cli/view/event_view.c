#include "cli/view/event_view.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "common/base/text.h"

/* The protocol's own name for it, so that a new kind needs nothing here. */
static gw_event_text kind_name(Gw__EventKind kind) {
    const ProtobufCEnumValue *known =
        protobuf_c_enum_descriptor_get_value(&gw__event_kind__descriptor, (int)kind);
    gw_event_text out;
    gw_format(out.text, sizeof out.text, "%s",
              known ? known->name + strlen("EVENT_KIND_") : "unknown");
    for (char *letter = out.text; *letter; letter++)
        *letter = (char)tolower(*letter);
    return out;
}

json_t *gw_event_json(const Gw__Event *event) {
    gw_event_text cause; /* as valid UTF-8 */
    gw_format(cause.text, sizeof cause.text, "%s", event->cause);
    json_t *object = json_pack("{s:I, s:o, s:s, s:s, s:I, s:I, s:o}", "number",
                               (json_int_t)event->number, "time", gw_json_number(event->time),
                               "kind", kind_name(event->kind).text, "cause", cause.text, "step",
                               (json_int_t)event->step, "steps_lost", (json_int_t)event->steps_lost,
                               "detect_seconds", gw_json_number(event->detect_seconds));
    if (event->is_over)
        json_object_update_new(
            object,
            json_pack("{s:o, s:o, s:o}", "plan_seconds", gw_json_number(event->plan_seconds),
                      "transfer_seconds", gw_json_number(event->transfer_seconds),
                      "first_step_seconds", gw_json_number(event->first_step_seconds)));
    return object;
}

gw_event_text gw_event_cause(const Gw__Event *event) {
    gw_event_text out;
    gw_format(out.text, sizeof out.text, "%.512s",
              event->cause[0] ? event->cause : kind_name(event->kind).text);
    if (!strstr(out.text, "after step"))
        gw_append(out.text, sizeof out.text, ", after step %" PRIu64, event->step);
    if (event->steps_lost)
        gw_append(out.text, sizeof out.text, " (steps lost: %" PRIu64 ")", event->steps_lost);
    return out;
}

gw_event_text gw_event_cost(const Gw__Event *event) {
    gw_event_text out;
    gw_format(out.text, sizeof out.text,
              "%.3f s (detect %.3f, plan %.3f, transfer %.3f, first step %.3f)",
              event->detect_seconds + event->plan_seconds + event->transfer_seconds +
                  event->first_step_seconds,
              event->detect_seconds, event->plan_seconds, event->transfer_seconds,
              event->first_step_seconds);
    return out;
}

bool gw_event_is_fault(const Gw__Event *event) {
    return event->kind != GW__EVENT_KIND__EVENT_KIND_WORKER_JOINED &&
           event->kind != GW__EVENT_KIND__EVENT_KIND_SERVER_JOINED &&
           event->kind != GW__EVENT_KIND__EVENT_KIND_NODE_DRAINED &&
           event->kind != GW__EVENT_KIND__EVENT_KIND_LINK_SLOW &&
           event->kind != GW__EVENT_KIND__EVENT_KIND_SLOTS_DEALT;
}
