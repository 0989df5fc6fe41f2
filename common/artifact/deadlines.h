/* Decides when an artifact has waited too long, and says what it was waiting for. */
#pragma once

#include "common/artifact/tracker_client.h"
#include "common/artifact/uploader.h"

typedef struct gw_artifact_deadlines {
    const gw_lifecycle *life;
    const gw_local_copy *copy;
    const gw_tracker_client *tracker;
    const gw_uploader *uploader;
    int64_t excused_ms; /* the last time at which a lack of progress was to be expected */
} gw_artifact_deadlines;

gw_status gw_artifact_deadlines_check(gw_artifact_deadlines *deadlines, gw_error *error);
