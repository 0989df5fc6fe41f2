/* Shows one event of a job's history: what made it change its plan, and what that cost. */
#pragma once

#include "cli/output.h"
#include "common/wire/protocol.h"

json_t *gw_event_json(const Gw__Event *event);

typedef struct gw_event_text {
    char text[640];
} gw_event_text;

gw_event_text gw_event_cause(const Gw__Event *event); /* with the step, and the steps lost */
gw_event_text gw_event_cost(const Gw__Event *event);  /* for an event that is over */

/* Whether the event is a failure, and not an intended change. */
bool gw_event_is_fault(const Gw__Event *event);
